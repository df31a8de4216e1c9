"""The source model as the reference of a comparison: its answers, and the scores behind the decisions in its graph.

A graph that ends in ArgMax or Greater hides how close each decision was. The reference runs a copy that also returns
the scores, so that a flip between near-ties can be told from a fault.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from tritongen.data.arrays import Feed
from tritongen.files.digests import code_digest, digest_of
from tritongen.files.verified import verified_folder
from tritongen.graph.load_errors import loading_a_reference
from tritongen.graph.nodes import is_standard
from tritongen.graph.onnx_file import load_model
from tritongen.graph.session import Session
from tritongen.graph.source import MODEL_FILE, Source

_KEEPS_ORDER = {"Cast", "Identity", "Squeeze", "Unsqueeze", "Reshape", "Flatten"}
_COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_READS_ONLY_SIZES = {"Shape", "Size"}


def scores_key(output: str) -> str:
    """The scores have the classes last. For a comparison there is one, the distance from the threshold."""
    return f"{output} (scores)"


class Reference:
    def __init__(self, source: Source, *, basic: bool = False) -> None:
        graph = load_model(source.path).graph
        self._decisions = dict(_decisions(graph))
        self.fixed_outputs = {output.name for output in graph.output} - _reached_by_values(graph)
        """The outputs that do not depend on the inputs' values, and so are rightly the same for every sample."""
        del graph
        with loading_a_reference():
            self._session = Session(self._with_scores(source), source.location, basic=basic)
        self.inputs = self._session.inputs

    def run(self, feed: Feed) -> Feed:
        outputs = self._session.run(feed)
        for name, node in self._decisions.items():
            scores = outputs.pop(scores_key(name))
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
            scores = np.moveaxis(scores, axis, -1) if node.op_type == "ArgMax" else scores[..., None]
            if scores.size and (node.op_type != "ArgMax" or scores.shape[-1] > 1):
                outputs[scores_key(name)] = scores.reshape(*outputs[name].shape, scores.shape[-1])
        return outputs

    def _with_scores(self, source: Source) -> Path:
        def fill(folder: Path) -> None:
            source.copy_to(folder)
            model = load_model(folder / MODEL_FILE)
            for name, node in self._decisions.items():
                model.graph.node.extend(_score_nodes(node, scores_key(name)))
                model.graph.output.append(helper.make_tensor_value_info(scores_key(name), TensorProto.FLOAT, None))
            (folder / MODEL_FILE).write_bytes(model.SerializeToString())

        if not self._decisions:
            return source.path
        return verified_folder("models", digest_of([source.digest, "scores", code_digest("graph")]), fill) / MODEL_FILE


def _decisions(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.NodeProto]]:
    makers = {name: node for node in graph.node for name in node.output if is_standard(node)}
    for output in graph.output:
        node = makers.get(output.name)
        while node and node.op_type in _KEEPS_ORDER:
            node = makers.get(node.input[0])
        is_text = output.type.tensor_type.elem_type == TensorProto.STRING
        if node and not is_text and (node.op_type == "ArgMax" or node.op_type in _COMPARISONS):
            copy = onnx.NodeProto()  # The node itself would keep the whole model in memory.
            copy.CopyFrom(node)
            yield output.name, copy


def _score_nodes(decision: onnx.NodeProto, name: str) -> Iterator[onnx.NodeProto]:
    sides = [name] if decision.op_type == "ArgMax" else [f"{name} left", f"{name} right"]
    for tensor, side in zip(decision.input, sides, strict=True):
        yield helper.make_node("Cast", [tensor], [side], side, to=TensorProto.FLOAT)
    if len(sides) > 1:
        yield helper.make_node("Sub", sides, [name], name)


def _reached_by_values(graph: onnx.GraphProto) -> set[str]:
    reached = {tensor.name for tensor in graph.input} - {tensor.name for tensor in graph.initializer}
    sized_by_values = False
    for node in graph.node:
        is_reached = _has_body(node.attribute) or not reached.isdisjoint(node.input)
        sized_by_values |= is_reached and node.op_type in ("NonZero", "NonMaxSuppression", "Compress", "Unique")
        if is_reached and (sized_by_values or node.op_type not in _READS_ONLY_SIZES):
            reached.update(filter(None, node.output))
    return reached


def _has_body(attributes: Iterable[onnx.AttributeProto]) -> bool:
    return any(attribute.type in (attribute.GRAPH, attribute.GRAPHS) for attribute in attributes)
