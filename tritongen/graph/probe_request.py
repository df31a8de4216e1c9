"""What the probing of a model is asked for."""

from dataclasses import dataclass, field

from tritongen.data.samples import Samples
from tritongen.errors import BadInput
from tritongen.records.interface import Profile, ShapeRange
from tritongen.records.sequencing import Sequencing
from tritongen.targets.releases import TritonRelease

DEFAULT_BATCH_SIZE = 8


class SizesRejected(BadInput):
    """The model does not run at one end of the shapes that the request states."""


@dataclass(frozen=True)
class ProbeRequest:
    """How the user wants a model served."""

    name: str
    profiles: tuple[Profile, ...] = ()
    max_batch_size: int | None = None
    fix_graph: bool = False
    data: Samples | None = None
    runtime: TritonRelease | None = None
    """The release whose ONNX Runtime will load the file, if one will."""
    shape_values: dict[str, ShapeRange] = field(default_factory=dict)
    sequencing: Sequencing | None = None
    backend: str | None = None
    """What the model is being built for. None where it is only run here, as a reference."""
    reference: str | None = None
    """The location of a model that computes the same, to probe instead if ONNX Runtime cannot run this one."""
