"""Measures a graph once, and then makes any number of converted copies, which accuracy repair needs."""

import fnmatch
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Literal

import onnx_ir as ir

from tritongen.data.arrays import Array, Feed
from tritongen.errors import BadInput, TargetRefuses, suggest
from tritongen.precision import placement, probes, ranges
from tritongen.precision.bodies import convertible_bodies, convertible_nodes, nodes_inside
from tritongen.precision.editable_graph import REPEATED, EditableGraph
from tritongen.precision.fp32_nodes import fp32_nodes, operator_obstacles
from tritongen.precision.half import emulate_half, half_forms, to_half
from tritongen.precision.masks import tame_masks
from tritongen.precision.qdq import insert_qdq
from tritongen.precision.reasons import KEPT, explained
from tritongen.precision.smoothing import smoothing
from tritongen.precision.values import defined_in, name_of
from tritongen.precisions import PRECISIONS, half_precision_of
from tritongen.records.base import Precision
from tritongen.records.checks import CalibrationMethod, Quantization
from tritongen.records.results import Conversion

Form = Literal["typed", "flagged", "runtime", "simulated"]
"""`typed` is for a strongly typed TensorRT: what is not quantized is FP16. `flagged` is for one that takes
precision from flags: the graph stays FP32, but for Q/DQ. `runtime` is what ONNX Runtime serves, and `simulated`
is `typed` as ONNX Runtime can compute it."""


_ONLY_MOVE_DATA = {
    *("Identity", "Cast", "Constant", "Shape", "Size", "If", "Loop", "Scan"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat", "Slice"),
}


@dataclass(frozen=True)
class Converted:
    graph: EditableGraph
    summary: Conversion
    """The summary counts no nodes if all that compute stay in FP32, even if some that only move data were converted."""


class Converter:
    def __init__(
        self,
        graph: EditableGraph,
        precision: Precision,
        settings: Quantization,
        samples: Iterable[Feed],
        form: Form,
        *,
        every_sample: Iterable[Feed] | None = None,
        judged: Iterable[Feed] | None = None,
        digest: str | None = None,
        convolutions: bool = True,
        scales_apart: bool = False,
        sparse: bool = False,
    ) -> None:
        """`samples` give the scales. If there are others too, `every_sample` shows what would overflow, and the result
        will be judged on `judged`. `digest`, of the graph and every sample, lets conversions share that measurement."""
        self._scales_apart, self._sparse = scales_apart, sparse
        self.precision, self.settings, self.form, self._samples = precision, settings, form, samples
        self._traits = PRECISIONS[precision]
        self.is_quantized = self._traits.is_quantized
        self._half = half_precision_of(precision)
        opset = self._traits.least_opset
        if self.is_quantized and form == "typed":
            opset = max(opset, 19)  # Q/DQ on FP16 came with opset 19.
        _softmax_over_last_axis(graph, samples)
        self.graph = graph = graph.with_opset_at_least(opset)
        self._masks = tame_masks(graph)
        self.always = self._named(settings.keep)
        self._has_half = form != "runtime" or not self.is_quantized
        self._fp32: dict[str, str] = {}
        if self._has_half:
            measured = every_sample or samples
            peaks = ranges.stored_peaks(graph, measured, digest) if digest else ranges.peaks(graph, measured)
            self._fp32 = fp32_nodes(graph, peaks, self._half)
        self.obstacles = operator_obstacles(graph, self._half) if self._has_half else {}
        """The nodes that stay in FP32 whatever their values, with the reason."""
        self.unreached: list[str] = []
        """The bodies that compute something, and that the samples do not reach."""
        self._unchecked = self._unreached_nodes([samples] if judged is None else [samples, judged])
        if self._unchecked and self._has_half:
            affected = {*half_forms(graph, self._half, ()), *self._fp32}
            self._fp32 |= {name: reason for name, reason in self._unchecked.items() if name in affected}
        self.out_of_reach = self._out_of_reach() if self.is_quantized else {}
        """The layers with weights that Q/DQ cannot be given to, with the reason."""
        self._unquantized = dict(self.out_of_reach)
        self._sites: list[placement.Site] = []
        self._observed: dict[str, ranges.Observed] = {}
        self._divisors: dict[str, Array] = {}
        if self.is_quantized and settings.mode == "explicit":
            self._calibrate(convolutions)

    @property
    def candidates(self) -> list[str]:
        """Return the nodes that could be kept in higher precision, in the graph's order."""
        if self.is_quantized:
            names = {site.node for site in self._sites}
        else:
            names = {name for name, form in half_forms(self.graph, self._half, self._fp32).items() if form.outputs}
        return [name for name in map(name_of, self.graph.nodes()) if name in names and name not in self.always]

    def convert(self, keep: Collection[str] = (), form: Form | None = None) -> Converted:
        form = form or self.form
        graph = self.graph.copy()
        kept = self.always | set(keep)
        in_order = [name for name in map(name_of, self.graph.nodes()) if name in kept]
        groups = {site.group for site in self._sites if site.node in kept} - {None}
        sites = [site for site in self._sites if site.node not in kept and site.group not in groups]
        fp32 = dict(self._fp32) if self.is_quantized else dict.fromkeys(in_order, KEPT) | self._fp32
        feeding: dict[str, list[str]] = {}
        if sites:
            feeding = insert_qdq(
                graph,
                self.precision,
                sites,
                self._observed,
                self._divisors,
                scales_apart=self._scales_apart,
                smooths_in_3d=self.form == "flagged",
            )
        if self._has_half and form != "flagged":
            is_real = form == "typed" or (form == "runtime" and self.precision == "fp16")
            in_fp32 = {*fp32, *(added for node in fp32 for added in feeding.get(node, ()))}
            if is_real:
                to_half(graph, self._half, in_fp32)
            else:
                emulate_half(graph, self._half, in_fp32)
        work = {} if self.out_of_reach else placement.multiplications(self.graph, self._observed)
        left_out = {site.node: KEPT for site in self._sites if site.weight and site.node in kept}
        summary = Conversion(
            precision=self.precision,
            nodes=len(sites) if self._sites else self._count_halves(fp32),
            fp32=fp32,
            unquantized=self._unquantized | left_out,
            kept=tuple(in_order),
            masks=self._masks,
            method=self.settings.method if self.is_quantized else None,
            quantized_share=sum(work.get(site.node, 0) for site in sites) / sum(work.values()) if work else None,
            smoothed=len(self._divisors),
            attention=len({site.group for site in sites} - {None}),
        )
        return Converted(graph, summary)

    def recalibrate(self, method: CalibrationMethod) -> None:
        """Make later conversions take their ranges by this method."""
        self.settings = settings = self.settings.updated(method=method)
        ranges.set_limits(self.graph, self._observed, self._divisors, self._samples, method, settings.percentile)

    def use_scales(self, scales: Mapping[str, float]) -> None:
        """Make later conversions take the INT8 ranges of a calibration cache, for the tensors that it lists."""
        for name in self._observed.keys() & scales.keys():
            self._observed[name].limit = 127 * scales[name]

    def scales(self) -> dict[str, float]:
        """Return the scales for a calibration cache. TensorRT decides what it quantizes, so all activations get one."""
        in_fp32 = {*self.always, *self._fp32}
        floats = self.graph.floats()
        values = [v for v in defined_in(self.graph.main) if v in floats and name_of(v.producer()) not in in_fp32]
        observed = ranges.observe(self.graph, list(map(name_of, values)), self._samples)
        ranges.set_limits(self.graph, observed, {}, self._samples, self.settings.method, self.settings.percentile)
        return {name: stats.limit / 127 for name, stats in observed.items() if stats.limit > 0}

    def _count_halves(self, fp32: Collection[str]) -> int:
        halves = half_forms(self.graph, self._half, fp32)
        computing = {name_of(node) for node in self.graph.nodes() if node.op_type not in _ONLY_MOVE_DATA}
        return 0 if computing.isdisjoint(halves) and not computing.isdisjoint(fp32) else len(halves)

    def _unreached_nodes(self, sample_sets: Iterable[Iterable[Feed]]) -> dict[str, str]:
        """Return the nodes of bodies that a set of samples does not reach. They can be neither measured nor judged."""
        unreached = {body for samples in sample_sets for body in probes.unreached_bodies(self.graph, samples)}
        reasons: dict[str, str] = {}
        for node in reversed(self.graph.nodes()):  # Outer nodes first, so that the outermost body is the one named.
            for role, body in convertible_bodies(node).items():
                if (node.name, role) in unreached and node.name not in reasons:
                    place = f"the {role} of {node.op_type} '{node.name}'"
                    inside = list(convertible_nodes(body))
                    reasons |= {name_of(inner): f"the samples do not reach {place}" for inner in inside}
                    if any(inner.op_type not in _ONLY_MOVE_DATA for inner in inside):
                        self.unreached.append(place)
        return reasons

    def _out_of_reach(self) -> dict[str, str]:
        reasons = placement.inside_loops(self.graph) | self._unchecked
        if self.settings.mode == "implicit":
            inner = (inner for node in self.graph.main for inner in nodes_inside(node))
            reasons = {name_of(node): "a calibration cache holds no scales for the inside of a body" for node in inner}
        layers = [name_of(node) for node in self.graph.nodes() if node.op_type in ("Conv", "Gemm", "MatMul")]
        return {name: reasons[name] for name in layers if name in reasons} | placement.closed_layers(self.graph)

    def _calibrate(self, convolutions: bool) -> None:
        graph, settings = self.graph, self.settings
        unseen = {*placement.inside_loops(graph), *self._unchecked}
        sites = [site for site in placement.find_sites(graph, self.precision, convolutions) if site.node not in unseen]
        if self._sparse:
            sites += placement.after_pruned_convolutions(graph, sites)
        if not any(site.weight for site in sites):
            kinds = "Conv, Gemm or MatMul" if convolutions else "Gemm or MatMul, which alone this TensorRT quantizes,"
            message = f"It has no {kinds} with FP32 weights, so {self.precision} would change nothing."
            if self.out_of_reach:
                message = f"No layer can be quantized to {self.precision}. {explained(self.out_of_reach)}"
            raise TargetRefuses("precision-unsupported", graph.subject, message, "Use fp16 or fp32.")
        layers = [site for site in placement.all_layers(graph) if site.node not in unseen]
        names = list(dict.fromkeys(name for site in [*sites, *layers] for name in site.tensors))
        self._observed = ranges.observe(graph, names, self._samples)
        self._sites = placement.worthwhile(sites, self._observed, self.precision, settings.attention)
        self._unquantized |= placement.passed_over(graph, layers, self._sites, self._observed, convolutions)
        if settings.smooth and self._traits.is_integer:
            self._divisors = smoothing(self._sites, self._observed)
        self.recalibrate(settings.method)

    def _named(self, patterns: Iterable[str]) -> set[str]:
        """Return the nodes that match. A name stands for every node that has it in the source, and all inside those."""
        nodes = {name_of(node): node for node in self.graph.nodes()}
        named: set[str] = set()
        names = list(nodes)
        for pattern in patterns:
            matches = [name for name in names if pattern in (name, name.rpartition(REPEATED)[0] or name)]
            matches = matches or fnmatch.filter(names, pattern)
            if not matches:
                nearest = suggest(pattern, names)
                remedy = nearest if nearest.startswith("Did") else "Give a node's name, or a pattern with *."
                message = f"No node matches '{pattern}' in `keep` or `arch_keep`."
                raise BadInput("spec-invalid", self.graph.subject, message, remedy)
            named.update(matches, (name_of(inner) for name in matches for inner in nodes_inside(nodes[name])))
        return named


def _softmax_over_last_axis(graph: EditableGraph, samples: Iterable[Feed]) -> None:
    """Write the axis of each Softmax over the last axis as -1.

    Before opset 13 Softmax flattens its input. With any other axis, raising the opset spells that out in reshapes,
    which keep attention from fusing.
    """
    nodes = [node for node in graph.main if node.op_type == "Softmax" and "axis" in node.attributes]
    if not nodes or graph.opset not in (11, 12):
        return
    for tensors in probes.values(graph, list({name_of(node.inputs[0]) for node in nodes}), islice(samples, 1)):
        for node in nodes:
            if node.attributes.get_int("axis") == tensors[name_of(node.inputs[0])].ndim - 1:
                node.attributes.add(ir.AttrInt64("axis", -1))
