"""Simulates a right conversion of a model under test. It starts from the source, so it shares no served fault."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

from tritongen import progress
from tritongen.accuracy.frozen import feed_digest
from tritongen.accuracy.limits import INTEGER_KERNEL_ERROR, SLACK_FOR_UNKNOWN_SCALES, Arithmetic, Limits, limits_for
from tritongen.data.arrays import Feed
from tritongen.data.samples import Samples
from tritongen.errors import BadInput
from tritongen.graph.declared import precision_of
from tritongen.graph.onnx_file import load_model
from tritongen.graph.reference import Reference
from tritongen.graph.session import RunError
from tritongen.graph.source import Source, open_source
from tritongen.graph.stepping import whole_dataset
from tritongen.inference.under_test import Answering, ModelUnderTest
from tritongen.precision.calibration_cache import CACHE_FILE
from tritongen.precisions import half_precision_of, is_quantized
from tritongen.records.base import Precision
from tritongen.records.checks import Quantization
from tritongen.records.model import OnnxRecord
from tritongen.records.sequencing import Mark
from tritongen.repository.store import altered_files
from tritongen.spec.schema import Checks

if TYPE_CHECKING:
    from tritongen.precision.converter import Form
    from tritongen.precision.simulation import Recipe

_RANGE_SAMPLES = 1024


class Simulation:
    def __init__(self, subject: ModelUnderTest, arch: str | None) -> None:
        self._subject = subject
        self._record = subject.stored.record
        self._arch = arch
        self._graph: Reference | None = None
        self._is_impossible = False

    @cached_property
    def precision(self) -> Precision:
        """The precision that the model runs in on this architecture."""
        record, settings = self._record, self._subject.given_settings
        if self._subject.stored.traits.serves == "plans" and (record is None or record.is_taken_over):
            stated = [precision for precision in settings.precision if precision != "auto"]
            if "precision" in settings.model_fields_set and len(stated) == 1:
                return stated[0]
        if not isinstance(record, OnnxRecord) or self._is_served_as_it_came:
            return self._original_precision
        return next((plan.precision for plan in record.plans if plan.arch == self._arch), record.precision)

    @property
    def is_quantized_by_others(self) -> bool:
        """Did its graph come with Q/DQ? Then that graph is the conversion that the server has to compute."""
        return self.precision == self._original_precision and is_quantized(self.precision)

    @property
    def knows_the_scales(self) -> bool:
        """False for INT8 or FP8 whose scales, or whose choice of layers, only its builder knows."""
        return not is_quantized(self.precision) or self.is_quantized_by_others or self._calibration is not None

    def run(self, feed: Feed, mark: Mark | None = None) -> Feed | None:
        """Return None if the model cannot be simulated, or the simulation rejects this request."""
        with suppress(RunError, BadInput):
            return self._stepped(feed, mark) if self._subject.reference and not self._is_impossible else None
        return None

    @cached_property
    def _stepped(self) -> Answering:
        return self._subject.stepped(self._run)

    def _run(self, feed: Feed) -> Feed:
        if self._graph is None:
            self._is_impossible = True
            with progress.step(f"Simulating a right conversion of {self._subject.title}"):
                samples = self._calibration or self._subject.data
                graph = self._recipe(samples, feed).graph(lambda: self._feeds(samples) or [feed], self._subject.name)
                self._graph = Reference(graph, basic=True)
                self._is_impossible = False
        return self._graph.run(feed)

    def _recipe(self, samples: Samples | None, feed: Feed) -> "Recipe":
        from tritongen.precision.simulation import Recipe  # ONNX's converters are slow to import.

        stored, source, digest = self._subject.stored, self._subject.source, samples.digest if samples else None
        assert source
        if self.is_quantized_by_others:
            return Recipe(self._original_graph(source), "fp16", Quantization(), digest)
        if not is_quantized(self.precision):
            half = half_precision_of(self.precision)
            is_tf32 = self.precision == "fp32" and (self._arch is not None or stored.needs_gpu)
            return Recipe(source, half, self._quantization or Quantization(), digest, is_tf32=is_tf32)
        if self._calibration and self._quantization:
            form: Form = "runtime" if stored.traits.serves == "onnx" else "simulated"
            return Recipe(source, self.precision, self._quantization, digest, form)
        # Like TensorRT's own calibration, it smooths nothing.
        plain = Quantization(smooth=False, keep=self._quantization.keep if self._quantization else ())
        cache = stored.version_folder / CACHE_FILE
        digest = digest or feed_digest(feed).hex()
        return Recipe(source, self.precision, plain, digest, calibration_cache=cache if cache.is_file() else None)

    def _feeds(self, samples: Samples | None) -> list[Feed]:
        reference, interface = self._subject.reference, self._subject.interface
        if not (samples and reference and interface):
            return []
        dataset = whole_dataset(samples, interface.inputs, self._subject.sequencing, reference.run)
        return list(dataset if self._calibration else islice(dataset, _RANGE_SAMPLES))

    @cached_property
    def _quantization(self) -> Quantization | None:
        """How tritongen converted it, if the reference is the graph that was converted."""
        record, subject = self._subject.stored.onnx_record, self._subject
        if record and not record.reference and subject.source_digest == record.source.digest:
            return record.quantization
        return None

    @cached_property
    def _calibration(self) -> Samples | None:
        """The samples that its Q/DQ scales come from, if they can still be found."""
        is_explicit = self._quantization is not None and self._quantization.mode == "explicit"
        return self._subject.calibration if is_explicit and is_quantized(self.precision) else None

    @cached_property
    def _is_served_as_it_came(self) -> bool:
        """Is its ONNX file someone else's, which tritongen at most copied?"""
        record, stored = self._record, self._subject.stored
        if stored.traits.serves != "onnx" or record is None:
            return stored.traits.serves == "onnx"
        is_copied = record.is_taken_over and not (isinstance(record, OnnxRecord) and record.is_converted)
        return is_copied and not altered_files(stored.folder, record)

    @cached_property
    def _original_precision(self) -> Precision:
        """The lowest precision that the graph had before tritongen changed it."""
        stored = self._subject.stored
        if self._is_served_as_it_came:
            with suppress(BadInput, OSError):
                return precision_of(load_model(stored.onnx_file))
        if stored.onnx_record:
            return stored.onnx_record.interface.precision
        if self._record:
            return self._record.listed_precision
        source = self._subject.source
        return precision_of(load_model(source.path)) if source else "fp32"

    def _original_graph(self, reference: Source) -> Source:
        subject, record = self._subject, self._record
        if self._is_served_as_it_came:
            return open_source(str(subject.stored.onnx_file))
        if isinstance(record, OnnxRecord):
            is_reference = not record.reference and subject.source_digest == record.source.digest
            return reference if is_reference or record.interface.obstacle else subject.as_built(subject.original)
        return reference


def limits_of(simulations: Sequence[Simulation], precision: Arithmetic, settings: Checks) -> Limits:
    """Return the limits of a model, given its own simulation and those of its steps."""
    limits = limits_for(precision, settings)
    if not all(simulation.knows_the_scales for simulation in simulations):
        limits = replace(limits, slack=SLACK_FOR_UNKNOWN_SCALES)
    if any(simulation.is_quantized_by_others for simulation in simulations):
        # Integer kernels round the other way now and then, which a simulation of the same graph may never do.
        limits = replace(limits, least_error=INTEGER_KERNEL_ERROR)
    return limits
