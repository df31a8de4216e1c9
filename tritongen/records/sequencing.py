"""The tensors that Triton's sequence batcher gives a stateful model, and that its clients never see."""

from typing import Literal, NamedTuple

from tritongen.records.base import RecordModel, Shape

Control = Literal["start", "end", "ready", "corrid"]


class Mark(NamedTuple):
    """A request's place in its sequence."""

    id: int
    start: bool
    end: bool


class State(RecordModel):
    input: str
    output: str
    shape: Shape | None = None
    """The shape of one sequence's initial state, including the batch axis. None until the model has been read."""
    initial: str | None = None
    """Its value at the start, as a `.npy` file in Base64. None for zeros."""


class ControlInput(RecordModel):
    name: str
    kind: Control
    false_true: tuple[float, float] = (0, 1)


class Sequencing(RecordModel):
    states: tuple[State, ...] = ()
    controls: tuple[ControlInput, ...] = ()
    is_configured: bool = False
    """True if it comes from a hand-written config. The graph must then be served as it is."""

    @property
    def inputs(self) -> set[str]:
        return {*(state.input for state in self.states), *(control.name for control in self.controls)}

    @property
    def outputs(self) -> set[str]:
        return {state.output for state in self.states}


class Adapter(RecordModel):
    """Nodes at one end of the served copy, between a tensor as Triton needs it and as the graph has it."""

    name: str
    served_name: str
    datatype: str
    dims: tuple[int | str, ...]
    """The dims of the served tensor."""
    order: tuple[int, ...] | None = None
    """The permutation of a Transpose."""
    reshape: Shape | None = None
    keeps_output: bool = False
    """Whether the graph's own output stays beside the served one, for clients."""
