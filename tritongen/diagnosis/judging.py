"""Judges a plan's answers against the graph that it was built from, which may be any cut of the model's.

Validation compares with the source model, which lacks the tensors that a conversion adds. So here the reference is the
graph itself without its rounding, and the simulation is the graph with it. The judge and its limits are the same.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from onnx import TensorProto

from tritongen.accuracy.judge import Judge, worst_score
from tritongen.accuracy.limits import INTEGER_KERNEL_ERROR, SLACK_FOR_UNKNOWN_SCALES, Limits, coarsest, limits_for
from tritongen.accuracy.reference_stats import Outputs
from tritongen.data.arrays import Feed
from tritongen.graph.cutting import Cut
from tritongen.graph.reference import Reference
from tritongen.graph.source import MODEL_FILE, open_source
from tritongen.plans.builds import PlanBuild
from tritongen.plans.trials import has_qdq
from tritongen.precision.editable_graph import EditableGraph
from tritongen.precision.half import emulate_half, emulate_half_types
from tritongen.precisions import half_precision_of, is_quantized
from tritongen.records.checks import OutputKind
from tritongen.records.results import OutputScore
from tritongen.spec.schema import Checks

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


class Yardstick:
    def __init__(self, plan_build: PlanBuild, cut: Cut, folder: Path) -> None:
        self._plan_build, self._cut, self._folder = plan_build, cut, folder
        self._names = [value.name for value in cut.model.graph.output]
        (folder / "graph").mkdir()
        cut.save(folder / "graph" / MODEL_FILE)
        self._bench = EditableGraph.open(open_source(str(folder / "graph" / MODEL_FILE)), folder, plan_build.name)
        emulate_half_types(self._bench)

    def score(self, feed: Feed, found: Feed) -> OutputScore:
        """That of the worst output. The kinds in the spec hold for the model's own outputs; the others are values."""
        own, stated = (
            {t.name for t in self._plan_build.interface.outputs},
            self._plan_build.variant.settings.output_kinds,
        )
        kinds = {name: OutputKind(kind="values") for name in self._names if name not in own}
        if own <= set(self._names):
            kinds |= stated
        expected = self._exact.run(feed)
        rows = {array.shape[:1] for array in [*feed.values(), *(expected[name] for name in self._names)]}
        by_row = self._plan_build.interface.max_batch_size > 0 and len(rows) == 1
        # trtexec writes every type as decimal numbers, and TensorRT 8 narrows INT64.
        found = {name: array.astype(expected[name].dtype) for name, array in found.items() if name in expected}
        judge = Judge(Outputs(self._names, by_row, kinds, is_generated=True), self._limits())
        # TensorRT alone knows which layers a calibration cache quantizes, so the judge assumes the usual error.
        judge.add(feed, found, expected, None if self._plan_build.graph.calibration else partial(self._simulate, feed))
        return worst_score(judge.scores())

    def tensors(self, names: Sequence[str], feed: Feed) -> Feed:
        """What the graph computes for these tensors."""
        return self._bench.session(names).run(feed)

    def _limits(self) -> Limits:
        graph = self._plan_build.graph
        if graph.calibration:
            return replace(limits_for(graph.precision, Checks()), slack=SLACK_FOR_UNKNOWN_SCALES)
        if not is_quantized(graph.precision):
            return limits_for(coarsest(graph.precision, "tf32"), Checks())
        if has_qdq(self._cut):
            return replace(limits_for(graph.precision, Checks()), least_error=INTEGER_KERNEL_ERROR)
        return limits_for("fp16", Checks())

    def _simulate(self, feed: Feed) -> Feed:
        return self._simulation.run(feed)

    @cached_property
    def _simulation(self) -> Reference:
        bench, graph = self._bench.copy(), self._plan_build.graph
        in_fp32 = graph.conversion.fp32 if graph.conversion else ()
        emulate_half(bench, half_precision_of(graph.precision), in_fp32)
        return self._reference(bench, "simulated")

    @cached_property
    def _exact(self) -> Reference:
        bench = self._bench.copy()
        outputs = {value.name for value in bench.graph.output}
        unquantized = {node.output[0]: node.input[0] for node in bench.nodes() if node.op_type == "QuantizeLinear"}
        for node in bench.nodes():
            if node.op_type == "DequantizeLinear" and node.input[0] in unquantized:
                node.op_type, node.domain = "Identity", ""
                node.input[:] = [unquantized[node.input[0]]]
                del node.attribute[:]
            elif node.op_type == "Cast" and node.output[0] not in outputs:
                for to in (one for one in node.attribute if one.name == "to" and one.i in _HALVES):
                    to.i = TensorProto.FLOAT
        return self._reference(bench, "exact")

    def _reference(self, bench: EditableGraph, name: str) -> Reference:
        folder = self._folder / name
        folder.mkdir()
        bench.save(folder, external=True)
        return Reference(open_source(str(folder / MODEL_FILE)), basic=True)
