"""The steps that a model takes as protobuf before onnx-ir reads it: ONNX's tools know no other form."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, inliner, numpy_helper, version_converter

from tritongen.graph.nodes import nodes_of
from tritongen.graph.onnx_file import graphs_of, opset_of
from tritongen.graph.plugins import import_plugin_domains
from tritongen.graph.weights import read_weight
from tritongen.precision.operators import is_defined_by_onnx

_OPSET_OF_CAST = 13
_HIDING_DOMAIN = "tritongen.hidden"


def normalized(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model with its functions inlined, and with the opsets that a conversion needs."""
    import_plugin_domains(model)
    if model.functions:
        model = inliner.inline_local_functions(model)
    if not opset_of(model):  # A model of trees or of ONNX Runtime's operators needs no opset, but Cast does.
        model.opset_import.append(helper.make_opsetid("", _OPSET_OF_CAST))
    model.ir_version = max(model.ir_version, 4)
    return model


def with_opset(source: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """Return the model at a higher opset. This changes `source` too."""
    # The converter refuses ONNX Runtime's own operators in ONNX's domain, but passes over those of other domains.
    for node in nodes_of(source.graph):
        if not node.domain and not is_defined_by_onnx(node, opset_of(source)):
            node.domain = _HIDING_DOMAIN
    source.opset_import.append(helper.make_opsetid(_HIDING_DOMAIN, 1))
    model = version_converter.convert_version(source, opset)
    model.opset_import.remove(helper.make_opsetid(_HIDING_DOMAIN, 1))
    for node in nodes_of(model.graph):
        if node.domain == _HIDING_DOMAIN:
            node.domain = ""
    model.ir_version = max(model.ir_version, 9 if opset >= 19 else 7)
    # The converter rewrites declared shapes with what it infers; the interface must stay as it was.
    old_interface = [*source.graph.input, *source.graph.output]
    for new, old in zip([*model.graph.input, *model.graph.output], old_interface, strict=True):
        new.CopyFrom(old)
    return model


def to_ir(model: onnx.ModelProto, folder: Path) -> ir.Model:
    """Read a model whose external data is in `folder`."""
    for graph in graphs_of(model.graph):
        _forget_shapes(graph, opset_of(model))
        _make_dense(graph, folder)
    # Protobuf frees the memory of weights that were moved out only with the whole message, so a copy is read.
    result = ir.serde.deserialize_model(onnx.ModelProto.FromString(model.SerializeToString()))
    ir.external_data.set_base_dir(result.graph, folder)
    result.graph.sort()  # ONNX Runtime takes nodes in any order.
    for body in result.graphs():
        for weight in body.initializers.values():
            if not weight.is_graph_output():
                weight.type = weight.shape = None  # Otherwise each weight is saved with a second declaration.
    return result


def _forget_shapes(graph: onnx.GraphProto, opset: int) -> None:
    """Drop the declarations of inner tensors, except the types that custom operators give: nothing else tells those."""
    custom = {name for node in graph.node if not is_defined_by_onnx(node, opset) for name in node.output}
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info if value.name in custom}
    del graph.value_info[:]
    graph.value_info.extend(helper.make_tensor_value_info(name, kind, None) for name, kind in types.items() if kind)


def _make_dense(graph: onnx.GraphProto, folder: Path) -> None:
    """Expand sparse weights, as ONNX Runtime does on loading. onnx-ir drops or refuses them."""

    def dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        values, indices = read_weight(sparse.values, folder), read_weight(sparse.indices, folder)
        array = np.zeros(tuple(sparse.dims), values.dtype)
        array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)] = values
        return numpy_helper.from_array(array, sparse.values.name)

    graph.initializer.extend(map(dense, graph.sparse_initializer))
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "sparse_value":
            node.attribute[0].CopyFrom(helper.make_attribute("value", dense(node.attribute[0].sparse_tensor)))
