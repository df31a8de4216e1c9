"""The first bytes of a TensorRT plan. They give its kind, size and version, but not its architecture."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

_LAYOUT = struct.Struct("<4sIQQ4B")
_LIBRARIES: dict[bytes, Literal["tensorrt", "tensorrt_rtx"]] = {
    b"ftrt": "tensorrt",
    b"ptrt": "tensorrt",
    b"vtrt": "tensorrt_rtx",
}


@dataclass(frozen=True)
class PlanHeader:
    library: Literal["tensorrt", "tensorrt_rtx"]
    version: str | None = None
    """The TensorRT version, or None if the header's layout is unknown, as before TensorRT 10."""
    size: int | None = None
    prefix: int = 0
    """Bytes that an exporter put in front: a length, then that much JSON."""


def read_plan_header(path: Path) -> PlanHeader | None:
    """Read a plan's header, or return None if the file is not a plan."""
    with path.open("rb") as file:
        start, prefix = file.read(_LAYOUT.size), 0
        if start[:4] not in _LIBRARIES and start[4:5] == b"{":
            prefix = 4 + int.from_bytes(start[:4], "little")
            file.seek(prefix)
            start = file.read(_LAYOUT.size)
    library = _LIBRARIES.get(start[:4])
    if library is None:
        return None
    if len(start) < _LAYOUT.size:
        return PlanHeader(library, size=_LAYOUT.size, prefix=prefix)
    magic, container, _, size, *version = _LAYOUT.unpack(start)
    is_known = magic == b"vtrt" or (magic == b"ftrt" and container == 0 and 10 <= version[0] < 30)
    if not is_known:
        return PlanHeader(library, prefix=prefix)
    return PlanHeader(library, ".".join(map(str, version)), size, prefix)
