"""A right conversion of a model, as ONNX Runtime can compute it: the yardstick for a served model's error."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tritongen.data.arrays import Feed
from tritongen.files.digests import code_digest, digest_of, file_digest
from tritongen.files.verified import verified_folder
from tritongen.graph.source import MODEL_FILE, Source
from tritongen.precision.calibration_cache import read_cache
from tritongen.precision.converter import Converter, Form
from tritongen.precision.editable_graph import EditableGraph
from tritongen.precision.half import emulate_half_types, emulate_truncation
from tritongen.records.base import Precision
from tritongen.records.checks import Quantization


@dataclass(frozen=True)
class Recipe:
    """The settings that decide a simulated graph. A build stores the graph under them, for validation to find."""

    source: Source
    precision: Precision
    quantization: Quantization
    samples_digest: str | None
    """The digest of the samples that give the ranges. None for generated ones."""
    form: Form = "simulated"
    calibration_cache: Path | None = None
    """For implicit INT8, the scales that TensorRT was given."""
    is_tf32: bool = False

    def graph(self, read_samples: Callable[[], Iterable[Feed]], subject: str) -> Source:
        def make(scratch: Path) -> EditableGraph:
            graph = EditableGraph.open(self.source, scratch, subject)
            emulate_half_types(graph)
            if self.is_tf32:
                emulate_truncation(graph)
            converter = Converter(graph, self.precision, self.quantization, read_samples(), self.form)
            if self.calibration_cache:
                converter.use_scales(read_cache(self.calibration_cache)[1])
            return converter.convert().graph

        return self.stored(make)

    def stored(self, make: Callable[[Path], EditableGraph]) -> Source:
        settings = self.quantization.model_dump(exclude={"repair"})
        scales = file_digest(self.calibration_cache) if self.calibration_cache else None
        recipe = [self.source.digest, self.precision, settings, self.samples_digest, self.form, scales, self.is_tf32]
        return _cached(recipe, make)


def with_real_rounding(source: Source, subject: str) -> Source:
    """Return a graph that already has half-precision tensors, made to round and overflow as a GPU would."""

    def make(scratch: Path) -> EditableGraph:
        graph = EditableGraph.open(source, scratch, subject)
        emulate_half_types(graph)
        return graph

    return _cached([source.digest], make)


def _cached(recipe: Sequence[object], make: Callable[[Path], EditableGraph]) -> Source:
    def fill(folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            make(Path(scratch)).save(folder, external=True)

    key = digest_of([*recipe, code_digest("precision", "graph")])
    folder = verified_folder("simulations", key, fill)
    return Source("its simulation", folder / MODEL_FILE, tuple(path.name for path in folder.glob("*.data")), key)
