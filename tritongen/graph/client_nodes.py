"""The edits behind `tensor_types` and `outputs`."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tritongen.datatypes import DATATYPES
from tritongen.errors import BadInput, suggest
from tritongen.graph.nodes import needed_for, rename_inside, replace_nodes
from tritongen.records.checks import Preprocess
from tritongen.records.interface import ClientTypes


def add_casts(model: onnx.ModelProto, types: ClientTypes) -> None:
    graph, inner = model.graph, {name: f"{name}__uncast" for name in types.datatypes}
    rename_inside(graph, inner)
    first, last = list[onnx.NodeProto](), list[onnx.NodeProto]()
    for value in graph.input:
        name = value.name
        if name in inner and name in types.pixel_inputs:
            first += _scaled_pixels(name, inner[name], types.pixel_inputs[name])
        elif name in inner:
            source_type = value.type.tensor_type.elem_type
            first.append(helper.make_node("Cast", [name], [inner[name]], f"{name}__cast", to=source_type))
    for value in graph.output:
        if (name := value.name) in inner:
            served_type = DATATYPES[types.datatypes[name]].onnx
            last.append(helper.make_node("Cast", [inner[name]], [name], f"{name}__cast", to=served_type))
    for value in [*graph.input, *graph.output]:
        if value.name in inner:
            value.type.tensor_type.elem_type = DATATYPES[types.datatypes[value.name]].onnx
    replace_nodes(graph, [*first, *graph.node, *last])


def _scaled_pixels(name: str, target: str, steps: Preprocess) -> list[onnx.NodeProto]:
    """Return the nodes that normalise pixels. TensorRT takes UINT8 only straight into a Cast."""
    shape = (1, -1, 1, 1) if steps.layout == "nchw" else (1, 1, 1, -1)
    mean, std = np.reshape(steps.mean, shape), np.reshape(steps.std, shape)
    cast, scaled, factor, offset = (f"{name}__{part}" for part in ("cast", "scaled", "factor", "offset"))
    constants = {factor: 1 / (steps.divide * std), offset: -mean / std}
    return [
        *(
            helper.make_node("Constant", [], [key], key, value=numpy_helper.from_array(value.astype(np.float32)))
            for key, value in constants.items()
        ),
        helper.make_node("Cast", [name], [cast], cast, to=onnx.TensorProto.FLOAT),
        helper.make_node("Mul", [cast, factor], [scaled], scaled),
        helper.make_node("Add", [scaled, offset], [target], f"{name}__shifted"),
    ]


def keep_outputs(model: onnx.ModelProto, names: Sequence[str], subject: str, *, prunes: bool) -> None:
    graph, known = model.graph, [value.name for value in model.graph.output]
    if unknown := [name for name in names if name not in known]:
        message = f"`outputs` names '{unknown[0]}', which is no output."
        raise BadInput("spec-invalid", subject, message, suggest(unknown[0], known))
    for index in reversed([index for index, name in enumerate(known) if name not in names]):
        del graph.output[index]
    if prunes:
        replace_nodes(graph, [graph.node[index] for index in needed_for(graph.node, names)])
