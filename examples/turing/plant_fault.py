"""Makes a served INT8 model lose accuracy and still load, as a bad kernel would: plant_fault.py MODEL.onnx"""

import sys

import onnx
from onnx import numpy_helper

model = onnx.load(sys.argv[1])
scale = [node for node in model.graph.node if node.op_type == "QuantizeLinear"][-1].input[1]
for tensor in model.graph.initializer:
    if tensor.name == scale:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * 150, scale))
onnx.save(model, sys.argv[1])
