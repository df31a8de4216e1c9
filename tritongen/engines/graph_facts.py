"""What an ONNX file says about sparsity and attention. The graph is read, never run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx

from tritongen.graph.attention import attention_blocks
from tritongen.graph.nodes import inferred_types
from tritongen.graph.onnx_file import check_external_files, external_files, load_model
from tritongen.graph.skeleton import load_skeleton
from tritongen.graph.sparsity import WeightedLayer, weighted_layers

_WHOLE_BLOCKS = ("Attention", "MultiHeadAttention")


@dataclass(frozen=True)
class GraphFacts:
    weighted: tuple[WeightedLayer, ...]
    attention: tuple[tuple[int | None, int | None], ...]
    """Each block's head size and sequence length."""


def graph_facts(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> GraphFacts:
    model = load_model(path)
    check_external_files(path, external_files(model, path))
    weighted, blocks = tuple(weighted_layers(model, path.parent)), attention_blocks(model.graph)
    single_nodes = [(None, None) for node in model.graph.node if node.op_type in _WHOLE_BLOCKS]
    sizes = _last_axes(load_skeleton(path), shapes) if blocks else {}
    decomposed = [(sizes.get(block.scores.input[0]), sizes.get(block.scores.output[0])) for block in blocks]
    return GraphFacts(weighted, (*decomposed, *single_nodes))


def _last_axes(model: onnx.ModelProto, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """Return the size of each tensor's last axis, where it can be inferred from these input shapes."""
    for value in model.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, shapes.get(value.name, ()), strict=False):
            dim.dim_value = size
    dims = {name: kind.shape.dim for name, kind in inferred_types(model, propagates_sizes=True).items()}
    return {name: shape[-1].dim_value for name, shape in dims.items() if shape and shape[-1].dim_value}
