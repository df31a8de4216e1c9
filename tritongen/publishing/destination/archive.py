"""Where an object store keeps a model's history and its old versions. Triton downloads all of a model's own folder."""

from dataclasses import dataclass
from urllib.parse import quote, unquote

from tritongen.files.stores import FileStore, Listing

ROOT_FILES = "tritongen.history."


@dataclass(frozen=True)
class Archive:
    """The prefix `PREFIX.history` or, where the destination is a whole bucket, files in its root."""

    store: FileStore
    is_flat: bool

    @classmethod
    def of(cls, place: FileStore) -> "Archive | None":
        """Return None for a folder, of which Triton reads only what it serves."""
        if place.is_local:
            return None
        return cls(place.beside(".history"), is_flat=False) if "/" in place.root else cls(place, is_flat=True)

    def key(self, name: str, key: str) -> str:
        return ROOT_FILES + quote(f"{name}/{key}", safe="") if self.is_flat else f"{name}/{key}"

    def listing(self) -> dict[str, Listing]:
        """Return the files of each model."""
        files = self.store.listing("")
        if self.is_flat:
            archived = {key: file for key, file in files.items() if key.startswith(ROOT_FILES)}
            files = {unquote(key.removeprefix(ROOT_FILES)): file for key, file in archived.items()}
        models: dict[str, Listing] = {}
        for path, file in files.items():
            name, _, key = path.partition("/")
            models.setdefault(name, {})[key] = file
        return models
