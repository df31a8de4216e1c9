"""One model folder under lint, and how a rule reports on it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tritongen import pbtxt
from tritongen.findings import Finding, Severity
from tritongen.linting.outline import Entry, FieldPath, outline
from tritongen.linting.rules import RULES
from tritongen.records.model import ModelRecord
from tritongen.targets.backends import ENSEMBLE, BackendTraits, backend
from tritongen.targets.releases import Release


@dataclass(frozen=True)
class Target:
    release: Release | None = None
    archs: tuple[str, ...] = ()
    autocomplete: bool = True
    is_from_record: bool = False
    """Did the model's record name the release, and not the command?"""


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
    config: pbtxt.Config = None
    """None if it does not parse. Rules complete it as Triton would, so that ensembles see what would be served."""
    record: ModelRecord | None = None
    versions: list[int] = field(default_factory=list)
    """The versions that Triton would load."""
    tensors_known: bool = True
    """False where autocomplete would add or change tensors in a way that lint cannot foresee."""
    findings: list[Finding] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def config_path(self) -> Path:
        return self.folder / "config.pbtxt"

    @property
    def traits(self) -> BackendTraits:
        """Those of the backend that the config names, as far as it has been completed."""
        return backend(self.config.backend)

    @property
    def is_ensemble(self) -> bool:
        return bool(self.config.platform == ENSEMBLE.platform)

    @cached_property
    def outline(self) -> Entry:
        return outline(self.text)

    def has_error(self, *codes: str) -> bool:
        return any(f.severity == "error" and (not codes or f.code in codes) for f in self.findings)

    def map_entry(self, at: FieldPath, key: object) -> FieldPath:
        """The path of a map's entry, which has no index in the parsed config."""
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
    ) -> None:
        """`value` is what the field at `at` should be. If that is `safe`, `--fix` writes it."""
        entry, is_exact = self.outline.find(at) if self.text and not file else (None, False)
        edit = Edit(code, entry.value_start, entry.end, value) if entry and is_exact and value is not None else None
        offset = (entry.value_start if isinstance((at or "_")[-1], int) else entry.start) if entry else None
        self.report_at(code, message, remedy, offset, edit, safe=safe, file=file, certain=certain)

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
    ) -> None:
        severity: Severity = RULES[code].severity if certain else "warning"
        line = column = fix = None
        if offset is not None:
            line, column = self.text.count("\n", 0, offset) + 1, offset - self.text.rfind("\n", 0, offset)
        if edit:
            before, after = self.text[: edit.start].rpartition("\n")[2], self.text[edit.end :].partition("\n")[0]
            fix = (before + edit.text + after).strip()
        path = file or (self.config_path if self.text else self.folder)
        finding = Finding(code, severity, self.name, message, remedy, str(path), line, column, fix)
        if finding not in self.findings:
            self.findings.append(finding)
            self.edits += [edit] if edit and safe else []


def listed(sizes: Sequence[int]) -> str:
    """Sizes as a config writes them."""
    return f"[ {', '.join(map(str, sizes))} ]" if sizes else "[ ]"
