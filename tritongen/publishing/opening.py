"""A repository that a command reads, whether it is a folder or lies in an object store."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from tritongen.files.stores import FileStore
from tritongen.findings import listed
from tritongen.options import StrPath
from tritongen.publishing.destination.local_copy import local_copy
from tritongen.publishing.destination.reading import Destination, read_destination
from tritongen.publishing.going_live import existing_destination
from tritongen.records.code import named_code
from tritongen.records.model import HISTORY
from tritongen.records.results import Results
from tritongen.verdict.outcome import Outcome


def is_in_store(location: StrPath) -> bool:
    return "://" in os.fspath(location)


@dataclass(frozen=True)
class ReadRepository:
    folder: Path
    """The repository itself, or a copy of what is live, which must not be changed."""
    place: FileStore | None = None
    """The destination that `folder` is a copy of."""
    models: Destination = field(default_factory=dict)

    @property
    def name(self) -> str:
        """A name for the files and the objects that are made from it."""
        if self.place is None:
            return self.folder.resolve().name
        return re.sub(r"[^\w.-]+", "_", self.place.root.rpartition("/")[2])

    def code_not_run(self, name: str | None) -> Iterator[Outcome]:
        """Yield an outcome for each live model whose record names Python code, which a destination may not run."""
        is_published_folder = self.place is None and any(self.folder.glob(f"*/{HISTORY}"))
        models = read_destination(FileStore(str(self.folder))) if is_published_folder else self.models
        for model in models.values():
            if name in (None, model.name) and model.live and (functions := named_code(model.live.record)):
                message = f"Its record names code, which is never run from a destination: {listed(functions)}."
                remedy = "For those samples and metrics, validate the repository that it was published from."
                yield Outcome("not run", model.name, message, "recorded-code-not-run", remedy)

    def shown(self, results: Results) -> Results:
        """Return the results with the destination's name in the place of the copy's."""
        if self.place is None:
            return results
        copy = str(self.folder)
        name = self.place.shown.rstrip("/")
        findings = [
            replace(
                finding,
                subject=finding.subject.replace(copy, name),
                file=finding.file and finding.file.replace(copy, name),
            )
            for finding in results.findings
        ]
        return results.updated(repository=results.repository and name, findings=tuple(findings))


def read_repository(location: StrPath) -> ReadRepository:
    return read_live(FileStore(os.fspath(location))) if is_in_store(location) else ReadRepository(Path(location))


def read_live(place: FileStore) -> ReadRepository:
    models = existing_destination(place)
    return ReadRepository(local_copy(list(models.values())), place, models)
