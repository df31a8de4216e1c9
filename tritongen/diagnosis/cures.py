"""The changes to the spec that may cure a wrong plan, each with the build that it leads to."""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tritongen.graph.cutting import Cutter, NodePath
from tritongen.graph.for_plans import plan_source
from tritongen.graph.nodes import reads
from tritongen.plans.builds import PlanBuild
from tritongen.preparing.models import PreparedModel
from tritongen.preparing.reconverting import Reconverter
from tritongen.targets.tensorrt import Feature, supports

_USUAL_LEVEL = 3
_LIBRARIES = ("cublas", "cublas_lt", "cudnn")


def changes_for(
    prepared: PreparedModel, arch: str, cutter: Cutter, scratch: Path, suspects: Sequence[NodePath]
) -> dict[str, Callable[[], PlanBuild]]:
    """Return each change to the spec, with the function that makes its build. Those that change least come first."""
    plan_build = prepared.plan_build_for(arch)
    changes: dict[str, Callable[[], PlanBuild]] = {}
    conversion = plan_build.graph.conversion
    kept_now = prepared.variant.settings.arch_keep.get(arch, ())
    if conversion and not plan_build.graph.calibration:
        if suspects:
            reconverter = Reconverter(prepared, arch, scratch)
            for nodes in _nodes_to_keep(cutter, suspects[-1][0], reconverter.judged.converter.candidates):
                kept = json.dumps([*kept_now, *nodes])
                changes[f"arch_keep: {{{arch}: {kept}}}"] = partial(_converted, plan_build, reconverter, nodes, scratch)

        def without(key: str) -> PlanBuild:
            return _converted(plan_build, Reconverter(prepared, arch, scratch, **{key: False}), (), scratch)

        for key, count in (("smooth", conversion.smoothed), ("attention", conversion.attention)):
            if count:
                changes[f"quantization: {{{key}: false}}"] = partial(without, key)
    for key, value in _builder_changes(plan_build):
        changes[f"builder: {{{key}: {json.dumps(value)}}}"] = partial(_with_option, plan_build, key, value)
    return changes


def _nodes_to_keep(cutter: Cutter, last: int, candidates: Sequence[str]) -> list[list[str]]:
    """Return the nearest nodes whose precision can be chosen: at or before the fault, after it, and both.

    A fused layer may start before the node whose result is wrong, and a Q/DQ pair belongs to the nodes that read it.
    """
    nodes = [node for place, node in cutter.nodes.items() if len(place) == 1]
    before: list[str] = []
    after: list[str] = []
    wanted, downstream = set(nodes[last].output), set(nodes[last].output)
    for node in reversed(nodes[: last + 1]):
        if wanted.isdisjoint(node.output):
            continue
        if node.name in candidates:
            before.insert(0, node.name)
        else:
            wanted |= reads(node)
    for node in nodes[last + 1 :]:
        if nodes[last].name in candidates or downstream.isdisjoint(reads(node)):
            continue
        if node.name in candidates:
            after.append(node.name)
        else:
            downstream.update(node.output)
    sets = [before, after, before + after] if before and after else [before or after]
    return [names for names in sets if names and len(names) < len(candidates)]


def _builder_changes(plan_build: PlanBuild) -> Iterator[tuple[str, object]]:
    builder, toolchain = plan_build.builder, plan_build.environment.toolchain
    if builder.sparsity:
        yield "sparsity", False
    if builder.tf32 and plan_build.graph.precision == "fp32":
        yield "tf32", False
    if supports(toolchain, Feature.LIBRARY_TACTICS) and set(builder.disabled_tactic_sources) != set(_LIBRARIES):
        yield "disabled_tactic_sources", _LIBRARIES
    if supports(toolchain, Feature.OPTIMIZATION_LEVELS):
        current = _USUAL_LEVEL if builder.optimization_level is None else builder.optimization_level
        levels = (_USUAL_LEVEL + 1, _USUAL_LEVEL - 1, 0) if current == _USUAL_LEVEL else (_USUAL_LEVEL, 0)
        yield from (("optimization_level", level) for level in levels if level != current)


def _with_option(plan_build: PlanBuild, key: str, value: object) -> PlanBuild:
    builder = plan_build.builder.updated(**{key: value})
    return replace(plan_build, variant=plan_build.variant.with_settings(builder=builder))


def _converted(plan_build: PlanBuild, reconverter: Reconverter, keep: Sequence[str], scratch: Path) -> PlanBuild:
    graph = reconverter.graph(keep, Path(tempfile.mkdtemp(dir=scratch)))
    model = plan_source(graph.model, plan_build.interface, plan_build.renamed, plan_build.environment.toolchain)
    return replace(plan_build, graph=replace(graph, model=model))
