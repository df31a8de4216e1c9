"""The tensors of a graph whose values are known without running it."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tritongen.data.arrays import Array
from tritongen.graph.onnx_file import graphs_of
from tritongen.graph.skeleton import has_data

_MOST_VALUES = 1 << 16


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


class Constants:
    def __init__(self, graph: onnx.GraphProto) -> None:
        graphs = list(graphs_of(graph))
        self.producers = {name: node for body in graphs for node in body.node for name in node.output if name}
        self._initializers = {tensor.name: tensor for body in graphs for tensor in body.initializer}

    def value(self, name: str) -> Array | None:
        """Return None if the tensor is computed at run time, or is as large as a weight. Casts are looked through."""
        node = self.producers.get(name)
        while node is not None and node.op_type in ("Identity", "Cast", "CastLike"):
            name = node.input[0]
            node = self.producers.get(name)
        if name in self._initializers:
            return _small_array(self._initializers[name])
        if node is None or node.op_type != "Constant" or not node.attribute:
            return None
        value = helper.get_attribute_value(node.attribute[0])
        return _small_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _small_array(tensor: onnx.TensorProto) -> Array | None:
    if not has_data(tensor) or np.prod(tensor.dims) > _MOST_VALUES:
        return None
    return numpy_helper.to_array(tensor)
