"""What the files about one engine say, before any of it is interpreted."""

import dataclasses
from dataclasses import dataclass, field

from tritongen.records.engine import Layer


@dataclass(frozen=True)
class Race:
    """The kernels that the builder timed for one layer, with one choice of types and formats."""

    layer: str
    ms: float
    """The time of the fastest kernel."""
    sparse_ms: float | None
    """The time of the fastest sparse kernel, or None if none was timed."""


@dataclass(frozen=True)
class EngineFacts:
    layers: tuple[Layer, ...] | None = None
    times: tuple[tuple[str, float], ...] = ()
    """Each layer's name and milliseconds."""
    eligible: tuple[str, ...] | None = None
    chosen: tuple[str, ...] | None = None
    """The layers that the builder's log names as able to use, and as using, sparse kernels."""
    races: dict[str, tuple[Race, ...]] = field(default_factory=dict)
    """The races, by the name of the kernel that won them."""
    sparsity_allowed: bool | None = None
    arch: str | None = None
    device: str | None = None
    tensorrt: str | None = None
    ms: float | None = None
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def __or__(self, other: "EngineFacts") -> "EngineFacts":
        """Return these facts, with the missing ones taken from `other`."""
        known = {key: value for key, value in vars(self).items() if value not in (None, {}) and key != "times"}
        merged = dataclasses.replace(other, **known, times=self.times or other.times)
        if not self.is_detailed and other.is_detailed and len(other.layers or ()) == len(self.layers or ()):
            return dataclasses.replace(merged, layers=other.layers)
        return merged

    @property
    def is_detailed(self) -> bool:
        return any(layer.kind for layer in self.layers or ())
