"""Records where the inputs of a build are, and finds them again."""

import os
from contextlib import suppress
from pathlib import Path

from tritongen.errors import TritongenError
from tritongen.files.cache import memo_file, remember
from tritongen.files.digests import path_digest
from tritongen.files.urls import is_on_hub, is_remote
from tritongen.graph.source import Source, open_source
from tritongen.pretrained.description import SHIPPED
from tritongen.pretrained.model import is_pretrained
from tritongen.records.model import FileRef


def refer(location: str, path: Path, digest: str, folder: Path) -> FileRef:
    """Return a reference to an input of the build.

    The path is relative, so that a checkout can move. The cache remembers the full path, so that a repository can too.
    """
    if is_pretrained(location) and not is_on_hub(location):
        path = Path(location)  # Refer to the saved folder, since its export can be made again.
    remember(memo_file("locations", digest), os.fsencode(path.absolute()))
    if not is_remote(location):
        location = os.path.relpath(path.parent.resolve() / path.name, folder.resolve())
    return FileRef(location=location, digest=digest)


def refer_to_file(path: Path, folder: Path) -> FileRef:
    return refer(str(path), path, path_digest(path), folder)


def moved(reference: FileRef, old_folder: Path, new_folder: Path) -> FileRef:
    if is_remote(reference.location):
        return reference
    target = os.path.normpath(old_folder.resolve() / reference.location)
    return FileRef(location=os.path.relpath(target, new_folder.resolve()), digest=reference.digest)


def find_source(reference: FileRef, folder: Path, *also: Path, download: bool = True) -> Source | None:
    places = [
        str(path) for path in (*places_of(reference, folder), *also) if path.is_file() or is_pretrained(str(path))
    ]
    if download and is_remote(reference.location):
        places.append(reference.location)
    for place in places:
        with suppress(TritongenError):
            if (source := open_source(place)).digest == reference.digest:
                return source
    return None


def find_file(reference: FileRef, folder: Path) -> Path | None:
    return next(
        (path for path in places_of(reference, folder) if path.exists() and path_digest(path) == reference.digest), None
    )


def places_of(reference: FileRef, folder: Path) -> list[Path]:
    paths = [] if is_remote(reference.location) else [Path(os.path.normpath(folder.resolve() / reference.location))]
    with suppress(OSError):
        paths.append(Path(os.fsdecode(memo_file("locations", reference.digest).read_bytes())))
    # The samples that tritongen ships are wherever it is installed.
    return paths + [path for path in SHIPPED.values() if reference.location.endswith("/".join(path.parts[-3:]))]
