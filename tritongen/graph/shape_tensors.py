"""Inputs whose values become the sizes of other tensors. TensorRT calls them shape tensors, and needs their range."""

import math
from collections.abc import Mapping, Sequence

import onnx

from tritongen.errors import BadInput, suggest
from tritongen.graph.declared import Declared
from tritongen.graph.nodes import nodes_of
from tritongen.records.interface import ShapeRange

SIZE_OPERANDS: Mapping[str, tuple[int, ...]] = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Pad", "TopK", "OneHot", "Split"), (1,)),
    "ConstantOfShape": (0,),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Slice": (1, 2, 4),
}
"""For each operator, the positions of the inputs whose values decide the shape of its output."""
_COMPUTE_SIZES = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Min", "Max", "Floor", "Ceil"),
    *("Equal", "Less", "Greater", "Where"),
    *("Cast", "Identity", "Concat", "Gather", "Slice", "Split", "Reshape", "Squeeze", "Unsqueeze", "Expand"),
    *("ReduceProd", "ReduceSum", "ReduceMin", "ReduceMax"),
}
"""The operators that TensorRT can apply to sizes, before it runs the model."""
_MOST_VALUES = 64


def shape_tensors(
    model: onnx.ModelProto, inputs: Sequence[Declared], given: Mapping[str, ShapeRange], subject: str
) -> dict[str, ShapeRange | None]:
    """Return each shape tensor, with the range that was given for its values, if one was."""
    deciding = deciding_sizes(model)
    counts = {tensor.name: count for tensor in inputs if tensor.name in deciding and (count := _count(tensor))}
    for name, values in given.items():
        if name not in counts:
            message = f"`shape_values` is given for '{name}', which is not an input whose values are sizes."
            remedy = suggest(name, counts) if counts else "The model has none. For an input's own shape, use --shape."
            raise BadInput("shape-invalid", subject, message, remedy)
        if len(values.opt) != counts[name]:
            message = f"'{name}' holds {counts[name]} values, but {values} gives {len(values.opt)}."
            raise BadInput("shape-invalid", subject, message, "Give each value, with an x between them.")
    return {name: given.get(name) for name in counts}


def _count(tensor: Declared) -> int:
    """Return the number of an input's values, or 0 if TensorRT cannot take it as a shape tensor."""
    sizes = [size for size in tensor.dims or () if isinstance(size, int)]
    is_short_list = tensor.dims == tuple(sizes) and len(sizes) <= 1 and math.prod(sizes) <= _MOST_VALUES
    return math.prod(sizes) if is_short_list and tensor.datatype in ("INT32", "INT64") else 0


def deciding_sizes(model: onnx.ModelProto, operands: Mapping[str, tuple[int, ...]] = SIZE_OPERANDS) -> set[str]:
    """Return the tensors from whose values a size is computed."""
    nodes = list(nodes_of(model.graph))
    producers = {name: node for node in nodes if node.op_type in _COMPUTE_SIZES for name in node.output}
    pending = [name for node in nodes for at, name in enumerate(node.input) if at in operands.get(node.op_type, ())]
    deciding = set()
    while pending:
        if (name := pending.pop()) and name not in deciding:
            deciding.add(name)
            pending += producers[name].input if name in producers else ()
    return deciding
