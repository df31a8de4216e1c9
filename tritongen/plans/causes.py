"""Reads a builder's error, and finds its cause in causes.toml."""

import re
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tritongen.records.model import Toolchain
from tritongen.targets.releases import numbers
from tritongen.targets.tensorrt import Feature, supports


@dataclass(frozen=True)
class Cause:
    """A known cause of a failed build. The top of causes.toml explains the fields."""

    cause: str
    remedy: str
    says: str = ""
    operators: Sequence[str] = ()
    type: str | None = None
    domain: str = ""
    library: str | None = None
    before: str = "999"
    lacks: str | None = None
    arch: str | None = None
    rewritten: bool = False
    in_graph: bool = True

    def holds_for(self, toolchain: Toolchain) -> bool:
        is_lacking = self.lacks is None or not supports(toolchain, Feature[self.lacks])
        is_older = numbers(toolchain.version) < numbers(self.before)
        return self.library in (None, toolchain.library) and is_older and is_lacking


@dataclass(frozen=True)
class NodeFacts:
    operator: str = ""
    domain: str = ""
    types: Collection[str] = ()
    """The types of the node's inputs and outputs, as ONNX names them."""
    is_rewritable: bool = False
    """Whether `fix_graph` would change the node."""


def known_cause(error: str, toolchain: Toolchain, arch: str, node: NodeFacts) -> Cause | None:
    fitting = (
        cause
        for cause in causes()
        if cause.holds_for(toolchain) and cause.arch in (None, arch) and re.search(cause.says, error)
        if (not cause.operators or node.operator in cause.operators) and re.search(cause.domain, node.domain)
        if cause.type in (None, *node.types) and (node.is_rewritable or not cause.rewritten)
    )
    return next(fitting, None)


def operators_without_bool(toolchain: Toolchain) -> list[str]:
    lacking = (cause for cause in causes() if cause.type == "BOOL" and cause.rewritten and cause.holds_for(toolchain))
    return sorted({operator for cause in lacking for operator in cause.operators})


def readable(error: str) -> str:
    """Return the error on one line, without the places in TensorRT's own source."""
    error = re.sub(r" In [\w()]+ at \S+:\d+|\[\w+\.(?:cpp|h):+[\w: ]+\] ", "", " ".join(error.split()))
    error = re.sub(r'^.* && "(.+)"$', r"\1", error).replace(".)", ")")[:800]  # An assertion, with its reason.
    return error if error.endswith((".", "!", "?")) else f"{error}."


def signature(error: str) -> str:
    """Return the error without what changes with the graph around the fault: numbers, fused layers and shapes."""
    ending = re.match(r"The builder (.*?)\. Its log says", error)
    return ending[1] if ending else re.sub(r"\{ForeignNode.*\}|\[.*?\]|'.*?'|\d+", "", readable(error))


@cache
def causes() -> list[Cause]:
    return [Cause(**row) for row in tomllib.loads(Path(__file__).with_name("causes.toml").read_text())["causes"]]
