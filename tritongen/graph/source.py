"""A model's files on this machine, from a path, a URL or a pretrained model, known by one digest.

A model seen before is recognised without importing ONNX, which is most of an unchanged rebuild's time.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit, urlunsplit

from tritongen.errors import BadInput, Unavailable
from tritongen.files.atomic import copy_file, write_file
from tritongen.files.cache import cache_dir, cache_entry, memo_file, remember
from tritongen.files.digests import digest_of, file_digest
from tritongen.files.text import require_model
from tritongen.files.urls import is_url, redact
from tritongen.files.verified import verified_folder
from tritongen.pretrained.model import is_pretrained, open_pretrained
from tritongen.progress import log
from tritongen.records.interface import GraphEdits

if TYPE_CHECKING:
    import onnx

MODEL_FILE = "model.onnx"


@dataclass(frozen=True)
class Source:
    location: str
    """The path or URL, as the user would recognise it."""
    path: Path
    external: tuple[str, ...]
    digest: str

    @property
    def files(self) -> dict[str, Path]:
        """The graph and its external data, by the names that they have in a copy."""
        return {MODEL_FILE: self.path} | {name: self.path.parent / name for name in self.external}

    def copy_to(self, folder: Path) -> None:
        for name, path in self.files.items():
            copy_file(path, folder / name)


def open_source(location: str, sha256: str | None = None) -> Source:
    if is_pretrained(location):
        model = open_pretrained(location)
        return replace(open_source(str(model.exported / MODEL_FILE), sha256), location=model.location)
    url = location if is_url(location) else None
    shown = redact(location) if url else location
    path = _fetch(url, MODEL_FILE, _download_folder(url), sha256) if url else Path(location)
    require_model(path)
    digest = file_digest(path)
    if sha256 and digest != sha256:
        if url:
            path.unlink()
        message = f"Its SHA-256 is {digest}, not the expected {sha256}."
        raise BadInput("sha256-mismatch", shown, message, "Check the source, or update `sha256`.")
    needed = _external_files(path, digest, shown)
    if MODEL_FILE in needed:
        message = f"Its external data is in a file named {MODEL_FILE}, the name Triton needs for the graph."
        raise BadInput("onnx-invalid", shown, message, "Save the model with another name for its data.")
    if needed:
        from tritongen.graph.onnx_file import check_external_files

        if url:
            for name in needed:
                _fetch(_sibling(location, name), name, path.parent, None)
        check_external_files(path, needed)
        digest = digest_of([digest, {name: file_digest(path.parent / name) for name in needed}])
    return Source(shown, path, tuple(needed), digest)


def cached_copy(source: Source, key: str, edit: Callable[["onnx.ModelProto"], object]) -> Source:
    """Return a cached copy that `edit` has changed. `key` stands for the result, and becomes its digest."""

    def fill(folder: Path) -> None:
        from tritongen.graph.onnx_file import editing

        source.copy_to(folder)
        with editing(folder / MODEL_FILE) as model:
            edit(model)

    return Source(source.location, verified_folder("models", key, fill) / MODEL_FILE, source.external, key)


def edited(source: Source, edits: GraphEdits) -> Source:
    """Return a cached copy with `edits` made, or `source` itself where there are none.

    This is also the reference of a validation, so it leaves out `widened`, which must change no answer.
    """
    edits = edits.updated(widened=())
    if edits == GraphEdits():
        return source

    def edit(model: "onnx.ModelProto") -> None:
        from tritongen.graph.declared import redeclare
        from tritongen.graph.rewrites import give_axes

        give_axes(model, edits.squeeze_axes)
        redeclare(model, edits)

    # Stored recipes hold this key, so newer fields count only where they are used.
    stated = edits.model_dump(include={"ir_version", "shapes"}) | edits.model_dump(exclude_defaults=True)
    key = digest_of([source.digest, stated])
    return cached_copy(source, key, edit)


def widened(source: Source, nodes: Sequence[str]) -> Source:
    """Return a cached copy in which these nodes run in a wider type, or `source` itself where there are none."""
    if not nodes:
        return source

    def edit(model: "onnx.ModelProto") -> None:
        from tritongen.graph.rewrites import widen

        widen(model, source.path, nodes)

    key = digest_of([source.digest, "widened", list(nodes)])
    return cached_copy(source, key, edit)


def fetched(url: str, name: str) -> Path:
    """Return a cached download of a file that goes with a model."""
    return _fetch(url, name, _download_folder(url), None)


def _external_files(path: Path, digest: str, shown: str) -> dict[str, int]:
    memo = memo_file("graphs", f"{digest}.json")
    with suppress(OSError, ValueError):
        return dict(json.loads(memo.read_text()))
    from tritongen.graph.onnx_file import external_files, load_model

    try:
        needed = external_files(load_model(path), shown)
    except BadInput as error:
        if not is_url(shown):
            raise
        path.unlink()  # Otherwise a bad download would be served from the cache for ever.
        raise BadInput(error.finding.code, shown, error.finding.message, error.finding.remedy) from error
    remember(memo, json.dumps(needed))
    return needed


def _download_folder(url: str) -> Path:
    return cache_dir("downloads", cache_entry("downloads", digest_of(url)[:32]).name)


def _sibling(url: str, name: str) -> str:
    parts = urlsplit(url)
    return urlunsplit(parts._replace(path=f"{parts.path.rpartition('/')[0]}/{quote(name)}"))


def _fetch(url: str, name: str, folder: Path, sha256: str | None) -> Path:
    """Download a file. A pinned one is never fetched twice; any other is revalidated, if the server gave an ETag."""
    from filelock import FileLock

    from tritongen.files.download import download

    path, tag = folder / name, folder.with_name(f"{folder.name}.{digest_of(name)[:8]}.etag")
    with FileLock(f"{folder}.lock"):
        etag = tag.read_text() if tag.exists() and path.exists() and not sha256 else None
        if path.exists() and (file_digest(path) == sha256 if sha256 else not etag):
            return path
        try:
            write_file(tag, download(url, path, etag) or "")
        except Unavailable:
            if not etag:
                raise
            log.warning("%s cannot be reached; using the copy downloaded earlier.", redact(url))
    return path
