"""The shape syntax of `--shape` and `shapes`: `1x1:8x64:32x256` (min:opt:max), or one shape."""

import re
from collections.abc import Mapping

from tritongen.records.base import Shape
from tritongen.records.interface import ShapeRange

MAX_ELEMENTS = 2**31 - 1
_SYNTAX = "Write MIN:OPT:MAX, such as 1x1:8x64:32x256, or one shape, with the batch axis"


def parse_range(value: object) -> ShapeRange:
    """Parse `MIN:OPT:MAX`, one shape, a list of sizes, or a mapping with `min`, `opt` and `max`."""
    if isinstance(value, ShapeRange):
        return value
    if isinstance(value, Mapping) and set(value) == {"min", "opt", "max"}:
        parts = [value["min"], value["opt"], value["max"]]
    else:
        parts = [value] if isinstance(value, list | tuple) else str(value).split(":")
    if len(parts) not in (1, 3):
        raise ValueError(f"'{value}' has {len(parts)} shapes. {_SYNTAX}")
    if len(parts) == 1:
        parts = parts * 3
    low, opt, high = map(_shape, parts)
    if not len(low) == len(opt) == len(high):
        raise ValueError(f"The shapes in '{value}' differ in rank. {_SYNTAX}")
    for axis, sizes in enumerate(zip(low, opt, high, strict=True)):
        if list(sizes) != sorted(sizes):
            raise ValueError(f"Axis {axis} of '{value}' is not in the order min <= opt <= max. {_SYNTAX}")
    return ShapeRange(min=low, opt=opt, max=high)


def parse_option(text: str) -> tuple[str, ShapeRange]:
    """Parse `NAME=RANGE`. The split is at the last `=`, since a tensor's name may hold any character."""
    name, equals, sizes = text.rpartition("=")
    if not equals or not name:
        raise ValueError(f"'{text}' names no input. Write NAME=SHAPE, such as input_ids=1x1:8x64:32x256")
    return name, parse_range(sizes)


def _shape(part: object) -> Shape:
    text = "x".join(map(str, part)) if isinstance(part, list | tuple) else str(part).strip().lower()
    if text in ("", "scalar") and not (isinstance(part, str) and not text):
        return ()
    sizes = re.split(r"\s*[x×]\s*", text)
    if not all(re.fullmatch(r"[0-9]{1,12}", size) for size in sizes):
        raise ValueError(f"'{text}' is not a shape of whole sizes. {_SYNTAX}")
    if int(sizes[0]) == 0:
        raise ValueError(f"The first axis of '{text}' is 0, and a request needs at least one row. {_SYNTAX}")
    elements = 1
    for size in sizes:
        elements *= int(size) or 1
    if elements > MAX_ELEMENTS:
        raise ValueError(f"'{text}' has more than the {MAX_ELEMENTS:,} elements that a tensor may have")
    return tuple(map(int, sizes))
