"""TensorRT's calibration cache: a header, then `tensor name: scale`, the scale as the hex of a float32."""

import re
import struct
from collections.abc import Mapping
from pathlib import Path

from tritongen.errors import BadInput
from tritongen.files.text import encoding_of, read_text
from tritongen.targets.releases import numbers

CACHE_FILE = "calibration.cache"


def is_calibration_cache(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(16)
    return start.decode(encoding_of(start), "ignore").startswith("TRT-")


def read_cache(path: Path) -> tuple[str, dict[str, float]]:
    """Return the algorithm, and each tensor's scale."""
    first, *lines = read_text(path, "a calibration cache").split("\n")
    header = re.fullmatch(r"TRT-\d+-(\w+)", first.strip())
    scales = {}
    for number, line in enumerate(lines, 2):
        entry = re.fullmatch(r"(.+): ([0-9a-fA-F]{1,8})\s*", line)
        scale = struct.unpack(">f", bytes.fromhex(entry[2].zfill(8)))[0] if entry else -1
        if entry and 0 <= scale < float("inf"):
            scales[entry[1]] = scale
        elif line.strip():
            message = f"Line {number} is not 'tensor: 8 hex digits' with a finite scale."
            raise BadInput("calibration-invalid", path, message, "Calibrate again.", file=str(path), line=number)
    if not header or not scales:
        raise BadInput("calibration-invalid", path, "It has no header, or no scales.", "Calibrate again.")
    return header[1], scales


def cache_text(scales: Mapping[str, float], algorithm: str, tensorrt: str) -> str:
    """Return a cache under the builder's own version. With any other, TensorRT would calibrate anew, with no data."""
    major, minor, patch, *_ = *numbers(tensorrt), 0, 0
    lines = [f"TRT-{major * (1000 if major < 10 else 10000) + minor * 100 + patch}-{algorithm}"]
    lines += [f"{name}: {struct.pack('>f', scale).hex()}" for name, scale in scales.items()]
    return "\n".join(lines) + "\n"
