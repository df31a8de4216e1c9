"""Appends pooling and normalising to a model's graph. A cache hit imports no ONNX."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tritongen.files.cache import memo_file, remember
from tritongen.files.digests import digest_of, file_digest
from tritongen.graph.source import Source, cached_copy
from tritongen.records.interface import Tensor
from tritongen.records.steps import Folding

if TYPE_CHECKING:
    import onnx


def folded(source: Source, folding: Folding | None) -> Source:
    if folding is None:
        return source

    def edit(model: "onnx.ModelProto") -> None:
        from tritongen.steps.pooling_nodes import append_pooling

        append_pooling(model, folding)

    key = digest_of([source.digest, folding.model_dump(), file_digest(Path(__file__).with_name("pooling_nodes.py"))])
    return cached_copy(source, key, edit)


def declared_tensors(source: Source, subject: str) -> tuple[list[Tensor], list[Tensor]]:
    """Return the declared inputs and outputs, which decide the folding before the model can be probed."""
    memo = memo_file("graphs", f"{digest_of([source.digest, 'tensors'])}.json")
    with suppress(OSError, ValueError):
        inputs, outputs = ([Tensor.model_validate(item) for item in role] for role in json.loads(memo.read_bytes()))
        return inputs, outputs
    from tritongen.graph.declared import declared_inputs, declared_outputs
    from tritongen.graph.onnx_file import load_model

    model = load_model(source.path)
    inputs = [declared.tensor for declared in declared_inputs(model, subject)]
    outputs = [declared.tensor for declared in declared_outputs(model, subject)]
    remember(memo, json.dumps([[tensor.model_dump() for tensor in role] for role in (inputs, outputs)]))
    return inputs, outputs
