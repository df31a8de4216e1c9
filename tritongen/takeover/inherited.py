"""What tritongen knows of a model that it did not build: a digest of its folder, and a record made from its config."""

from collections.abc import Callable, Iterable
from pathlib import Path

from tritongen import pbtxt
from tritongen.files.digests import digest_of, file_digest
from tritongen.records.interface import Profile
from tritongen.records.model import MODEL_RECORD, TakenOverRecord
from tritongen.repository.config import config_interface


def folder_digest(names: Iterable[str], digest: Callable[[str], str | None]) -> str:
    """Return a digest that is the same for every copy of a model's folder, so without hidden files and caches."""
    return digest_of({name: digest(name) for name in sorted(names) if _counts(name)})


def local_folder_digest(folder: Path) -> str:
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return folder_digest(names, lambda name: file_digest(folder / name))


def _counts(name: str) -> bool:
    return not any(part.startswith((".", "__pycache__")) or part == MODEL_RECORD for part in name.split("/"))


def declared_record(name: str, version: int, backend: str, config: pbtxt.Config, shapes: Profile) -> TakenOverRecord:
    return TakenOverRecord(
        name=name,
        model=name,
        version=version,
        backend=backend,
        interface=config_interface(config, shapes, "as its own config says"),
        recipe=digest_of(pbtxt.to_mapping(config)),
    )
