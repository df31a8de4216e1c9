"""The release table. All knowledge of which Triton holds what is in releases.toml."""

import re
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tritongen.targets.arch import capability

DEFAULT_RELEASE = "25.06"


@dataclass(frozen=True)
class Release:
    """Values are None where they are not known, as for a release newer than the table."""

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

    @property
    def image(self) -> str:
        return f"nvcr.io/nvidia/tritonserver:{self.name}-py3"

    @property
    def max_ir_version(self) -> int | None:
        return _since("onnxruntime", self.onnxruntime).get("ir")

    @property
    def max_opset(self) -> int | None:
        return _since("onnxruntime", self.onnxruntime).get("opset")


def numbers(version: str) -> tuple[int, ...]:
    """`10.11.0.33` as integers, which compare rightly. A suffix such as `.post1` is dropped."""
    leading = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, leading[0].split("."))) if leading else ()


def parse_release(text: str) -> str:
    match = re.fullmatch(r"[rv]?(\d\d\.(?:0[1-9]|1[0-2]))(?:-py3)?", text.strip().lower())
    if not match:
        raise ValueError(f"'{text}' is not a Triton release. Write it as YY.MM, such as {DEFAULT_RELEASE}")
    return match[1]


def release(name: str) -> Release:
    row = _in_span("systems", name) | _table()["releases"].get(name, {})
    return Release(name, **row | {key: tuple(row.get(key, ())) for key in ("lacks", "unconfirmed")})


def releases() -> list[Release]:
    return [release(name) for name in _table()["releases"]]


def oldest_loading(ir_version: int, opset: int) -> Release | None:
    """The first release whose ONNX Runtime loads such a model."""
    fitting = (r for r in releases() if (r.max_ir_version or 0) >= ir_version and (r.max_opset or 0) >= opset)
    return next(fitting, None)


def builds_for(tensorrt: str, arch: str) -> bool:
    row = _since("tensorrt", tensorrt)
    return capability(row.get("oldest", arch)) <= capability(arch) <= capability(row.get("newest", arch))


def loads_plan(runtime: str, builder: str, *, version_compatible: bool = False) -> bool:
    """Versions are compared as far as both are known: `8.6.1` may be `8.6.1.6`."""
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
    rows = [row for first, row in _table()[section].items() if version and numbers(first) <= numbers(version)]
    return rows[-1] if rows else {}


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("releases.toml").read_text())
