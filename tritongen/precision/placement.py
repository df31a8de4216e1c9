"""Where Q/DQ goes, so that TensorRT can fuse it: before layers with weights, on residual paths, and in attention."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from tritongen.graph.attention import attention_blocks, fusion_obstacle
from tritongen.graph.onnx_file import graphs_of
from tritongen.graph.sparsity import is_pruned
from tritongen.precision.bodies import nodes_inside
from tritongen.precision.editable_graph import EditableGraph
from tritongen.precision.operators import is_defined_by_onnx, spelled_operator
from tritongen.precision.ranges import Observed
from tritongen.precision.values import array_of, dims_of, input_of, inputs_of, is_weight, name_of
from tritongen.precisions import PRECISIONS
from tritongen.records.base import Precision

_FUSED_INTO_CONVOLUTIONS = {"BatchNormalization", "Add", "Relu", "Clip", "LeakyRelu"}
_PASS_QUANTIZATION_BACK = {"MaxPool", "Reshape", "Flatten", "Transpose", "Identity"}
"""TensorRT moves a quantization that follows one of these to before it."""
_ONLY_LOOK_UP = {"EmbedLayerNormalization", "RotaryEmbedding", "GroupQueryAttention"}
"""These operators' matrices are tables, not weights to multiply by."""
_FP8_ALIGNMENT = 16
_FP8_ATTENTION_PAYS_FROM = 128


@dataclass(frozen=True)
class Site:
    """A node with quantized inputs."""

    node: str
    activations: tuple[int, ...]
    """The positions of its quantized activations among its inputs."""
    tensors: tuple[str, ...]
    """The names of those activations."""
    channel_axis: int = 0
    """The output-channel axis of its weight, if it has one."""
    weight: ir.Value | None = None
    group: str | None = None
    """Nodes of one attention block are quantized together or not at all."""


def find_sites(graph: EditableGraph, precision: Precision, convolutions: bool) -> list[Site]:
    nodes = {name_of(node): node for node in graph.nodes()}
    layers = [site for site in all_layers(graph) if convolutions or nodes[site.node].op_type != "Conv"]
    if not PRECISIONS[precision].is_integer:  # Other sizes have no FP8 kernel, and would only pay for the casts.
        layers = [site for site in layers if _is_aligned(site)] or layers
    quantized = {site.node for site in layers}

    def follows_convolution(value: ir.Value, through: tuple[str, ...] = ("BatchNormalization",)) -> bool:
        node = value.producer()
        while node and node.op_type in through:
            node = input_of(node, 0).producer()
        return bool(node and node.op_type == "Conv" and node.name in quantized)

    sites = list(layers)
    for node in nodes.values():
        if node.op_type == "Add" and not any(map(is_weight, node.inputs)):
            # The other input stays as it is, so that the Add fuses into the convolution that makes it.
            if follows_convolution(input_of(node, 0)):
                sites.append(_site(node, 1))
            elif follows_convolution(input_of(node, 1)):
                sites.append(_site(node, 0))
        is_integer_pool = node.op_type == "GlobalAveragePool" and PRECISIONS[precision].is_integer
        if is_integer_pool and follows_convolution(input_of(node, 0), ("Relu", "Add", "Clip")):
            sites.append(_site(node, 0))
    for scope in graphs_of(graph.to_proto().graph):
        for block in attention_blocks(scope, graph.main.initializers):
            products = [nodes[node.name] for node in (block.scores, block.values) if node.name in nodes]
            sites += [_site(product, 0, 1, group=block.softmax.name) for product in products]
    other_types = {value.name for value, kind in graph.types().items() if kind != ir.DataType.FLOAT}
    return [site for site in sites if other_types.isdisjoint(site.tensors)]


def after_pruned_convolutions(graph: EditableGraph, sites: list[Site]) -> list[Site]:
    """Return more sites, which quantize what pruned convolutions give: sparse INT8 kernels write no other type."""
    quantized_inputs = {(site.node, position) for site in sites for position in site.activations}
    has_site = {site.node for site in sites}

    def readers(value: ir.Value) -> list[tuple[ir.Node, int]]:
        return [(node, position) for node, position in value.uses() if node.op_type not in ("Shape", "Size")]

    def is_quantized(node: ir.Node, position: int) -> bool:
        if (node.name, position) in quantized_inputs:
            return True
        onward = readers(node.outputs[0]) if node.op_type in _PASS_QUANTIZATION_BACK else []
        return bool(onward) and all(is_quantized(*reader) for reader in onward)

    wanted: dict[ir.Node, set[int]] = defaultdict(set)
    for node in graph.nodes():
        if node.op_type != "Conv" or node.name not in has_site:
            continue
        result = node.outputs[0]
        while len(readers(result)) == 1:
            follower, position = readers(result)[0]
            if is_quantized(follower, position) or follower.op_type not in _FUSED_INTO_CONVOLUTIONS:
                break
            result = follower.outputs[0]
        if {reader.op_type for reader, _ in readers(result)} == {"Sigmoid", "Mul"}:  # SiLU fuses too.
            result = next(reader.outputs[0] for reader, _ in readers(result) if reader.op_type == "Mul")
        if not result.is_graph_output() and is_pruned(array_of(input_of(node, 1)), 1):
            for reader, position in readers(result):
                if reader.name not in has_site and not is_quantized(reader, position):
                    wanted[reader].add(position)
    return [_site(node, *sorted(wanted[node])) for node in graph.nodes() if node in wanted]


def worthwhile(
    sites: list[Site], observed: Mapping[str, Observed], precision: Precision, attention: bool | None
) -> list[Site]:
    """Return the sites to quantize. Attention that would not fuse in this precision is left in FP16, where it does."""
    sites = [site for site in sites if all(name in observed for name in site.tensors)]
    is_wanted: dict[str | None, bool] = {None: True}
    for site in sites:
        if site.group not in is_wanted:  # A block's first site is the product of its queries and keys.
            head, sequence = observed[site.tensors[0]].shape[-1], observed[site.tensors[1]].shape[-1]
            pays = not PRECISIONS[precision].is_integer and max(head, sequence) >= _FP8_ATTENTION_PAYS_FROM
            by_default = pays and not fusion_obstacle(precision, head, sequence)
            is_wanted[site.group] = by_default if attention is None else attention
    return [site for site in sites if is_wanted[site.group]]


def multiplications(graph: EditableGraph, observed: Mapping[str, Observed]) -> dict[str, float]:
    """Return how many multiplications each layer with weights makes on the largest sample."""
    counts = {}
    for node in graph.nodes():
        if (site := _layer(node)) and site.weight and site.tensors[0] in observed:
            shape, strides = observed[site.tensors[0]].shape, math.prod(node.attributes.get_ints("strides", ()))
            positions = math.prod(shape) / (shape[1] * strides if node.op_type == "Conv" else shape[-1])
            counts[site.node] = positions * math.prod(dims_of(site.weight))
    return counts


def all_layers(graph: EditableGraph) -> list[Site]:
    return [site for node in graph.nodes() if (site := _layer(node))]


def inside_loops(graph: EditableGraph) -> dict[str, str]:
    """Return the nodes that are not quantized because they are in a loop, with the reason."""
    return {
        name_of(inner): f"it is inside the {node.op_type} '{node.name}', and tritongen does not quantize inside loops"
        for node in graph.nodes()
        if node.op_type != "If"
        for inner in nodes_inside(node)
    }


def closed_layers(graph: EditableGraph) -> dict[str, str]:
    """Return the nodes that multiply by weights within themselves, where no Q/DQ can go, with the reason."""
    return {
        name_of(node): f"{spelled_operator(node)} keeps its weights within one node, which takes no Q/DQ"
        for node in graph.nodes()
        if node.op_type in ("LSTM", "GRU", "RNN") or not is_defined_by_onnx(node, graph.opset)
        if node.op_type not in _ONLY_LOOK_UP
        if any(is_weight(value) and len(dims_of(value)) > 1 for value in inputs_of(node))
    }


def passed_over(
    graph: EditableGraph, layers: list[Site], sites: list[Site], observed: Mapping[str, Observed], convolutions: bool
) -> dict[str, str]:
    """Return why each of the layers that is not among the sites was left out."""
    chosen, operators = {site.node for site in sites}, {node.name: node.op_type for node in graph.nodes()}

    def reason(layer: Site) -> str:
        if operators[layer.node] == "Conv" and not convolutions:
            return "this TensorRT-RTX has no INT8 convolutions"
        if layer.tensors[0] not in observed:
            return "its input is empty in every sample"
        return f"FP8 kernels need channels in multiples of {_FP8_ALIGNMENT}"

    return {layer.node: reason(layer) for layer in layers if layer.node not in chosen}


def _site(node: ir.Node, *positions: int, group: str | None = None) -> Site:
    return Site(name_of(node), positions, tuple(name_of(node.inputs[index]) for index in positions), group=group)


def _layer(node: ir.Node) -> Site | None:
    """Return the site of a node that multiplies an activation by an FP32 weight."""
    if node.op_type not in ("Conv", "Gemm", "MatMul") or node.attributes.get_int("transA"):
        return None
    activation, weight = input_of(node, 0), input_of(node, 1)
    if is_weight(activation) or weight.const_value is None or weight.const_value.dtype != ir.DataType.FLOAT:
        return None
    if node.op_type == "MatMul" and len(dims_of(weight)) != 2:
        return None
    axis = 0 if node.op_type == "Conv" else 1 - node.attributes.get_int("transB", 0)
    return Site(name_of(node), (0,), (name_of(activation),), axis, weight)


def _is_aligned(layer: Site) -> bool:
    return layer.weight is not None and all(size % _FP8_ALIGNMENT == 0 for size in dims_of(layer.weight)[:2])
