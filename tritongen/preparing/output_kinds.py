"""Infers the `output_kinds` that `init` writes into a spec, for the user to correct."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from tritongen.accuracy.reference_stats import Outputs, ReferenceStats
from tritongen.data.arrays import Feed
from tritongen.data.dataset import Dataset
from tritongen.data.generate import generate
from tritongen.data.samples import Samples
from tritongen.errors import BadInput
from tritongen.graph.reference import Reference
from tritongen.graph.session import RunError
from tritongen.graph.source import Source, edited
from tritongen.records.interface import Interface

_REAL_SAMPLES = 128
_GENERATED_SAMPLES = 32


@dataclass(frozen=True)
class InferredKind:
    output: str
    kind: str
    reason: str
    mask: str | None
    is_guess: bool
    """Whether the kind may be wrong: on generated inputs, a classifier varies little and looks like a regression."""


def inferred_kinds(source: Source, interface: Interface, samples: Samples | None) -> list[InferredKind]:
    """Return the kind of each output, or an empty list if ONNX Runtime cannot run the model."""
    state = {*interface.carried_outputs, *interface.suggested_state.values()}
    names = [tensor.name for tensor in interface.outputs if tensor.name not in state]
    try:
        reference = Reference(edited(source, interface.edits))
        answers = [(feed, reference.run(feed)) for feed in _feeds(interface, samples)]
    except (BadInput, RunError):
        return []
    stats = ReferenceStats(Outputs(names, interface.max_batch_size > 0, is_generated=samples is None), answers)
    left_out = set(stats.without_estimate)
    if stats.detections:  # The kind is stated once, on the output with the boxes.
        layout = stats.detections.layout
        left_out |= set(layout.outputs[1:] if layout.box is not None else layout.outputs)
    return [
        InferredKind(name, meaning.kind, meaning.reason, meaning.mask, not samples and meaning.kind == "regression")
        for name, meaning in stats.meanings.items()
        if name not in left_out
    ]


def _feeds(interface: Interface, samples: Samples | None) -> Iterator[Feed]:
    if samples:
        return islice(Dataset(samples, interface.inputs), _REAL_SAMPLES)
    usual = {name: sizes.opt for name, sizes in interface.profiles[0].items()}
    shapes = {name: (1, *shape[1:]) if interface.max_batch_size else shape for name, shape in usual.items()}
    return (generate(interface.inputs, interface.values, shapes, seed) for seed in range(_GENERATED_SAMPLES))
