"""A model's source with pooling and normalising appended. A cached one imports no ONNX."""

import json
from contextlib import suppress
from pathlib import Path

from tritongen.files.atomic import write_file
from tritongen.files.cache import cache_entry
from tritongen.files.digests import digest_of, file_digest
from tritongen.files.verified import verified_folder
from tritongen.graph.source import MODEL_FILE, Source
from tritongen.records.interface import Tensor
from tritongen.records.steps import Folding


def folded(source: Source, folding: Folding | None) -> Source:
    if folding is None:
        return source

    def fill(folder: Path) -> None:
        from tritongen.steps.pooling_nodes import append_pooling

        source.copy_to(folder)
        append_pooling(folder / MODEL_FILE, folding)

    key = digest_of([source.digest, folding.model_dump(), file_digest(Path(__file__).with_name("pooling_nodes.py"))])
    return Source(source.location, verified_folder("models", key, fill) / MODEL_FILE, source.external, key)


def declared_tensors(source: Source, subject: str) -> tuple[list[Tensor], list[Tensor]]:
    """Its inputs and its outputs, which decide the folding before the model can be probed."""
    memo = cache_entry("graphs", f"{digest_of([source.digest, 'tensors'])}.json")
    with suppress(OSError, ValueError):
        inputs, outputs = ([Tensor.model_validate(item) for item in role] for role in json.loads(memo.read_bytes()))
        return inputs, outputs
    from tritongen.graph.declared import declared_inputs, declared_outputs
    from tritongen.graph.onnx_file import load_model

    model = load_model(source.path)
    inputs, outputs = ([each.tensor for each in read(model, subject)] for read in (declared_inputs, declared_outputs))
    write_file(memo, json.dumps([[tensor.model_dump() for tensor in role] for role in (inputs, outputs)]))
    return inputs, outputs
