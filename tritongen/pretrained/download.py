"""Downloads from the Hugging Face Hub. `huggingface_hub` supplies the token, the cache and offline mode."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tritongen import progress
from tritongen.errors import BadInput, TritongenError, Unavailable
from tritongen.files.digests import file_digest
from tritongen.files.urls import HUB_SCHEME, redact, without_credentials

_TOKEN = "set HF_TOKEN or run `hf auth login`"


@dataclass(frozen=True)
class Snapshot:
    name: str
    folder: Path
    """The snapshot's folder, named after its commit. It may also hold files that other programs downloaded."""

    @property
    def pinned(self) -> str:
        return f"{HUB_SCHEME}{self.name}@{self.folder.name}"

    def url_of(self, file: str) -> str:
        from huggingface_hub import hf_hub_url

        return redact(hf_hub_url(self.name, file, revision=self.folder.name))


def download(source: str, patterns: Sequence[str]) -> Snapshot:
    """Download the files of `[hf://]NAME[@REVISION]` that match a pattern."""
    import huggingface_hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    name, _, revision = source.removeprefix(HUB_SCHEME).partition("@")
    disable_progress_bars()
    try:
        with progress.step(f"Fetching {name} from the Hub"):
            commit = _commit_of(name, revision or None)
            folder = huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=list(patterns))
    except Exception as error:  # Its transports raise types of their own, which differ between its versions.
        raise _explained(source, error) from error
    for pattern in patterns:
        for file in Path(folder).glob(pattern):
            _check_content(source, file)
    return Snapshot(name, Path(folder))


def _commit_of(name: str, revision: str | None) -> str | None:
    """Find the commit by fetching config.json, as Transformers does. A mirror may list a newer one than it holds."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    except errors.EntryNotFoundError:  # It has no such file, or cannot be reached; the download tells which.
        return revision


def _check_content(source: str, file: Path) -> None:
    """Check a large file against the SHA-256 that its blob is named after. The library checks only the size."""
    if not file.is_symlink():
        return
    blob = file.parent / os.readlink(file)
    if re.fullmatch("[0-9a-f]{64}", blob.name) and file_digest(file) != blob.name:
        for path in (file.resolve(), blob, file):
            path.unlink(missing_ok=True)
        message = f"The download of {file.name} is damaged: its SHA-256 is not the one that the Hub lists."
        raise Unavailable("download-failed", source, message, "It was removed. Try again.")


def _explained(source: str, error: Exception) -> TritongenError:
    from huggingface_hub import errors

    for cause in (error, error.__cause__):
        if isinstance(cause, errors.GatedRepoError):
            remedy = f"Accept its terms on its page on the Hub, and {_TOKEN}."
            return BadInput("download-refused", source, "This model is gated, and you have no access.", remedy)
        if isinstance(cause, errors.RevisionNotFoundError):
            remedy = "After @, give a branch, a tag or a commit."
            return BadInput("download-refused", source, "The model has no such revision.", remedy)
        if isinstance(cause, errors.HFValidationError):
            remedy = f"Write {HUB_SCHEME}ORG/NAME or {HUB_SCHEME}ORG/NAME@REVISION."
            return BadInput("download-refused", source, "This is not the name of a model.", remedy)
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
            message = f"The Hub has no such model, or does not give it to you (HTTP {cause.response.status_code})."
            return BadInput("download-refused", source, message, f"Check the name. For a private model, {_TOKEN}.")
        if isinstance(cause, errors.OfflineModeIsEnabled):
            message = "HF_HUB_OFFLINE is set, and the model is not in the Hub's cache."
            return Unavailable("download-failed", source, message, "Run once without it, or give a saved folder.")
    reason = without_credentials(str(error.__cause__ or error)).strip().partition("\n")[0].rstrip(".")
    message = f"It could not be downloaded from the Hub, and is not in the cache: {reason:.300}."
    return Unavailable("download-failed", source, message, "Check the network and try again, or give a saved folder.")
