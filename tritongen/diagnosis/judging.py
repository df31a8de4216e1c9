"""Judges a plan's answers against the graph that it was built from, which may be any cut of the model's.

Validation compares with the source model, which lacks the tensors that a conversion adds. So here the reference is the
graph itself without its rounding, and the simulation is the graph with it. The judge and its limits are the same.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import onnx_ir as ir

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
from tritongen.precision.values import input_of
from tritongen.precisions import half_precision_of, is_quantized
from tritongen.records.checks import OutputKind
from tritongen.records.results import OutputScore
from tritongen.spec.schema import Checks

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


class CutJudge:
    """Scores the answers of a plan that was built from one cut."""

    def __init__(self, plan_build: PlanBuild, cut: Cut, folder: Path) -> None:
        self._plan_build, self._cut, self._folder = plan_build, cut, folder
        self._names = [value.name for value in cut.model.graph.output]
        (folder / "graph").mkdir()
        cut.save(folder / "graph" / MODEL_FILE)
        self._graph = EditableGraph.open(open_source(str(folder / "graph" / MODEL_FILE)), folder, plan_build.name)
        emulate_half_types(self._graph)

    def score(self, feed: Feed, answers: Feed) -> OutputScore:
        """Return the score of the worst output. The spec's kinds hold for the model's outputs; others are values."""
        model_outputs = {tensor.name for tensor in self._plan_build.interface.outputs}
        kinds = {name: OutputKind(kind="values") for name in self._names if name not in model_outputs}
        if model_outputs <= set(self._names):
            kinds |= self._plan_build.variant.settings.output_kinds
        expected = self._exact.run(feed)
        rows = {array.shape[:1] for array in [*feed.values(), *(expected[name] for name in self._names)]}
        by_row = self._plan_build.interface.max_batch_size > 0 and len(rows) == 1
        # trtexec writes every type as decimal numbers, and TensorRT 8 narrows INT64.
        answers = {name: array.astype(expected[name].dtype) for name, array in answers.items() if name in expected}
        judge = Judge(Outputs(self._names, by_row, kinds, is_generated=True), self._limits())
        # TensorRT alone knows which layers a calibration cache quantizes, so the judge assumes the usual error.
        judge.add(
            feed, answers, expected, None if self._plan_build.graph.calibration else partial(self._simulate, feed)
        )
        return worst_score(judge.scores())

    def tensors(self, names: Sequence[str], feed: Feed) -> Feed:
        """Return what the graph computes for these tensors."""
        return self._graph.session(names).run(feed)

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
        graph = self._graph.copy()
        built = self._plan_build.graph
        in_fp32 = built.conversion.fp32 if built.conversion else ()
        emulate_half(graph, half_precision_of(built.precision), in_fp32)
        return self._reference(graph, "simulated")

    @cached_property
    def _exact(self) -> Reference:
        graph = self._graph.copy()
        for node in graph.nodes():
            source = input_of(node, 0).producer() if node.op_type == "DequantizeLinear" else None
            if source and source.op_type == "QuantizeLinear":
                node.op_type, node.domain = "Identity", ""
                node.resize_inputs(1)
                node.replace_input_with(0, source.inputs[0])
                node.attributes.clear()
            rounds = node.op_type == "Cast" and node.attributes.get_int("to") in _HALVES
            if rounds and node.outputs[0] not in graph.main.outputs:
                node.attributes.add(ir.AttrInt64("to", ir.DataType.FLOAT))
        return self._reference(graph, "exact")

    def _reference(self, graph: EditableGraph, name: str) -> Reference:
        folder = self._folder / name
        folder.mkdir()
        graph.save(folder, external=True)
        return Reference(open_source(str(folder / MODEL_FILE)), basic=True)
