"""What the probing of a model is asked for."""

from dataclasses import dataclass, field

from tritongen.data.samples import Samples
from tritongen.records.interface import Profile, ShapeRange
from tritongen.records.sequencing import Sequencing
from tritongen.targets.releases import Release


@dataclass(frozen=True)
class ProbeRequest:
    """How the user wants a model served."""

    name: str
    profiles: tuple[Profile, ...] = ()
    max_batch_size: int | None = None
    fix_graph: bool = False
    data: Samples | None = None
    runtime: Release | None = None
    """The release whose ONNX Runtime will load the file, if one will."""
    shape_values: dict[str, ShapeRange] = field(default_factory=dict)
    sequencing: Sequencing | None = None
