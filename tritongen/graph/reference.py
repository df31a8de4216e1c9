"""The source model as the reference of a comparison: its answers, and the scores behind the decisions in its graph.

A graph that ends in ArgMax, TopK or Greater hides how close each decision was. The reference runs a copy that also
returns the scores, so that a flip between near-ties can be told from a fault.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from tritongen.data.arrays import Array, Feed
from tritongen.files.digests import code_digest, digest_of
from tritongen.files.verified import verified_folder
from tritongen.graph.load_errors import loading_a_reference
from tritongen.graph.nodes import is_standard
from tritongen.graph.onnx_file import bodies_of, editing, load_model
from tritongen.graph.session import Session
from tritongen.graph.source import MODEL_FILE, Source
from tritongen.graph.weights import attribute

_KEEPS_ORDER = {"Cast", "Identity", "Squeeze", "Unsqueeze", "Reshape", "Flatten"}
_COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_MOST_RANKED = 100_000
_READS_ONLY_SIZES = {"Shape", "Size"}


def scores_key(output: str) -> str:
    """Return the name of an output's scores. Classes come last; a comparison has one, its distance from the limit."""
    return f"{output} (scores)"


def scores_by_rank(scores: Array, ranks: int) -> Array:
    """Repeat every class's score for each rank of a list of the best classes."""
    return np.broadcast_to(scores[..., None, :], (*scores.shape[:-1], ranks, scores.shape[-1]))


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
        self.digest = digest_of([source.digest, basic, onnxruntime.__version__, code_digest("graph")])
        """The digest of all that the answers depend on."""

    def run(self, feed: Feed) -> Feed:
        outputs = self._session.run(feed)
        for name, node in self._decisions.items():
            scores = outputs.pop(scores_key(name))
            if node.op_type in _COMPARISONS:
                scores = scores[..., None]
            else:
                scores = np.moveaxis(scores, attribute(node, "axis", 0 if node.op_type == "ArgMax" else -1), -1)
                ranks = outputs[name].size * scores.shape[-1] // max(scores.size, 1)
                if not scores.size or scores.shape[-1] == 1 or (ranks > 1 and ranks * scores.shape[-1] > _MOST_RANKED):
                    continue
                scores = scores_by_rank(scores, ranks)
            if scores.size:
                outputs[scores_key(name)] = scores.reshape(*outputs[name].shape, scores.shape[-1])
        return outputs

    def _with_scores(self, source: Source) -> Path:
        def fill(folder: Path) -> None:
            source.copy_to(folder)
            with editing(folder / MODEL_FILE) as model:
                for name, node in self._decisions.items():
                    model.graph.node.extend(_score_nodes(node, scores_key(name)))
                    model.graph.output.append(helper.make_tensor_value_info(scores_key(name), TensorProto.FLOAT, None))

        if not self._decisions:
            return source.path
        return verified_folder("models", digest_of([source.digest, "scores", code_digest("graph")]), fill) / MODEL_FILE


def _decisions(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.NodeProto]]:
    producers = {name: node for node in graph.node for name in node.output if is_standard(node)}
    for output in graph.output:
        name = output.name
        while (node := producers.get(name)) and node.op_type in _KEEPS_ORDER:
            name = node.input[0]
        is_text = output.type.tensor_type.elem_type == TensorProto.STRING
        if node and not is_text and (node.op_type in ("ArgMax", *_COMPARISONS) or _lists_best_classes(node, name)):
            copy = onnx.NodeProto()  # The node itself would keep the whole model in memory.
            copy.CopyFrom(node)
            yield output.name, copy


def _lists_best_classes(node: onnx.NodeProto, output: str) -> bool:
    is_usual = attribute(node, "axis", -1) == -1 and attribute(node, "largest", 1) and attribute(node, "sorted", 1)
    return node.op_type == "TopK" and output == node.output[1] and bool(is_usual)


def _score_nodes(decision: onnx.NodeProto, name: str) -> Iterator[onnx.NodeProto]:
    sides = [f"{name} left", f"{name} right"] if decision.op_type in _COMPARISONS else [name]
    for tensor, side in zip(decision.input, sides, strict=False):
        yield helper.make_node("Cast", [tensor], [side], side, to=TensorProto.FLOAT)
    if len(sides) > 1:
        yield helper.make_node("Sub", sides, [name], name)


def _reached_by_values(graph: onnx.GraphProto) -> set[str]:
    reached = {tensor.name for tensor in graph.input} - {tensor.name for tensor in graph.initializer}
    sized_by_values = False
    for node in graph.node:
        is_reached = bool(bodies_of(node)) or not reached.isdisjoint(node.input)
        sized_by_values |= is_reached and node.op_type in ("NonZero", "NonMaxSuppression", "Compress", "Unique")
        if is_reached and (sized_by_values or node.op_type not in _READS_ONLY_SIZES):
            reached.update(filter(None, node.output))
    return reached
