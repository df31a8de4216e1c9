"""Nodes that are TensorRT plugins, and their replacement by standard operators, which ONNX Runtime can run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import TensorProto, helper

from tritongen.graph import nms
from tritongen.graph.constants import attributes_of
from tritongen.graph.node_writer import NodeWriter
from tritongen.graph.nodes import inferred_types
from tritongen.graph.onnx_file import graphs_of, opset_of
from tritongen.graph.weights import node_name

_DOMAINS = ("TRT", "trt.plugins")
_IDENTITY = {"plugin_version": b"1", "plugin_namespace": b""}
"""With the operator's name, these choose the plugin. TensorRT disregards the node's domain."""


@dataclass(frozen=True)
class _Attribute:
    kind: type
    default: float | None = None
    """The default, or None if the plugin requires the attribute."""
    allows: Callable[[Any], bool] = lambda value: True


@dataclass(frozen=True)
class _Replacement:
    write: Callable[[NodeWriter, Sequence[str], nms.Attributes], Sequence[str]]
    attributes: Mapping[str, _Attribute]
    input_counts: tuple[int, ...]
    output_types: tuple[int | None, ...]
    """The type of each output. None stands for the type of the first input."""


def _switch(default: int | None = None) -> _Attribute:
    return _Attribute(int, default, lambda value: value in (0, 1))


_COUNT = _Attribute(int, allows=lambda value: value > 0)
_EFFICIENT = {
    "score_threshold": _Attribute(float, allows=lambda value: value >= 0),
    "iou_threshold": _Attribute(float, allows=lambda value: value > 0),
    "max_output_boxes": _COUNT,
    "background_class": _Attribute(int),
    "score_activation": _switch(),
    "box_coding": _switch(),
    "class_agnostic": _switch(0),
}
_BATCHED = {
    "shareLocation": _switch(),
    "backgroundLabelId": _Attribute(int),
    "numClasses": _COUNT,
    "topK": _COUNT,
    "keepTopK": _COUNT,
    "scoreThreshold": _Attribute(float, allows=lambda value: value >= 0),
    "iouThreshold": _Attribute(float),
    "isNormalized": _switch(),
    "clipBoxes": _switch(1),
    "caffeSemantics": _switch(1),
    "scoreBits": _Attribute(int, 16),  # It only makes the sorting of FP16 scores coarser.
}
_INT32 = TensorProto.INT32
_REPLACEMENTS = {
    "EfficientNMS_TRT": _Replacement(nms.efficient_nms, _EFFICIENT, (2, 3), (_INT32, None, None, _INT32)),
    "BatchedNMSDynamic_TRT": _Replacement(nms.batched_nms, _BATCHED, (2,), (_INT32, None, None, None)),
    "BatchedNMS_TRT": _Replacement(nms.static_batched_nms, _BATCHED, (2,), (_INT32, None, None, None)),
}


def plugin_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Return the nodes whose name, domain or attributes show them to be plugins. A plugin need not show it."""
    functions = {(function.domain, function.name) for function in model.functions}
    return [
        node
        for graph in graphs_of(model.graph)
        for node in graph.node
        if node.op_type.endswith("_TRT") or node.domain in _DOMAINS or any(a.name in _IDENTITY for a in node.attribute)
        if (node.domain, node.op_type) not in functions
    ]


def fp32_output_types(model: onnx.ModelProto) -> dict[str, tuple[str, ...]]:
    """Return, for each plugin node that has a replacement, the types that it gives when it runs in FP32."""
    return {
        node.name: tuple("int32" if kind == _INT32 else "fp32" for kind in _REPLACEMENTS[node.op_type].output_types)
        for node in plugin_nodes(model)
        if node.op_type in _REPLACEMENTS
    }


def why_not_replaced(node: onnx.NodeProto, model: onnx.ModelProto) -> str | None:
    return next(_obstacles(node, opset_of(model)), None)


def replace_plugins(model: onnx.ModelProto) -> bool:
    """Replace the plugins that have a replacement, and return whether there was any."""
    nodes = [node for node in plugin_nodes(model) if not why_not_replaced(node, model)]
    if not nodes:
        return False
    import_plugin_domains(model)
    types = {name: kind.elem_type for name, kind in inferred_types(model).items()}
    written = {index: _standard_nodes(node, types, index) for index, node in enumerate(nodes)}
    for graph in reversed(list(graphs_of(model.graph))):  # Inserting nodes copies them, so bodies come first.
        for place in reversed([place for place, node in enumerate(graph.node) if node in nodes]):
            for node in reversed(written[nodes.index(graph.node.pop(place))]):
                graph.node.insert(place, node)
    return True


def import_plugin_domains(model: onnx.ModelProto) -> None:
    """Put each plugin in an imported domain other than ONNX's own. Exporters may not, and ONNX's tools need it."""
    for node in plugin_nodes(model):
        if not node.domain and not onnx.defs.has(node.op_type):
            node.domain = _DOMAINS[0]
        if all(entry.domain != node.domain for entry in model.opset_import):
            model.opset_import.add(domain=node.domain, version=1)


def _obstacles(node: onnx.NodeProto, opset: int) -> Iterator[str]:
    known = _REPLACEMENTS.get(node.op_type)
    if known is None:
        yield f"tritongen has standard operators only for {', '.join(_REPLACEMENTS)}"
        return
    if opset < NodeWriter.LEAST_OPSET:
        yield f"its replacement needs opset {NodeWriter.LEAST_OPSET}, and the model has {opset}"
    inputs, outputs = (len(list(filter(None, names))) for names in (node.input, node.output))
    if inputs not in known.input_counts or outputs != len(known.output_types):
        yield f"it has {inputs} inputs and {outputs} outputs, which the plugin does not take"
    attributes = _attributes(node)
    for name, value in attributes.items():
        rule = known.attributes.get(name)
        if rule is None and name not in _IDENTITY:
            yield f"its replacement does not implement the attribute `{name}`"
        elif not (isinstance(value, rule.kind) and rule.allows(value) if rule else value == _IDENTITY[name]):
            yield f"its replacement does not implement `{name}` = {value.decode() if type(value) is bytes else value}"
    for name, rule in known.attributes.items():
        if rule.default is None and name not in attributes:
            yield f"it lacks the attribute `{name}`"
    if attributes.get("keepTopK", 0) > attributes.get("topK", 0):
        yield "its `keepTopK` is above its `topK`, and the plugin then gives no answer"


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """Return the attributes. Some exporters write a number as a list of one, which TensorRT reads alike."""
    values = attributes_of(node)
    return {name: value[0] if isinstance(value, list) and len(value) == 1 else value for name, value in values.items()}


def _standard_nodes(node: onnx.NodeProto, types: Mapping[str, int], index: int) -> list[onnx.NodeProto]:
    """Return the nodes that replace a plugin, in FP32. An output gets its declared type, as it does in TensorRT."""
    known, op = _REPLACEMENTS[node.op_type], NodeWriter(f"{node_name(node)}/standard_{index}")
    defaults = {name: rule.default for name, rule in known.attributes.items() if rule.default is not None}
    inputs = [op("Cast", name, to=TensorProto.FLOAT) for name in node.input if name]
    results = known.write(op, inputs, defaults | _attributes(node))
    for result, name, own_type in zip(results, node.output, known.output_types, strict=True):
        kind = types.get(name) or own_type or types.get(node.input[0], TensorProto.FLOAT)
        op.nodes.append(helper.make_node("Cast", [result], [name], op.fresh("Cast"), to=kind))
    return op.nodes
