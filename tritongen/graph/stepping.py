"""Steps a stateful model by hand, as Triton's sequence batcher would."""

import base64
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from tritongen.data.arrays import Array, Feed, numpy_type
from tritongen.data.dataset import Dataset, Labelled
from tritongen.data.samples import Samples
from tritongen.data.sequences import marked
from tritongen.records.interface import Tensor
from tritongen.records.sequencing import Mark, Sequencing, State

ALONE = Mark(1, start=True, end=True)


def encoded(array: Array) -> str:
    """Encode an array as `State.initial` holds it."""
    content = io.BytesIO()
    np.save(content, array, allow_pickle=False)
    return base64.b64encode(content.getvalue()).decode()


def decoded(initial: str) -> Array:
    return np.asarray(np.load(io.BytesIO(base64.b64decode(initial)), allow_pickle=False))


def initial_value(state: State, datatype: str) -> Array:
    assert state.shape is not None
    if state.initial is None:
        return np.full(state.shape, "" if datatype == "BYTES" else 0, numpy_type(datatype))
    return decoded(state.initial).astype(numpy_type(datatype)).reshape(state.shape)


class Stepper:
    """Keeps the state of any number of sequences."""

    def __init__(self, run: Callable[[Feed], Feed], inputs: Sequence[Tensor], sequencing: Sequencing) -> None:
        self._run, self._sequencing, self._inputs = run, sequencing, {tensor.name: tensor for tensor in inputs}
        self._states = [state for state in sequencing.states if state.input in self._inputs]
        self._initial = {
            state.input: initial_value(state, self._inputs[state.input].datatype) for state in self._states
        }
        self._held: dict[int, Feed] = {}

    def run(self, feed: Feed, mark: Mark | None = None) -> Feed:
        """Run one step. Without a mark, the request is a sequence of its own."""
        return self._step(feed, mark or ALONE)[1]

    def completed(self, samples: Iterable[tuple[Labelled, Mark]]) -> Iterator[Labelled]:
        """Yield each sample with the state and the controls that the model gets beside it."""
        return (Labelled(self._step(sample.feed, mark)[0], sample.labels) for sample, mark in samples)

    def _step(self, feed: Feed, mark: Mark) -> tuple[Feed, Feed]:
        whole = feed | (self._initial if mark.start else self._held.pop(mark.id)) | self._controls(mark)
        outputs = self._run(whole)
        if not mark.end:
            self._held[mark.id] = {state.input: outputs[state.output] for state in self._states}
        return whole, outputs

    def _controls(self, mark: Mark) -> Feed:
        feed = {}
        for control in self._sequencing.controls:
            if control.name not in self._inputs:
                continue
            tensor, flags = self._inputs[control.name], {"start": mark.start, "end": mark.end, "ready": True}
            value = control.false_true[flags[control.kind]] if control.kind in flags else mark.id
            filling = str(value) if tensor.datatype == "BYTES" else value
            feed[control.name] = np.full((1,) * len(tensor.shape), filling, numpy_type(tensor.datatype))
        return feed


@dataclass(frozen=True, kw_only=True)
class _SteppedDataset(Dataset):
    new_stepper: Callable[[], Stepper]

    def __iter__(self) -> Iterator[Feed]:
        return (sample.feed for sample in self.labelled())

    def labelled(self) -> Iterator[Labelled]:
        return self.new_stepper().completed(marked(super().labelled(), self))


def whole_dataset(
    samples: Samples,
    inputs: Sequence[Tensor],
    sequencing: Sequencing | None,
    run: Callable[[Feed], Feed],
    targets: Path | None = None,
    outputs: Sequence[Tensor] = (),
) -> Dataset:
    """Return samples with every input. A stateful model's files hold what clients send, and `run` gives the rest."""
    if sequencing is None:
        return Dataset(samples, inputs, targets, outputs)
    sent = [tensor for tensor in inputs if tensor.name not in sequencing.inputs]
    return _SteppedDataset(samples, sent, targets, outputs, new_stepper=partial(Stepper, run, inputs, sequencing))
