"""One model folder under lint, and how a rule reports on it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tritongen import pbtxt
from tritongen.findings import Finding, Severity
from tritongen.linting.outline import Entry, FieldPath, outline
from tritongen.linting.root_causes import Place, Report
from tritongen.linting.rules import RULES
from tritongen.records.model import ModelRecord
from tritongen.targets.backends import ENSEMBLE, BackendTraits, backend
from tritongen.targets.releases import TritonRelease


@dataclass(frozen=True)
class Target:
    release: TritonRelease | None = None
    archs: tuple[str, ...] = ()
    autocomplete: bool = True
    is_from_record: bool = False
    """Whether the Triton release comes from the model's record, and not from the command."""


class Edit(NamedTuple):
    code: str
    start: int
    end: int
    text: str


@dataclass
class LintedModel:
    folder: Path
    target: Target
    text: str = ""
    config: pbtxt.Config = field(default_factory=pbtxt.Config)
    """Rules complete it as Triton would, so that ensembles see what would be served."""
    is_parsed: bool = False
    """False if config.pbtxt cannot be read. `config` is then empty."""
    record: ModelRecord | None = None
    versions: list[int] = field(default_factory=list)
    """The versions that Triton would load."""
    tensors_known: bool = True
    """False where autocomplete would add or change tensors in a way that lint cannot foresee."""
    reports: list[Report] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    unchecked: set[tuple[str, str]] = field(default_factory=set)
    """Each field of the target release that a rule needed and that is unknown, with what the rule would check."""

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def findings(self) -> list[Finding]:
        return [report.finding for report in self.reports]

    @property
    def config_path(self) -> Path:
        return self.folder / "config.pbtxt"

    @property
    def traits(self) -> BackendTraits:
        """The traits of the backend that the config names, as far as the config has been completed."""
        return backend(self.config.backend)

    @property
    def is_ensemble(self) -> bool:
        return bool(self.config.platform == ENSEMBLE.platform)

    @property
    def may_use_gpu(self) -> bool:
        groups = self.config.instance_group
        return not groups or any(group.kind in (group.KIND_GPU, group.KIND_AUTO) for group in groups)

    @cached_property
    def outline(self) -> Entry:
        return outline(self.text)

    def release_value(self, part: str, checked: str) -> Any:
        """Return a field of the target release. If it is unknown, note that the model's `checked` went unchecked."""
        if self.target.release is None:
            return None
        value = getattr(self.target.release, part)
        if value is None:
            self.unchecked.add((part, checked))
        return value

    def has_error(self, *codes: str) -> bool:
        return any(f.severity == "error" and (not codes or f.code in codes) for f in self.findings)

    def place(self, *path: str | int) -> Place:
        return (self.name, *path)

    def file_place(self, file: Path) -> Place:
        return (self.name, *Path(os.path.relpath(file, self.folder)).parts)

    @property
    def backend_choice(self) -> list[Place]:
        """The places that decide which backend serves the model."""
        return [self.place("backend"), self.place("platform")]

    @property
    def whether_it_batches(self) -> Place:
        """The place that says whether the model batches.

        It differs from that of `max_batch_size`, since a size that is only too large leaves the shapes as they are.
        """
        return self.place("batching")

    def tensor_names(self, role: str) -> list[Place]:
        """Return the places that say which inputs, or which outputs, the config has."""
        count = len(getattr(self.config, role))
        return [self.unlisted(role), *(self.place(role, index, "name") for index in range(count))]

    def unlisted(self, role: str) -> Place:
        """Return the place of the inputs, or the outputs, that the config should list and does not."""
        return self.place(role, "unlisted")

    def map_entry(self, at: FieldPath, key: object) -> FieldPath:
        """Return the path of a map's entry, which has no index in the parsed config."""
        for index, entry in enumerate(self.outline.find(at[:-1])[0].named(str(at[-1]))):
            if any(self.text[k.value_start : k.end].strip("\"'") == str(key) for k in entry.named("key")):
                return (*at, index)
        return at

    def report(
        self,
        code: str,
        message: str,
        remedy: str,
        at: FieldPath = (),
        *,
        value: str | None = None,
        safe: bool = False,
        file: Path | None = None,
        certain: bool = True,
        about: Place | None = None,
        relies_on: Sequence[Place] = (),
    ) -> None:
        """Add a finding about the config's field `at`, or about `file`.

        `value` is what the field should be; if that is `safe`, `--fix` writes it. `about` and `relies_on` are for
        `root_causes`. If `at` ends in a field's name, the finding is about that field.
        """
        if about is None and at and isinstance(at[-1], str):
            about = self.place(*at)
        entry, is_exact = self.outline.find(at) if self.text and not file else (None, False)
        edit = Edit(code, entry.value_start, entry.end, value) if entry and is_exact and value is not None else None
        offset = None
        if entry:
            offset = entry.value_start if at and isinstance(at[-1], int) else entry.start
        self.report_at(
            code, message, remedy, offset, edit, safe=safe, file=file, certain=certain, about=about, relies_on=relies_on
        )

    def report_at(
        self,
        code: str,
        message: str,
        remedy: str,
        offset: int | None,
        edit: Edit | None = None,
        *,
        safe: bool = False,
        file: Path | None = None,
        certain: bool = True,
        about: Place | None = None,
        relies_on: Sequence[Place] = (),
    ) -> None:
        """Add a finding at an offset in the config's text. A finding that is not `certain` is only a warning."""
        severity: Severity = RULES[code].severity if certain else "warning"
        line = column = fix = None
        if offset is not None:
            line, column = self.text.count("\n", 0, offset) + 1, offset - self.text.rfind("\n", 0, offset)
        if edit:
            before, after = self.text[: edit.start].rpartition("\n")[2], self.text[edit.end :].partition("\n")[0]
            fix = (before + edit.text + after).strip()
        path = file or (self.config_path if self.text else self.folder)
        finding = Finding(code, severity, self.name, message, remedy, str(path), line, column, fix)
        if all(report.finding != finding for report in self.reports):
            self.reports.append(Report(finding, about, relies_on))
            if edit and safe:
                self.edits.append(edit)


def listed(sizes: Sequence[int]) -> str:
    """Format sizes as a config writes them."""
    return f"[ {', '.join(map(str, sizes))} ]" if sizes else "[ ]"
