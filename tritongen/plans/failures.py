"""Turns a builder's error into one that names the ONNX node, the cause and the next step."""

import threading
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tritongen.errors import Failed
from tritongen.files.digests import digest_of
from tritongen.plans.builds import PlanBuild
from tritongen.plans.causes import NodeFacts, known_cause, operators_without_bool, readable, signature
from tritongen.plans.responses import how_to_repeat
from tritongen.runners.jobs import Job
from tritongen.targets.backends import backend

if TYPE_CHECKING:
    from tritongen.plans.narrowing import Narrowed

_UNKNOWN_CAUSE = "Export the model without that node, try another version of TensorRT, or use --backend onnxruntime."


@dataclass(frozen=True)
class _Location:
    node: str | None = None
    facts: NodeFacts = field(default_factory=NodeFacts)
    alias: str | None = None
    """How trtexec describes a node that has a name."""
    note: str = ""
    """What the search showed, if it named no single node."""
    saved: str = ""
    """The sentence that says where the small graph is saved."""


class Failures:
    """The failed builds of one command. Architectures that fail alike on one graph share a search."""

    def __init__(self, results: Path | None) -> None:
        self._results = results
        self._locks: dict[str, threading.Lock] = {}
        self._locations: dict[str, _Location] = {}

    def explained(self, plan_build: PlanBuild, job: Job, response: dict[str, Any]) -> Failed:
        error, toolchain = str(response["error"]), plan_build.environment.toolchain
        cause = known_cause(error, toolchain, plan_build.arch, NodeFacts())
        location = _Location()
        if cause is None or cause.in_graph:
            location = self._locate(plan_build, job, response)
            cause = known_cause(error, toolchain, plan_build.arch, location.facts)
        tensorrt = f"{backend(toolchain.library).long_title.removeprefix('classic ')} {toolchain.version}"
        names = {"tensorrt": tensorrt, "operator": location.facts.operator or "this operator"}
        node = location.node or response.get("node")
        if location.alias and location.alias == response.get("node"):  # The log knows it only so.
            node = f"{node}, the {location.alias}"
        reported = "its parser refuses the node." if error == "false" else readable(error)
        message = [
            cause.cause.format(**names) if cause else "",
            f"At ONNX {node}: {reported}" if node else reported,
            location.note,
        ]
        advice = _UNKNOWN_CAUSE if node else ""
        if cause:
            advice = cause.remedy.format(**names)
        remedy = [advice, location.saved, how_to_repeat(plan_build, job)]
        return Failed("build-failed", plan_build.name, " ".join(filter(None, message)), " ".join(filter(None, remedy)))

    def _locate(self, plan_build: PlanBuild, job: Job, response: dict[str, Any]) -> _Location:
        from tritongen.plans.narrowing import narrow

        key = digest_of([plan_build.graph.model.digest, plan_build.variant.name, signature(response["error"])])
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._locations:
                folder = self._results / "failures" if self._results else job.folder
                path = folder / f"{plan_build.variant.name}-{key[:8]}.onnx"
                self._locations[key] = _location(plan_build, narrow(plan_build, job, response), path)
        return self._locations[key]


def _location(plan_build: PlanBuild, narrowed: "Narrowed", path: Path) -> _Location:
    from tritongen.graph.nodes import first_output, label
    from tritongen.graph.rewrites import boolean_origin

    cutter = narrowed.cutter
    saved = _save(narrowed, path)
    if narrowed.fails_on_any_graph:
        return _Location(
            note="A graph of one Relu fails in the same way, so the builder or its options are at fault, not the model."
        )
    if narrowed.place:
        without_bool = operators_without_bool(plan_build.environment.toolchain)
        origin = boolean_origin(plan_build.graph.model.path, without_bool, cutter.nodes[narrowed.place])
        if origin.output != cutter.nodes[narrowed.place].output:
            narrowed.place = next(place for place, node in cutter.nodes.items() if node.output == origin.output)
        names = [label(node) for node in (cutter.nodes[narrowed.place], *cutter.holders(narrowed.place))]
        converted = (
            f", in the graph as converted to {plan_build.graph.precision}" if plan_build.graph.conversion else ""
        )
        node = cutter.nodes[narrowed.place]
        alias = f"{node.op_type} node with output '{first_output(node)}'" if node.name else None
        return _Location(", inside ".join(names) + converted, _facts(plan_build, narrowed), alias, saved=saved)
    if narrowed.is_complete:
        return _Location(note=f"In {narrowed.builds} builds of parts of the graph, none failed in the same way.")
    note = f"The search for the node stopped after {narrowed.builds} builds."
    if narrowed.suspects:
        first, last = (label(cutter.nodes[place]) for place in narrowed.suspects)
        note += f" It lies between {first} and {last}."
    return _Location(note=note, saved=saved)


def _facts(plan_build: PlanBuild, narrowed: "Narrowed") -> NodeFacts:
    from onnx import TensorProto

    from tritongen.graph.nodes import first_output
    from tritongen.graph.rewrites import is_bare_squeeze, nodes_to_widen

    assert narrowed.place
    node, types = narrowed.cutter.nodes[narrowed.place], narrowed.cutter.types
    kinds = {TensorProto.DataType.Name(types[name].elem_type) for name in (*node.input, *node.output) if name in types}
    is_rewritable = False
    if not plan_build.variant.settings.fix_graph:
        wider = nodes_to_widen(plan_build.graph.model.path, operators_without_bool(plan_build.environment.toolchain))
        # TensorRT may stop at the Cast before a node that moves UINT8.
        touched = {name for other in wider for name in (*other.input, *other.output)}
        is_rewritable = is_bare_squeeze(node) or first_output(node) in touched
    return NodeFacts(node.op_type, node.domain, kinds, is_rewritable)


def _save(narrowed: "Narrowed", path: Path) -> str:
    from tritongen.graph.nodes import nodes_of

    if narrowed.cut:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            narrowed.cut.save(path)
            count = sum(node.op_type != "Constant" for node in nodes_of(narrowed.cut.model.graph))
            nodes = "1 node" if count == 1 else f"{count} nodes"
            return f"A graph of {nodes} that fails in the same way is saved as {path}."
    return ""
