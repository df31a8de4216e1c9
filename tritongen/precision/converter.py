"""Measures a graph once, and then makes any number of converted copies, which accuracy repair needs."""

import fnmatch
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from onnx import TensorProto

from tritongen.data.arrays import Array, Feed
from tritongen.errors import BadInput, suggest
from tritongen.graph.onnx_file import opset_of
from tritongen.precision import placement, ranges
from tritongen.precision.fp32_nodes import fp32_nodes
from tritongen.precision.half import emulate_half, to_half
from tritongen.precision.masks import tame_masks
from tritongen.precision.qdq import insert_qdq
from tritongen.precision.smoothing import smoothing
from tritongen.precision.workbench import EditableGraph
from tritongen.records.base import Precision
from tritongen.records.checks import Quantization
from tritongen.records.results import Conversion

Form = Literal["typed", "flagged", "runtime", "simulated"]
"""`typed` is for a strongly typed TensorRT: what is not quantized is FP16. `flagged` is for one that takes
precision from flags: the graph stays FP32, but for Q/DQ. `runtime` is what ONNX Runtime serves, and `simulated`
is `typed` as ONNX Runtime can compute it."""


@dataclass(frozen=True)
class Converted:
    bench: EditableGraph
    summary: Conversion


class Converter:
    def __init__(
        self,
        bench: EditableGraph,
        precision: Precision,
        settings: Quantization,
        samples: Iterable[Feed],
        form: Form,
        *,
        convolutions: bool = True,
        scales_apart: bool = False,
        sparse: bool = False,
    ) -> None:
        self._scales_apart, self._sparse = scales_apart, sparse
        self.precision, self.settings, self.form, self._samples = precision, settings, form, samples
        self.is_quantized = precision in ("int8", "fp8")
        self._half = "fp16" if self.is_quantized else precision
        # Per-channel Q/DQ came with opset 13, as did BF16; FP8, and Q/DQ on FP16, with 19.
        needs_19 = precision == "fp8" or (precision == "int8" and form == "typed")
        _softmax_over_last_axis(bench, samples)
        self.bench = bench = bench.at_least(19 if needs_19 else 7 if precision == "fp16" else 13)
        self._masks = tame_masks(bench)
        self.always = self._named(settings.keep)
        self._has_half = form != "runtime" or not self.is_quantized
        self._fp32 = fp32_nodes(bench, ranges.peaks(bench, samples), self._half) if self._has_half else {}
        self._sites: list[placement.Site] = []
        self._observed: dict[str, ranges.Observed] = {}
        self._divisors: dict[str, Array] = {}
        if self.is_quantized and settings.mode == "explicit":
            self._calibrate(convolutions)

    @property
    def candidates(self) -> list[str]:
        """The nodes that could be kept in higher precision, in the graph's order."""
        if self.is_quantized:
            names = {site.node for site in self._sites}
        else:
            types = self.bench.types()
            names = {
                n.name for n in self.bench.graph.node if types.get(n.output[0]) == TensorProto.FLOAT
            } - self._fp32.keys()
        return [node.name for node in self.bench.graph.node if node.name in names - self.always]

    def convert(self, keep: Collection[str] = (), form: Form | None = None) -> Converted:
        form, bench, kept = form or self.form, self.bench.copy(), self.always | set(keep)
        groups = {site.group for site in self._sites if site.node in kept} - {None}
        sites = [site for site in self._sites if site.node not in kept and site.group not in groups]
        fp32 = dict(self._fp32) if self.is_quantized else dict.fromkeys(kept, "it is listed in `keep`") | self._fp32
        feeding = (
            insert_qdq(bench, self.precision, sites, self._observed, self._divisors, scales_apart=self._scales_apart)
            if sites
            else {}
        )
        in_fp32 = {*fp32, *(added for node in fp32 for added in feeding.get(node, ()))}
        converted = len(sites)
        if self._has_half and form != "flagged":
            is_real = form == "typed" or (form == "runtime" and self.precision == "fp16")
            count = (to_half if is_real else emulate_half)(bench, self._half, in_fp32)
            converted = converted if self.is_quantized else count
        elif not sites:
            converted = len(bench.graph.node) - len(fp32)
        work = placement.multiplications(self.bench, placement.all_layers(self.bench), self._observed)
        summary = Conversion(
            precision=self.precision,
            nodes=converted,
            fp32=fp32,
            kept=tuple(node.name for node in self.bench.graph.node if node.name in kept),
            masks=self._masks,
            method=self.settings.method if self.is_quantized else None,
            quantized_share=sum(work.get(site.node, 0) for site in sites) / sum(work.values()) if work else None,
            smoothed=len(self._divisors),
            attention=len({site.group for site in sites} - {None}),
        )
        return Converted(bench, summary)

    def scales(self) -> dict[str, float]:
        """For a calibration cache: of every activation, since TensorRT decides which it quantizes."""
        types, graph = self.bench.types(), self.bench.graph
        names = [*(value.name for value in graph.input), *(name for node in graph.node for name in node.output)]
        left_out = {name for node in graph.node if node.name in {*self.always, *self._fp32} for name in node.output}
        observed = ranges.observe(
            self.bench, [n for n in names if types.get(n) == TensorProto.FLOAT and n not in left_out], self._samples
        )
        ranges.set_limits(self.bench, observed, {}, self._samples, self.settings.method, self.settings.percentile)
        return {name: seen.limit / 127 for name, seen in observed.items() if seen.limit > 0}

    def _calibrate(self, convolutions: bool) -> None:
        bench, settings = self.bench, self.settings
        sites = placement.find_sites(bench, self.precision, convolutions)
        sites += placement.after_pruned_convolutions(bench, sites) if self._sparse else []
        if not any(site.weight for site in sites):
            kinds = "Conv, Gemm or MatMul" if convolutions else "Gemm or MatMul, which alone this TensorRT quantizes,"
            message = f"It has no {kinds} with FP32 weights, so {self.precision} would change nothing."
            raise BadInput("precision-unsupported", bench.subject, message, "Use fp16 or fp32.")
        names = list(dict.fromkeys(name for site in [*sites, *placement.all_layers(bench)] for name in site.tensors))
        self._observed = ranges.observe(bench, names, self._samples)
        self._sites = placement.worthwhile(sites, self._observed, self.precision, settings.attention)
        if settings.smooth and self.precision == "int8":
            self._divisors = smoothing(bench, self._sites, self._observed)
        ranges.set_limits(bench, self._observed, self._divisors, self._samples, settings.method, settings.percentile)

    def _named(self, patterns: Iterable[str]) -> set[str]:
        names, found = [node.name for node in self.bench.graph.node], set()
        for pattern in patterns:
            matches = [pattern] if pattern in names else fnmatch.filter(names, pattern)
            if not matches:
                nearest = suggest(pattern, names)
                remedy = nearest if nearest.startswith("Did") else "Give a node's name, or a pattern with *."
                raise BadInput("spec-invalid", self.bench.subject, f"No node matches '{pattern}' in `keep`.", remedy)
            found.update(matches)
        return found


def _softmax_over_last_axis(bench: EditableGraph, samples: Iterable[Feed]) -> None:
    """Before opset 13 Softmax flattens its input. Unless its axis is written as -1, raising the opset spells that
    out in reshapes, which keep attention from fusing."""
    nodes = [node for node in bench.graph.node if node.op_type == "Softmax" and node.attribute]
    if nodes and opset_of(bench.model) in (11, 12):
        shapes = ranges.observe_shapes(bench, list({node.input[0] for node in nodes}), islice(samples, 1))
        for node in (node for node in nodes if node.attribute[0].i == len(shapes[node.input[0]]) - 1):
            node.attribute[0].i = -1
