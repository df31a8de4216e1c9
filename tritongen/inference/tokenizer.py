"""Finds the tokenizer that a model was built with."""

from contextlib import suppress
from pathlib import Path

from tritongen.data.samples import TextPreprocess
from tritongen.errors import BadInput, TritongenError
from tritongen.files.digests import file_digest
from tritongen.files.urls import is_url
from tritongen.graph.source import fetched
from tritongen.records.model import FileRef
from tritongen.records.steps import TOKENIZER_FILE
from tritongen.repository.listing import StoredModel
from tritongen.repository.references import find_file


def text_preprocess(model: StoredModel) -> TextPreprocess | None:
    """Return the model's text preprocessing, or None if it neither is a `tokenize` step nor follows one."""
    record = model.record
    if not (record and record.tokenizer and record.tokenization):
        return None
    if path := find_file(record.tokenizer, model.folder) or _copy_of(record.tokenizer, model.folder.parent):
        return TextPreprocess(tokenizer=path, tokenization=record.tokenization)
    message = f"The tokenizer that it was built with, {record.tokenizer.location}, is gone or has changed."
    raise BadInput("tokenizer-missing", model.name, message, "Put it back, or build again.")


def _copy_of(tokenizer: FileRef, repository: Path) -> Path | None:
    """Return a file with the tokenizer's digest: a copy in the repository, or else a download."""
    for path in repository.glob(f"*/*/{TOKENIZER_FILE}"):
        if file_digest(path) == tokenizer.digest:
            return path
    with suppress(TritongenError):
        if is_url(tokenizer.location):
            path = fetched(tokenizer.location, TOKENIZER_FILE)
            return path if file_digest(path) == tokenizer.digest else None
    return None
