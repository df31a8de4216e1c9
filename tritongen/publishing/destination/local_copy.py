"""What is live at a destination as a repository on this machine, kept in the cache until the destination changes."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tritongen import pbtxt, progress
from tritongen.errors import BadInput
from tritongen.files.cache import cached_folder
from tritongen.files.digests import digest_of
from tritongen.publishing.destination.copies import download
from tritongen.publishing.destination.reading import Published
from tritongen.records.code import named_code, without_code
from tritongen.records.model import MODEL_RECORD, ModelRecord


def local_copy(models: Sequence[Published]) -> Path:
    """Return a cached copy of the models. One that tritongen published has only its live release."""
    states = [
        [model.where(), dict(model.sizes), dict(model.times), model.live and model.live.number, _config_of(model)]
        for model in models
    ]

    def fill(repository: Path) -> None:
        for model in models:
            with progress.step(f"Fetching {model.name}"):
                _copy(model, repository)

    return cached_folder("destinations", digest_of(states), fill)


def _config_of(model: Published) -> object:
    """Return the config for the cache key. A store's times are whole seconds, so they alone could miss an edit."""
    return None if model.config is None else pbtxt.to_mapping(model.config)


def _copy(model: Published, repository: Path) -> None:
    folder = repository / model.name
    live = model.live if model.served else None
    for key in model.sizes:
        if {"", ".."} & set(key.split("/")):
            raise BadInput("path-unusable", model.where(key), "No file can have this name.", "Remove it there.")
    versions = live.versions if live else model.folders
    for inner in ("", *map(str, versions)):
        (folder / inner).mkdir(exist_ok=True)
    records = [key for version in versions if (key := f"{version}/{MODEL_RECORD}") in model.sizes]
    for key in records if live else model.sizes:
        model.fetch(key, folder / key)
    if live:
        download(model, live, repository)
    for key in (MODEL_RECORD, *records):
        if (folder / key).is_file():
            with suppress(BadInput):  # Whatever needs a damaged record reports it.
                if named_code(record := ModelRecord.load(folder / key)):
                    (folder / key).write_text(without_code(record).to_json(), encoding="utf-8")
