"""Attention masks add the lowest float there is. In half precision that is minus infinity, and then NaN."""

import numpy as np
import onnx_ir as ir

from tritongen.precision.bodies import convertible_bodies, ports_of
from tritongen.precision.editable_graph import EditableGraph
from tritongen.precision.values import read_tensor

MASKED = -16000.0
"""Softmax gives exactly 0 for this value, and four such masks can be added without overflow."""
_TOWARDS_SOFTMAX = {
    *("Add", "Mul", "Where", "Cast", "Max", "Min", "Trilu", "Concat", "Pad"),
    *("Flatten", "Expand", "Reshape", "Unsqueeze", "Squeeze", "Slice", "Transpose", "Tile", "Identity", "ScatterND"),
}


def tame_masks(graph: EditableGraph) -> int:
    """Raise the constants that only mask a Softmax's input to `MASKED`, and return how many there were."""
    ports = [port for node in graph.nodes() for port in ports_of(node)]

    def only_masks(start: ir.Value) -> bool:
        reached, reaches_softmax = [start], False
        for value in reached:
            reached += [end for port in ports if value in port.sources for end in port.targets if end not in reached]
            for node in value.consumers():
                if node.op_type in _TOWARDS_SOFTMAX:
                    reached += [output for output in node.outputs if output not in reached]
                elif node.op_type == "Softmax":
                    reaches_softmax = True
                elif node.op_type not in ("Shape", "Size") and not convertible_bodies(node):
                    return False
        return reaches_softmax and set(reached).isdisjoint(graph.main.outputs)

    def is_too_low(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
        return tensor.dtype == ir.DataType.FLOAT and only_masks(value) and bool((read_tensor(tensor) < MASKED).any())

    count = 0
    for name, tensor in list(graph.main.initializers.tensor_items()):
        if is_too_low(weight := graph.main.initializers[name], tensor):
            graph.set_weight(weight, np.maximum(read_tensor(tensor), np.float32(MASKED)))
            count += 1
    for node in graph.nodes():
        filling = node.attributes.get_tensor("value") if node.op_type == "ConstantOfShape" else None
        if filling is not None and is_too_low(node.outputs[0], filling):
            node.attributes.add(ir.AttrTensor("value", ir.Tensor(np.full_like(read_tensor(filling), MASKED))))
            count += 1
    return count
