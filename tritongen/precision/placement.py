"""Where Q/DQ goes, so that TensorRT can fuse it: before layers with weights, on residual paths, and in attention."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import onnx

from tritongen.graph.attention import attention_blocks, fusion_obstacle
from tritongen.graph.onnx_file import opset_of
from tritongen.graph.sparsity import is_pruned
from tritongen.graph.weights import attribute
from tritongen.precision.bodies import nodes_inside, scopes_of
from tritongen.precision.editable_graph import EditableGraph
from tritongen.precision.operators import is_standard, spelled_operator
from tritongen.precision.ranges import Observed
from tritongen.precisions import PRECISIONS
from tritongen.records.base import Precision

_FUSED_INTO_CONVOLUTIONS = {"BatchNormalization", "Add", "Relu", "Clip", "LeakyRelu"}
_PASS_QUANTIZATION_BACK = {"MaxPool", "Reshape", "Flatten", "Transpose", "Identity"}
"""TensorRT moves a quantization that follows one of these to before it."""
_ONLY_LOOK_UP = {"EmbedLayerNormalization", "RotaryEmbedding", "GroupQueryAttention"}
"""Their matrices are tables, not weights to multiply by."""
_FP8_ALIGNMENT = 16
_FP8_ATTENTION_PAYS_FROM = 128


@dataclass(frozen=True)
class Site:
    """A node with quantized inputs."""

    node: str
    activations: tuple[int, ...]
    """Positions among its inputs."""
    tensors: tuple[str, ...]
    channel_axis: int | None = None
    """The output-channel axis of its weight, if it has one."""
    weight: str | None = None
    group: str | None = None
    """Nodes of one attention block are quantized together or not at all."""


def find_sites(bench: EditableGraph, precision: Precision, convolutions: bool) -> list[Site]:
    types, producers = bench.types(), {name: node for node in bench.nodes() for name in node.output}
    layers = [s for node in bench.nodes() if (convolutions or node.op_type != "Conv") and (s := _layer(bench, node))]
    if not PRECISIONS[precision].is_integer:  # Other sizes have no FP8 kernel, and would only pay for the casts.
        layers = [site for site in layers if _is_aligned(bench, site)] or layers
    quantized = {site.node for site in layers}

    def after_convolution(name: str, through: tuple[str, ...] = ("BatchNormalization",)) -> bool:
        node = producers.get(name)
        while node and node.op_type in through:
            node = producers.get(node.input[0])
        return bool(node and node.op_type == "Conv" and node.name in quantized)

    others = []
    for node in bench.nodes():
        if node.op_type == "Add" and not bench.weights.keys() & set(node.input):
            # The other input stays as it is, so that the Add fuses into the convolution that makes it.
            fused = next((index for index in (0, 1) if after_convolution(node.input[index])), None)
            others += [_site(node, 1 - fused)] if fused is not None else []
        elif node.op_type == "GlobalAveragePool" and PRECISIONS[precision].is_integer:
            others += [_site(node, 0)] if after_convolution(node.input[0], ("Relu", "Add", "Clip")) else []
    weights = [onnx.TensorProto(name=name) for name in bench.weights]
    scopes = (onnx.GraphProto(node=graph.node, initializer=weights) for graph in scopes_of(bench.graph))
    for block in (block for graph in scopes for block in attention_blocks(graph)):
        others += [_site(node, 0, 1, group=block.softmax.name) for node in (block.scores, block.values)]
    return [
        s
        for s in layers + others
        if all(types.get(name, onnx.TensorProto.FLOAT) == onnx.TensorProto.FLOAT for name in s.tensors)
    ]


def after_pruned_convolutions(bench: EditableGraph, sites: list[Site]) -> list[Site]:
    """More sites, which quantize what pruned convolutions give: sparse INT8 kernels write no other type."""
    readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
    for node in bench.nodes():
        for position, name in enumerate(node.input):
            readers[name] += [(node, position)] if node.op_type not in ("Shape", "Size") else []
    taken = {(site.node, position) for site in sites for position in site.activations}
    has_site, outputs = (
        {site.node for site in sites},
        {v.name for graph in scopes_of(bench.graph) for v in graph.output},
    )

    def is_quantized(node: onnx.NodeProto, position: int) -> bool:
        onward = readers[node.output[0]] if node.op_type in _PASS_QUANTIZATION_BACK else []
        return (node.name, position) in taken or (bool(onward) and all(is_quantized(*reader) for reader in onward))

    wanted: dict[str, set[int]] = defaultdict(set)
    for node in (node for node in bench.nodes() if node.op_type == "Conv" and node.name in has_site):
        result = node.output[0]
        while len(readers[result]) == 1 and not is_quantized(*readers[result][0]):
            if (follower := readers[result][0][0]).op_type not in _FUSED_INTO_CONVOLUTIONS:
                break
            result = follower.output[0]
        kinds = {reader.op_type for reader, _ in readers[result]}
        if kinds == {"Sigmoid", "Mul"}:  # SiLU fuses too.
            result = next(reader.output[0] for reader, _ in readers[result] if reader.op_type == "Mul")
        if result not in outputs and is_pruned(bench.array(node.input[1]), 1):
            for reader, position in readers[result]:
                if reader.name not in has_site and not is_quantized(reader, position):
                    wanted[reader.name].add(position)
    return [_site(node, *sorted(wanted[node.name])) for node in bench.nodes() if node.name in wanted]


def worthwhile(
    sites: list[Site], observed: Mapping[str, Observed], precision: Precision, attention: bool | None
) -> list[Site]:
    """Attention that would not fuse in this precision is better left in FP16, where it does."""
    sites = [site for site in sites if all(name in observed for name in site.tensors)]
    dropped, seen = set(), set()
    for site in (site for site in sites if site.group and site.group not in seen):
        seen.add(site.group)
        head, sequence = observed[site.tensors[0]].shape[-1], observed[site.tensors[1]].shape[-1]
        pays = not PRECISIONS[precision].is_integer and max(head, sequence) >= _FP8_ATTENTION_PAYS_FROM
        if not (attention or (attention is None and pays and not fusion_obstacle(precision, head, sequence))):
            dropped.add(site.group)
    return [site for site in sites if site.group not in dropped]


def multiplications(bench: EditableGraph, layers: list[Site], observed: Mapping[str, Observed]) -> dict[str, float]:
    """For each layer with weights, on the largest sample."""
    nodes, counts = {node.name: node for node in bench.nodes()}, {}
    for site in (site for site in layers if site.weight and site.tensors[0] in observed):
        node, shape = nodes[site.node], observed[site.tensors[0]].shape
        strides = math.prod(next((attribute.ints for attribute in node.attribute if attribute.name == "strides"), ()))
        positions = math.prod(shape) / (shape[1] * strides if node.op_type == "Conv" else shape[-1])
        counts[site.node] = positions * math.prod(bench.weights[site.weight or ""].dims)
    return counts


def all_layers(bench: EditableGraph) -> list[Site]:
    return [site for node in bench.nodes() if (site := _layer(bench, node))]


def inside_loops(bench: EditableGraph) -> dict[str, str]:
    """The nodes that are not quantized because of where they are, with the reason."""
    return {
        inner.name: f"it is inside the {node.op_type} '{node.name}', and tritongen does not quantize inside loops"
        for node in bench.nodes()
        if node.op_type != "If"
        for inner in nodes_inside(node)
    }


def closed_layers(bench: EditableGraph) -> dict[str, str]:
    """The nodes that multiply by weights within themselves, where no Q/DQ can go, with the reason."""
    opset = opset_of(bench.model)
    return {
        node.name: f"{spelled_operator(node)} keeps its weights within one node, which takes no Q/DQ"
        for node in bench.nodes()
        if node.op_type in ("LSTM", "GRU", "RNN") or not is_standard(node, opset)
        if node.op_type not in _ONLY_LOOK_UP
        if any(len(bench.weights[name].dims) > 1 for name in node.input if name in bench.weights)
    }


def passed_over(
    bench: EditableGraph, layers: list[Site], sites: list[Site], observed: Mapping[str, Observed], convolutions: bool
) -> dict[str, str]:
    """Why each of the layers that is not among the sites was left out."""
    chosen, kinds = {site.node for site in sites}, {node.name: node.op_type for node in bench.nodes()}

    def reason(layer: Site) -> str:
        if kinds[layer.node] == "Conv" and not convolutions:
            return "this TensorRT-RTX has no INT8 convolutions"
        if layer.tensors[0] not in observed:
            return "its input is empty in every sample"
        return f"FP8 kernels need channels in multiples of {_FP8_ALIGNMENT}"

    return {layer.node: reason(layer) for layer in layers if layer.node not in chosen}


def _site(node: onnx.NodeProto, *positions: int, group: str | None = None) -> Site:
    return Site(node.name, positions, tuple(node.input[index] for index in positions), group=group)


def _layer(bench: EditableGraph, node: onnx.NodeProto) -> Site | None:
    weight = bench.weights.get(node.input[1]) if node.op_type in ("Conv", "Gemm", "MatMul") else None
    if (
        weight is None
        or weight.data_type != weight.FLOAT
        or node.input[0] in bench.weights
        or attribute(node, "transA", 0)
    ):
        return None
    if node.op_type == "MatMul" and len(weight.dims) != 2:
        return None
    axis = 0 if node.op_type == "Conv" else 1 - attribute(node, "transB", 0)
    return Site(node.name, (0,), (node.input[0],), axis, node.input[1])


def _is_aligned(bench: EditableGraph, site: Site) -> bool:
    return all(size % _FP8_ALIGNMENT == 0 for size in bench.weights[site.weight or ""].dims[:2])
