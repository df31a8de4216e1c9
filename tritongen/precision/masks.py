"""Attention masks add the lowest float there is. In half precision that is minus infinity, and then NaN."""

import numpy as np
from onnx import numpy_helper

from tritongen.precision.bodies import bodies_of, ports_of
from tritongen.precision.editable_graph import EditableGraph

MASKED = -16000.0
"""Softmax gives exactly 0 for it, and four such masks can be added without overflow."""
_TOWARDS_SOFTMAX = {
    *("Add", "Mul", "Where", "Cast", "Max", "Min", "Trilu", "Concat", "Pad"),
    *("Flatten", "Expand", "Reshape", "Unsqueeze", "Squeeze", "Slice", "Transpose", "Tile", "Identity", "ScatterND"),
}


def tame_masks(bench: EditableGraph) -> int:
    """Raises the constants that only mask a Softmax's input, and returns how many there were."""
    readers, outputs, count = bench.readers(), {value.name for value in bench.graph.output}, 0
    ports = [port for node in bench.nodes() for port in ports_of(node)]

    def only_masks(start: str) -> bool:
        reached, masks = [start], False
        for name in reached:
            reached += [end for port in ports if name in port.sources for end in port.targets if end not in reached]
            for node in readers[name]:
                if node.op_type in _TOWARDS_SOFTMAX:
                    reached += [output for output in node.output if output not in reached]
                elif node.op_type == "Softmax":
                    masks = True
                elif node.op_type not in ("Shape", "Size") and not bodies_of(node):
                    return False
        return masks and not outputs & set(reached)

    for name, tensor in list(bench.weights.items()):
        if tensor.data_type == tensor.FLOAT and only_masks(name) and (bench.array(name) < MASKED).any():
            bench.put(name, np.maximum(bench.array(name), np.float32(MASKED)))
            count += 1
    for node in (node for node in bench.nodes() if node.op_type == "ConstantOfShape" and node.attribute):
        value = numpy_helper.to_array(node.attribute[0].t)
        if value.dtype == np.float32 and value < MASKED and only_masks(node.output[0]):
            node.attribute[0].t.CopyFrom(numpy_helper.from_array(np.full_like(value, MASKED)))
            count += 1
    return count
