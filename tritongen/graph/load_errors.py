"""Why ONNX Runtime cannot load a model, and what to do about it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from tritongen.errors import BadInput

NO_KERNEL = re.compile("Could not find an implementation|Failed to find kernel")
Lack = Literal["operator", "kernel"]
"""What ONNX Runtime lacks for a graph that may be sound, and that TensorRT may therefore build."""


@dataclass(frozen=True)
class Cause:
    pattern: str
    """For ONNX Runtime's message. The remedy may use its named groups."""
    remedy: str
    lack: Lack | None = None


_CUSTOM_OPERATOR = (
    "If {op} is a TensorRT plugin, use --backend tensorrt, with its library in `builder: {{plugins: [FILE]}}`. If it "
    "is in a library of ONNX Runtime operators, write the config yourself, with `model_operations`. Otherwise export "
    "it with standard operators."
)
CAUSES = (
    Cause(
        r"Failed to construct locale with name:\s*(?P<locale>[^:\s]+)",
        "A StringNormalizer node needs the locale {locale}. Install it here and on the server (on Debian or Ubuntu: "
        "`apt-get install locales && locale-gen {locale}`, with it listed in /etc/locale.gen on Debian), or set the "
        "node's `locale` attribute to one that `locale -a` lists, such as C.UTF-8.",
    ),
    Cause(
        r"Opset (?P<opset>\d+) is under development.*for domain (?P<domain>\S+) is till opset (?P<most>\d+)",
        "It has opset {opset} of {domain}. Export it with opset {most} or lower, or upgrade onnxruntime.",
    ),
    Cause(
        r"Unsupported model IR version: \d+, max supported IR version: (?P<most>\d+)",
        "Save it with `ir_version` {most} or lower, or upgrade onnxruntime.",
    ),
    Cause(
        r"(?P<domain>com\.microsoft):(?P<op>\w+)\(-?\d+\) is not a registered function/op",
        "This ONNX Runtime has no {op} in {domain}. Upgrade onnxruntime, or export it without that fusion.",
        "operator",
    ),
    Cause(
        r"org\.pytorch\.\w+:\w+\(-?\d+\) is not a registered function/op",
        "PyTorch left one of its own operators in the graph. Export it with a newer opset, and with no ATen fallback.",
    ),
    Cause(r":(?P<op>[\w.]+)\(-?\d+\) is not a registered function/op", _CUSTOM_OPERATOR, "operator"),
    Cause(
        r"In Node, \(\".*?\", (?P<op>[\w.]+),.*No opset import for domain '(?P<domain>.*?)'",
        "Add the domain '{domain}' to the model's `opset_import`. " + _CUSTOM_OPERATOR,
        "operator",
    ),
    Cause(
        r"No Op registered for (?P<op>[\w.]+) with domain_version of (?P<opset>\d+)",
        "Opset {opset} has no {op}; if a later one has, export it with that. " + _CUSTOM_OPERATOR,
        "operator",
    ),
    Cause(
        r"Op registered for (?P<op>\w+) is deprecated in domain_version of (?P<opset>\d+)",
        "{op} was removed by opset {opset}. Export it again at that opset, instead of changing only its number.",
    ),
    Cause(
        r"Could not find an implementation for (?P<op>[\w.]+)\(\d+\)",
        "Its CPU kernels have no {op} for these types or this opset. Export that node in FP32, at opset 7 or later, or "
        "build plans with --backend tensorrt.",
        "kernel",
    ),
    Cause(
        r"Type Error: Type parameter .* of Optype \((?P<op>\w+)\) bound to different types",
        "The inputs of that {op} must have one type. Add a Cast, or correct the export or the conversion that left "
        "them mixed.",
    ),
    Cause(
        r"Type Error: Type '(?P<type>.*?)' of input parameter .* of operator \((?P<op>\w+)\)",
        "At this opset {op} does not take {type}. Cast that input, or export with a later opset.",
    ),
    Cause(
        r"Type Error: Type \(.*?\) of output arg \((?P<name>.*?)\) of node .* expected type \((?P<type>.*\))\)",
        "Declare '{name}' as {type}, or cast it to the type that is declared.",
    ),
    Cause(
        r"\[(Shape|Type)InferenceError\]",
        "The shapes or types that reach that node do not fit it. Correct the declared inputs, or export it again.",
    ),
    Cause(r"two nodes with same node name", "Give each node a name of its own."),
    Cause(
        r"[Ii]nvalid model|INVALID_GRAPH",
        "The graph breaks ONNX's rules. Correct the step that exported or edited it; `onnx.checker` shows the fault.",
    ),
    Cause(r"bad_alloc|Failed to allocate memory", "Free some memory, or use a machine with more."),
)
_UNKNOWN = "Check it with `onnx.checker`, and export it again. If it is valid, try the latest onnxruntime."


class Unloadable(BadInput):
    def __init__(self, subject: str, message: str, raw: str) -> None:
        """`raw` is ONNX Runtime's own text."""
        self.lack: Lack | None = None
        remedy = _UNKNOWN
        for cause in CAUSES:
            if found := re.search(cause.pattern, raw, re.DOTALL):
                self.lack, remedy = cause.lack, cause.remedy.format_map(found.groupdict())
                break
        super().__init__("onnx-unloadable", subject, message, remedy)


@contextmanager
def loading_a_reference() -> Iterator[None]:
    """Choosing another backend is no remedy for a reference."""
    try:
        yield
    except Unloadable as error:
        if not error.lack:
            raise
        remedy = "A reference must run in ONNX Runtime on the CPU, so export it in FP32, with standard operators."
        raise BadInput("onnx-unloadable", error.finding.subject, error.finding.message, remedy) from error
