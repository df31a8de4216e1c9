"""The edits behind `tensor_types` and `outputs`. Both rewrite the file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tritongen.datatypes import DATATYPES
from tritongen.errors import BadInput, suggest
from tritongen.graph.nodes import reads, rename_inside, replace_nodes
from tritongen.graph.onnx_file import load_model
from tritongen.records.checks import Preprocess
from tritongen.records.interface import ClientTypes


def add_casts(path: Path, types: ClientTypes) -> None:
    model = load_model(path)
    graph, inner = model.graph, {name: f"{name}__uncast" for name in types.datatypes}
    rename_inside(graph, inner)
    first, last = list[onnx.NodeProto](), list[onnx.NodeProto]()
    for is_input, values in ((True, graph.input), (False, graph.output)):
        for value in (value for value in values if value.name in inner):
            name, own = value.name, value.type.tensor_type.elem_type
            served = value.type.tensor_type.elem_type = DATATYPES[types.datatypes[name]].onnx
            if not is_input:
                last.append(helper.make_node("Cast", [inner[name]], [name], f"{name}__cast", to=served))
            elif scaling := types.pixel_inputs.get(name):
                first += _scaled_pixels(name, inner[name], scaling)
            else:
                first.append(helper.make_node("Cast", [name], [inner[name]], f"{name}__cast", to=own))
    replace_nodes(graph, [*first, *graph.node, *last])
    path.write_bytes(model.SerializeToString())


def _scaled_pixels(name: str, target: str, steps: Preprocess) -> list[onnx.NodeProto]:
    """TensorRT takes UINT8 only straight into a Cast."""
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


def keep_outputs(path: Path, names: Sequence[str], subject: str, *, prunes: bool) -> None:
    model = load_model(path)
    graph, known = model.graph, [value.name for value in model.graph.output]
    for name in (name for name in names if name not in known):
        raise BadInput("spec-invalid", subject, f"`outputs` names '{name}', which is no output.", suggest(name, known))
    for index in reversed([index for index, name in enumerate(known) if name not in names]):
        del graph.output[index]
    if prunes:
        needed, kept = set(names), list[onnx.NodeProto]()
        for node in reversed(graph.node):
            if needed.intersection(node.output):
                kept.append(node)
                needed |= reads(node)
        replace_nodes(graph, reversed(kept))
    path.write_bytes(model.SerializeToString())
