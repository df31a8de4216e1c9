"""Copies of a model that take and give smaller tensors than its source. A cached one imports no ONNX."""

from collections.abc import Sequence
from pathlib import Path

from tritongen.files.digests import digest_of, file_digest
from tritongen.graph.source import Source, cached_copy
from tritongen.records.interface import ClientTypes

_EDITS = Path(__file__).with_name("client_nodes.py")


def retyped(source: Source, types: ClientTypes | None) -> Source:
    """It is made after any conversion, so that calibration and the reference both see the source's own types."""
    if types is None:
        return source

    def edit(path: Path) -> None:
        from tritongen.graph.client_nodes import add_casts

        add_casts(path, types)

    return cached_copy(source, digest_of([source.digest, types.model_dump(), file_digest(_EDITS)]), edit)


def with_outputs(source: Source, names: Sequence[str], *, prunes: bool) -> Source:
    """Without `prunes`, every node stays, as befits a reference. Without names, it is `source` itself."""
    if not names:
        return source

    def edit(path: Path) -> None:
        from tritongen.graph.client_nodes import keep_outputs

        keep_outputs(path, names, source.location, prunes=prunes)

    return cached_copy(source, digest_of([source.digest, "outputs", sorted(names), prunes, file_digest(_EDITS)]), edit)
