"""The release table. All knowledge of which Triton holds what is in releases.toml."""

import re
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tritongen.targets.arch import capability

DEFAULT_RELEASE = "25.06"
PART_TITLES = {
    "server": "Triton",
    "tensorrt": "TensorRT",
    "onnxruntime": "ONNX Runtime",
    "cuda": "CUDA",
    "os": "operating system",
    "python": "Python",
    "numpy": "NumPy",
    "driver": "driver",
    "backends": "backends",
}
"""How messages name the fields of a `TritonRelease`."""


@dataclass(frozen=True)
class TritonRelease:
    """What a Triton release contains. A value is None if it is unknown, as for a release newer than the table."""

    name: str
    server: str | None = None
    tensorrt: str | None = None
    cuda: str | None = None
    onnxruntime: str | None = None
    driver: int | None = None
    lacks: tuple[str, ...] = ()
    unconfirmed: tuple[str, ...] = ()
    os: str | None = None
    python: str | None = None
    """Major and minor version, such as "3.10"."""
    numpy: str | None = None
    """The leading numbers of the version, as far as they are known: "1.26", or only "1"."""
    backends: tuple[str, ...] | None = None
    """The backends that the image was to be built with. `has_backend` also takes account of `lacks`."""

    def has_backend(self, name: str) -> bool | None:
        """Return whether the stock image has it, or None if that is not known."""
        if name in self.lacks:
            return False
        return None if self.backends is None else name in self.backends

    @property
    def image(self) -> str:
        return f"nvcr.io/nvidia/tritonserver:{self.name}-py3"

    @property
    def igpu_image(self) -> str:
        """The image for JetPack 6. Its TensorRT may be older than the table's."""
        return f"{self.image}-igpu"

    def is_image(self, image: str | None) -> bool:
        """Return whether that is one of the release's stock images, in any registry."""
        return (image or "").endswith((f":{self.name}-py3", f":{self.name}-py3-igpu"))

    @property
    def is_before_table(self) -> bool:
        return bool(re.fullmatch(r"\d\d\.\d\d", self.name)) and self.name < releases()[0].name

    @property
    def max_ir_version(self) -> int | None:
        return self._onnx_limits.get("ir")

    @property
    def max_opset(self) -> int | None:
        return self._onnx_limits.get("opset")

    @property
    def _onnx_limits(self) -> dict[str, Any]:
        """The highest IR version and opset. A release from before the table loads no more than the table's first."""
        if self.onnxruntime is None and self.is_before_table:
            return _since("onnxruntime", releases()[0].onnxruntime)
        return _since("onnxruntime", self.onnxruntime)


def numbers(version: str) -> tuple[int, ...]:
    """Split a version such as `10.11.0.33` into integers, for comparing. A suffix such as `.post1` is dropped."""
    leading = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, leading[0].split("."))) if leading else ()


def parse_release(text: str) -> str:
    match = re.fullmatch(r"[rv]?(\d\d\.(?:0[1-9]|1[0-2]))(?:-py3)?", text.strip().lower())
    if not match:
        raise ValueError(f"'{text}' is not a Triton release. Write it as YY.MM, such as {DEFAULT_RELEASE}")
    return match[1]


def release(name: str) -> TritonRelease:
    row = _in_span("systems", name) | _in_span("backends", name) | _table()["releases"].get(name, {})
    fields: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in row.items()}
    return TritonRelease(name, **fields)


@cache
def releases() -> tuple[TritonRelease, ...]:
    return tuple(release(name) for name in _table()["releases"])


def oldest_loading(ir_version: int, opset: int) -> TritonRelease | None:
    """Return the first Triton release whose ONNX Runtime loads this IR version and opset."""
    fitting = (r for r in releases() if (r.max_ir_version or 0) >= ir_version and (r.max_opset or 0) >= opset)
    return next(fitting, None)


def assumed_tensorrt(target: TritonRelease) -> str | None:
    """Return the TensorRT version of this Triton release, or else of the last earlier one that is known."""
    earlier = (known.tensorrt for known in reversed(releases()) if known.tensorrt and known.name <= target.name)
    return next(earlier, None)


def last_with_backend(name: str) -> TritonRelease | None:
    """Return the newest Triton release that is known to have the backend, or None if no stock image has it."""
    return next((candidate for candidate in reversed(releases()) if candidate.has_backend(name)), None)


def plugins_in(tensorrt: str) -> set[str]:
    added = {name for row in _up_to("plugins", tensorrt).values() for name in row.get("added", ())}
    return added - plugins_dropped(tensorrt).keys()


def plugins_dropped(tensorrt: str) -> dict[str, str]:
    """Return each plugin that only an earlier TensorRT has, with the version that dropped it."""
    return _dropped("plugins", tensorrt)


def modules_dropped(python: str) -> dict[str, str]:
    """Return each standard module that only an earlier Python has, with the version that dropped it."""
    return _dropped("python", python)


def builds_for(tensorrt: str, arch: str) -> bool:
    row = _since("tensorrt", tensorrt)
    if arch in row.get("lacks", ()):
        return False
    return capability(row.get("oldest", arch)) <= capability(arch) <= capability(row.get("newest", arch))


def loads_plan(runtime: str, builder: str, *, version_compatible: bool = False) -> bool:
    """Return whether TensorRT `runtime` loads a plan from TensorRT `builder`.

    Versions are compared as far as both are known: `8.6.1` may be `8.6.1.6`.
    """
    new, old = numbers(runtime), numbers(builder)
    if all(a == b for a, b in zip(new, old, strict=False)):
        return True
    return version_compatible and new > old and (new[0] - old[0] <= 1 or (old[0], new[0]) == (8, 10))


def _in_span(section: str, name: str) -> dict[str, Any]:
    for span, row in _table()[section].items():
        first, last = span.split("-")
        if first <= name <= last:
            return dict(row)
    return {}


def _since(section: str, version: str | None) -> dict[str, Any]:
    rows = list(_up_to(section, version).values()) if version else []
    return rows[-1] if rows else {}


def _dropped(section: str, version: str) -> dict[str, str]:
    return {name: first for first, row in _up_to(section, version).items() for name in row.get("dropped", ())}


def _up_to(section: str, version: str) -> dict[str, dict[str, Any]]:
    return {first: row for first, row in _table()[section].items() if numbers(first) <= numbers(version)}


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("releases.toml").read_text())
