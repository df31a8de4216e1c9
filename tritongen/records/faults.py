"""Where a plan that failed validation goes wrong, and what cures it."""

from typing import Literal

from tritongen.records.base import RecordModel, Status


class Cure(RecordModel):
    """One change, tried on the whole graph with only its real outputs."""

    change: str
    """The change, written as keys of the model in the spec."""
    status: Status
    """`passed` if the plan then computes its graph on the inputs of the search."""
    detail: str = ""


class Fault(RecordModel):
    model: str
    version: int
    arch: str
    node: str | None = None
    """The name of the first node whose result departs from the simulation, or of its output if it has no name."""
    operator: str | None = None
    suspects: tuple[str, ...] = ()
    """The nodes after the last prefix that is right, up to the first one that is wrong."""
    detail: str = ""
    """How the result departs, in the judge's words."""
    graph: str | None = None
    """The file with the smallest graph that shows it."""
    graph_nodes: tuple[str, ...] = ()
    input: str | None = None
    """The file with that graph's input."""
    input_origin: Literal["real", "generated"] | None = None
    cures: tuple[Cure, ...] = ()
    is_repeatable: bool | None = None
    """Whether the unchanged graph was wrong again in a new build. If not, a cure may have passed by chance."""
    stopped: str | None = None
    """Why the search did not start, or did not end."""
    builds: int = 0
    seconds: float = 0
