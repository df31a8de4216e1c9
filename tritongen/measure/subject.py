"""A model under test, with its reference and its samples. The repository need not be one that tritongen wrote."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tritongen.data.samples import Samples
from tritongen.errors import BadInput
from tritongen.files.digests import file_digest
from tritongen.graph.question import Question, interface_of
from tritongen.graph.session import Session
from tritongen.graph.source import Source, edited, open_source
from tritongen.records.checks import Bench
from tritongen.records.interface import Interface
from tritongen.records.model import FileRef
from tritongen.repository.listing import StoredModel
from tritongen.repository.references import find_file, find_source
from tritongen.spec.matrix import layered
from tritongen.spec.schema import Settings


@dataclass(frozen=True)
class Subject:
    stored: StoredModel
    given: Settings
    """Options of this command, which win over the record's."""
    reference_location: str | None = None
    results: Path | None = None

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def version(self) -> str:
        return str(self.stored.record.version) if self.stored.record else ""

    @cached_property
    def settings(self) -> Settings:
        record = self.stored.record
        keys = ("tolerance", "concurrency", "metrics", "max_drop", "preprocess", "bench")
        kept: dict[str, Any] = {key: getattr(record, key) for key in keys} if record else {}
        if record:  # A record holds every default too; only what differs from them was chosen.
            kept["bench"] = Bench(**record.bench.model_dump(exclude_defaults=True))
        named = [self.stored.folder / each.label_filename for each in self.stored.config.output if each.label_filename]
        kept["labels"] = next((p for p in named if p.resolve().is_relative_to(self.stored.folder.resolve())), None)
        return layered(Settings, Settings.model_construct(None, **kept), self.given)

    @cached_property
    def source(self) -> Source | None:
        """The ONNX model that the answers should agree with."""
        record, stored = self.stored.record, self.stored
        if self.reference_location:
            source = open_source(self.reference_location)
        elif record is None or record.source is None:
            return open_source(str(stored.onnx_file)) if stored.backend == "onnxruntime" else None
        else:
            source = self.original
        return edited(source, record.interface.edits) if record else source

    @property
    def original(self) -> Source:
        """The file that the record names."""
        stored = self.stored
        assert stored.record and stored.record.source
        if found := find_source(stored.record.source, stored.folder, stored.onnx_file):
            return found
        message = f"The model that it was built from, {stored.record.source.location}, is gone or has changed."
        raise BadInput("reference-missing", self.name, message, "Give it with --reference MODEL.onnx, or build again.")

    @cached_property
    def reference(self) -> Session | None:
        basic = self.interface is not None and self.interface.precision == "fp8"
        return Session(self.source.path, self.source.location, basic=basic) if self.source else None

    @cached_property
    def data(self) -> Samples | None:
        record, path = self.stored.record, self.given.data
        if path is None and record and record.data:
            path = self._found(record.data, "--data")
            path = path.with_name(f"{path.name}:{record.data_function}") if record.data_function else path
        return Samples(path, self.settings.preprocess) if path else None

    @cached_property
    def targets(self) -> Path | None:
        """The record's belong to the record's samples, not to others."""
        record = self.stored.record
        if self.given.targets or self.given.data or not record or not record.targets:
            return self.given.targets
        return self._found(record.targets, "--targets")

    def _found(self, reference: FileRef, option: str) -> Path:
        if found := find_file(reference, self.stored.folder):
            return found
        message = f"What it was built with, {reference.location}, is gone or has changed."
        raise BadInput("data-missing", self.name, message, f"Give it with {option}, or build again.")

    @cached_property
    def interface(self) -> Interface | None:
        """None for a model with no ONNX file, about which only the server can tell."""
        if self.stored.record and self.stored.record.source:
            return self.stored.record.interface
        if self.source is None:
            return None
        return interface_of(
            self.source, Question(self.name, self.given.stated_profiles, max_batch_size=0, data=self.data)
        )

    def artifact_digest(self, arch: str | None) -> str | None:
        """Of the file as it is now, which may not be what was built."""
        plans = self.stored.record.plans if self.stored.record else ()
        files = [self.stored.version_folder / plan.file for plan in plans if plan.arch == arch]
        path = files[0] if files else self.stored.onnx_file
        return file_digest(path) if path.is_file() else None
