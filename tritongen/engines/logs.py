"""The log of `trtexec`, or of a builder: layers, times, sparsity, and where it ran."""

import re
from typing import Any

from tritongen.engines.facts import EngineFacts
from tritongen.engines.layers import read_layer
from tritongen.engines.races import NUMBER, read_races

_PREFIX = re.compile(r"(?:\[(?:[\d/:.-]+|TRT|[VIWE])\] ?)*")
_FACTS = {
    "device": re.compile(r"Selected Device: (.+)"),
    "arch": re.compile(r"Compute Capability: (\d{1,2}\.\d)$"),
    "tensorrt": re.compile(r"TensorRT(?:-RTX)? version: ([\d.]+)"),
    "ms": re.compile(rf"GPU Compute Time: min = .{{0,100}}?median = ({NUMBER}) ms"),
    "sparsity_allowed": re.compile(r"Sparsity: (\w+)"),
}
_SPARSITY = {
    "eligible": re.compile(r"\(Sparsity\) (?:Found \d+ layer\(s\) eligible|Layers eligible)[^:]{0,60}:(.*)"),
    "chosen": re.compile(r"\(Sparsity\) (?:Chose \d+ layer\(s\)|TRT inference plan picked)[^:]{0,60}:(.*)"),
}
_TENSOR = re.compile(r"[(\[](Float|Half|BFloat16|Int\d+|UInt8|FP\d|Bool)[\[(]([-\d,:]*)")
_TIMES_LAST = re.compile(rf"\s*{NUMBER}\s+({NUMBER})\s+(?:{NUMBER}\s+)?{NUMBER}\s+(\S.*)")
_LONGEST_LINE = 1 << 20


def read_log(text: str) -> EngineFacts | None:
    """Return the facts about the last engine in a TensorRT log. None if the text is not such a log."""
    facts: dict[str, Any] = {}
    entries: list[Any] = []
    tactics: dict[str, str] = {}
    times: list[tuple[str, float]] = []
    section, is_log = "", False
    for raw in text.split("\n"):
        is_log = is_log or "[TRT]" in raw[:60] or "TensorRT.trtexec" in raw[:60]
        prefix = _PREFIX.match(raw)
        line = raw[prefix.end() if prefix else 0 :][:_LONGEST_LINE].rstrip()
        if line in ("Engine Layer Information:", "Layers:"):
            entries, section = [], "layers"
        elif line.startswith("=== Profile"):
            times, section = [], "profile"
        elif section == "profile":
            if "Time" in line and "Avg." in line:
                section = "names first" if line.split()[0] == "Layer" else "profile"
            elif not _add_time(times, line, None):
                section = ""
        elif section == "names first":
            if not _add_time(times, line, 4):
                section = ""
        elif line.startswith("Layer(") and ", Tactic: " in line:
            entries.append(_from_builder(line, tactics))
        elif line.startswith("Name: ") and ", LayerType: " in line:
            entries.append(_from_inspector(line))
        elif section == "layers" and line and line != "Bindings:" and not (prefix and prefix.end()):
            entries.append(line)
        else:
            section = ""
            _read_fact(line, facts, tactics)
    if not (is_log or entries or times):
        return None
    return EngineFacts(
        layers=tuple(map(read_layer, entries)) or None, times=tuple(times), races=read_races(text), **facts
    )


def _read_fact(line: str, facts: dict[str, Any], tactics: dict[str, str]) -> None:
    if named := re.search(r"Tactic Name: (\S{1,500}) Tactic: (\S+)", line):
        tactics[named[2]] = named[1]
    if "(Sparsity)" in line:
        for key, pattern in _SPARSITY.items():
            if match := pattern.search(line):  # One build prints several pairs, each for other layers.
                facts[key] = tuple(dict.fromkeys([*facts.get(key, ()), *_names(match[1])]))
    for key, pattern in _FACTS.items():
        if match := pattern.match(line):
            value = match[1].strip()
            forms = {"arch": f"sm{value.replace('.', '')}", "sparsity_allowed": value != "Disabled"}
            facts[key] = float(value) if key == "ms" else forms.get(key, value)


def _add_time(times: list[tuple[str, float]], line: str, columns: int | None) -> bool:
    """Append a row of `--dumpProfile` to `times`, and return False once the table has ended.

    A row's name comes last. Before 8.6 it comes first, and `columns` numbers follow.
    """
    name, average = "", ""
    if columns is None and (row := _TIMES_LAST.fullmatch(line)):
        average, name = row.groups()
    if columns:
        for count in (columns, columns - 1):  # Before 8.4 there is no median.
            first, *numbers = line.rsplit(None, count) or [""]
            if not name and len(numbers) == count and all(re.fullmatch(NUMBER, word) for word in numbers):
                name, average = first.strip(), numbers[1]
    if name in ("", "Total"):
        return False
    times.append((name, float(average)))
    return True


def _names(text: str) -> list[str]:
    """Split a list of layer names. A fused layer's name may hold commas, within parentheses."""
    names: list[list[str]] = []
    depth = 0
    for piece in text.split(", "):
        if depth <= 0:
            names.append([])
        names[-1].append(piece)
        depth = max(depth, 0) + piece.count("(") - piece.count(")")
    return [name for pieces in names if (name := ", ".join(pieces).strip().rstrip(","))]


def _from_builder(line: str, tactics: dict[str, str]) -> dict[str, Any]:
    """Convert a builder's `Layer(...)` line to an entry of layer info."""
    kind, _, rest = line.removeprefix("Layer(").partition("): ")
    name, _, rest = rest.partition(", Tactic: ")
    tactic, _, flow = rest.partition(", ")
    inputs, _, outputs = flow.partition(" -> ")

    def tensors(text: str) -> list[dict[str, Any]]:
        return [{"Datatype": kind, "Dimensions": _sizes(sizes)} for kind, sizes in _TENSOR.findall(text)]

    entry = {"Name": name, "LayerType": kind, "Inputs": tensors(inputs), "Outputs": tensors(outputs)}
    return entry | {"TacticName": tactics.get(tactic) if tactic.strip("0x") else None}


def _from_inspector(line: str) -> dict[str, Any]:
    """Parse the one-line form of layer info, which is JSON without its quotes."""
    name, _, rest = line.removeprefix("Name: ").partition(", LayerType: ")
    rest, _, metadata = rest.partition(", Metadata: ")
    inputs, _, outputs = rest.partition("Outputs: [")

    def tensors(text: str) -> list[dict[str, Any]]:
        pairs = re.findall(r"Dimensions: \[([-\d, ]*)\], [^}]{0,200}?Datatype: ([^,}]+)", text)
        return [{"Dimensions": _sizes(sizes), "Datatype": kind} for sizes, kind in pairs]

    fields = dict(re.findall(r", (Origin|TacticName|\w{0,20}HasSparseWeights): ([^,\s]*)", outputs))
    ends = {"Inputs": tensors(inputs.partition("Constants: [")[0]), "Outputs": tensors(outputs)}
    return {"Name": name, "LayerType": rest.partition(",")[0], "Metadata": metadata, **ends, **fields}


def _sizes(text: str) -> list[int]:
    """Parse sizes such as `-1,32:8,14,14`, where `:8` is the width of a vector."""
    return [int(size) for size in re.findall(r"(?:^|,) ?(-?\d{1,12})", text)]
