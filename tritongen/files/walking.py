"""The files under a folder, with those behind links."""

from collections.abc import Iterator
from pathlib import Path

from tritongen.errors import BadInput


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield all that is not a folder, broken links too. A link back to a folder `above` it is not followed."""
    above = (*above, folder.resolve())
    try:
        entries = list(folder.iterdir())
        folders = {entry for entry in entries if entry.is_dir()}
    except OSError as error:
        message = f"It cannot be read: {error.strerror}."
        raise BadInput("file-unreadable", folder, message, "Check its permissions.") from error
    for entry in entries:
        if entry not in folders:
            yield entry
        elif not any(visited.is_relative_to(entry.resolve()) for visited in above):
            yield from files_under(entry, above)
