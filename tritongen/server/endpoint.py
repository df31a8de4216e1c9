"""What every kind of server yields."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tritongen.records.results import ServerInfo
from tritongen.targets.gpus import Gpu


@dataclass(frozen=True)
class Endpoint:
    info: ServerInfo
    grpc: str | None = None
    """`host:port`. A server given by URL has only one of the two."""
    http: str | None = None
    metrics: str | None = None
    tls: bool = False
    ca_cert: Path | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    may_load: bool = True
    gpus: tuple[Gpu, ...] | None = ()
    """The server's GPUs, or None if they are not known."""
    ending: Callable[[], str | None] = field(default=lambda: None, repr=False)
    """How the server ended, with the cause from its log; None while it runs."""
    memory_mb: Callable[[], float | None] = field(default=lambda: None, repr=False)
    """The host memory that it uses, where that can be seen."""
    callees: tuple[str, ...] = ()
    """The models to load before one that calls others. Its code may choose any of them at run time."""
    engine_ns: Callable[[str], int | None] = field(default=lambda model: None, repr=False)
    """A model's time in its engine so far, summed over requests, where Triton's compute time holds more than that."""

    @property
    def protocols(self) -> list[str]:
        return [name for name in ("grpc", "http") if getattr(self, name)]
