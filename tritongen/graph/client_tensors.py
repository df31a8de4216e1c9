"""Copies of a model that take and give smaller tensors than its source. A cached one imports no ONNX."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tritongen.files.digests import digest_of, file_digest
from tritongen.graph.source import Source, cached_copy
from tritongen.records.interface import ClientTypes

if TYPE_CHECKING:
    import onnx

_EDITS = Path(__file__).with_name("client_nodes.py")


def retyped(source: Source, types: ClientTypes | None) -> Source:
    """Return a copy with the clients' types. It follows any conversion, so calibration sees the source's types."""
    if types is None:
        return source

    def edit(model: "onnx.ModelProto") -> None:
        from tritongen.graph.client_nodes import add_casts

        add_casts(model, types)

    return cached_copy(source, digest_of([source.digest, types.model_dump(), file_digest(_EDITS)]), edit)


def with_outputs(source: Source, names: Sequence[str], *, prunes: bool) -> Source:
    """Return a copy with only these outputs, if any are named. Without `prunes`, as in a reference, all nodes stay."""
    if not names:
        return source

    def edit(model: "onnx.ModelProto") -> None:
        from tritongen.graph.client_nodes import keep_outputs

        keep_outputs(model, names, source.location, prunes=prunes)

    return cached_copy(source, digest_of([source.digest, "outputs", sorted(names), prunes, file_digest(_EDITS)]), edit)
