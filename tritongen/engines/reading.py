"""Tells layer info, profiles and logs apart by their content, and reads each."""

import json
import math
import re
import statistics
from pathlib import Path
from typing import Any

from tritongen.engines.facts import EngineFacts
from tritongen.engines.layers import read_layer
from tritongen.engines.logs import read_log
from tritongen.errors import BadInput
from tritongen.files.text import parse_json, read_text

_WHAT = "layer info, a profile or a log from TensorRT"
_REMEDY = "Make them with trtexec --profilingVerbosity=detailed --exportLayerInfo=FILE --exportProfile=FILE."
_RAW_NAME = re.compile(r'("name"\s*:\s*")(.*?)("\s*,\s*"timeMs")')
_RAW_FIELD = re.compile(
    r'^(\s*"(?:Name|Metadata)"\s*:\s*"|\{?"(?:Layers|Bindings)": \["|,")(.*)("\s*,?\s*)$', re.MULTILINE
)
"""A name in layer info: as a field, or on a line of its own in the list of layers or of bindings."""


def read_facts(path: Path) -> EngineFacts:
    return parse_facts(read_text(path, _WHAT), path)


def parse_facts(text: str, subject: object) -> EngineFacts:
    if not re.match(r'\s*(\{|\[\s*[{"\]])', text):
        if facts := read_log(text):
            return facts
        raise BadInput("explain-unreadable", subject, f"This is not {_WHAT}, nor a plan or an ONNX model.", _REMEDY)
    content = _json(text, subject)
    entries = content.get("Layers") if isinstance(content, dict) else content
    if isinstance(entries, list):
        objects = [entry for entry in entries if isinstance(entry, dict)]
        if any("count" in entry or "timeMs" in entry or "averageMs" in entry for entry in objects):
            return _profile(objects, subject)
        if runs := [entry["computeMs"] for entry in objects if _is_time(entry.get("computeMs"))]:
            return EngineFacts(ms=statistics.median(runs))
        are_layers = all(isinstance(entry, str) or (isinstance(entry, dict) and "Name" in entry) for entry in entries)
        if are_layers and (entries or isinstance(content, dict)):
            return EngineFacts(layers=tuple(map(read_layer, entries)))
    raise BadInput("explain-unreadable", subject, f"This is JSON, but not {_WHAT}.", _REMEDY)


def _json(text: str, subject: object) -> Any:
    """Parse trtexec's JSON.

    trtexec writes names as they are, so a quote or a backslash in one has to be escaped first.
    """

    def escape(match: re.Match[str]) -> str:
        return match[1] + json.dumps(match[2])[1:-1] + match[3]

    is_profile = '"timeMs"' in text[:1000] and len(max(text.split("\n"), key=len)) < 1 << 16
    # A name with a backslash may parse, as another name; so trtexec's own layout is always taken as raw.
    is_raw = is_profile and '\n, { "name" : ' in text
    names = _RAW_NAME if is_profile else _RAW_FIELD
    try:
        try:
            return json.loads(names.sub(escape, text) if is_raw else text, strict=False)
        except ValueError:
            return parse_json(names.sub(escape, text), strict=False)
    except (ValueError, RecursionError) as error:
        message = f"It starts as JSON, but is cut short or damaged: {error}."
        raise BadInput("explain-unreadable", subject, message, "Copy it again, or export it again.") from error


def _profile(objects: list[dict[str, Any]], subject: object) -> EngineFacts:
    times = []
    for entry in objects:
        if "name" not in entry:
            continue
        if not _is_time(entry.get("averageMs")):
            message = f"The layer '{entry['name']}' has no usable averageMs."
            raise BadInput("explain-unreadable", subject, message, "Export the profile again.")
        times.append((str(entry["name"]), float(entry["averageMs"])))
    return EngineFacts(times=tuple(times))


def _is_time(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < 1e12 and math.isfinite(value)
