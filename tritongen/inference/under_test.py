"""A model under test, with its reference and its samples. The repository need not be one that tritongen wrote."""

import os
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from tritongen import pbtxt
from tritongen.data.arrays import Feed
from tritongen.data.dataset import Dataset
from tritongen.data.labels import read_class_names
from tritongen.data.samples import SampleCheck, Samples
from tritongen.errors import BadInput
from tritongen.files.digests import file_digest
from tritongen.graph.client_tensors import with_outputs
from tritongen.graph.interfaces import ProbeRequest, interface_of
from tritongen.graph.reference import Reference
from tritongen.graph.source import Source, edited, open_source
from tritongen.graph.stepping import Stepper
from tritongen.inference.ragged import is_ragged, run_alone
from tritongen.inference.tokenizer import text_preprocess
from tritongen.options import Options
from tritongen.precisions import PRECISIONS
from tritongen.records.interface import Interface, Tensor
from tritongen.records.model import FileRef, OnnxRecord, source_digest_of
from tritongen.records.sequencing import Mark, Sequencing
from tritongen.repository.config import config_tensors
from tritongen.repository.listing import StoredModel
from tritongen.repository.recorded_settings import settings_of
from tritongen.repository.references import find_file, find_source
from tritongen.repository.sequence_batching import sequencing_of_config
from tritongen.spec.matrix import layered
from tritongen.spec.schema import Settings
from tritongen.steps.folding import folded

Answering = Callable[[Feed, Mark | None], Feed]
"""Answers what a client sends. The mark places the request in its sequence, if the model takes sequences."""


@dataclass(frozen=True)
class ModelUnderTest:
    stored: StoredModel
    given_settings: Settings
    """Options of this command, which win over the record's."""
    options: Options = field(default_factory=Options)
    """The command's options, for those that are no key of the spec."""
    results: Path | None = None

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def version(self) -> str:
        """The version that requests name. For someone else's model it is empty, the default, unless one was chosen."""
        return str(self.stored.version) if self.stored.record or self.stored.chosen_version is not None else ""

    @property
    def title(self) -> str:
        return self.name if self.stored.chosen_version is None else f"{self.name} version {self.version}"

    def at(self, version: int) -> "ModelUnderTest":
        stored = self.stored.at(version)
        if stored.record is not self.stored.record and not _has_its_inputs(stored):
            stored = replace(stored, record=self.stored.record)
        return replace(self, stored=stored)

    def step(self, name: str, version: int) -> "ModelUnderTest | None":
        """Return one of its steps, at any depth. None if the repository does not have that model."""
        member = next((member for member in self.stored.members if member.name == name), None)
        if member is None:
            return None
        options = Options(keep_samples=self.samples_folder)
        step = ModelUnderTest(member, Settings(), options, self.results).at(member.for_step(version).version)
        if step.stored.is_unknown_older_version:  # As in someone else's repository, its own file is all there is.
            return replace(step, stored=replace(step.stored, record=None))
        return step

    @property
    def reference_location(self) -> str | None:
        reference = self.options.get("reference")
        return os.fspath(reference) if reference else None

    @property
    def samples_folder(self) -> Path | None:
        """Where the user asked to keep what gives their samples away. The results folder holds none of that."""
        folder = self.options.get("keep_samples")
        return Path(folder) if folder else None

    @cached_property
    def settings(self) -> Settings:
        recorded = settings_of(self.stored.record) if self.stored.record else Settings()
        return layered(Settings, recorded, self.given_settings)

    @cached_property
    def class_names(self) -> dict[str, list[str]]:
        return _class_names(self.stored, {member.name: member for member in self.stored.members})

    @cached_property
    def source(self) -> Source | None:
        """The ONNX model that the answers should agree with."""
        stored, record = self.stored, self.stored.onnx_record
        if self.reference_location:
            source = open_source(self.reference_location)
        elif record is None and stored.record:
            return self._served_source()
        elif record is None:
            return open_source(str(stored.onnx_file)) if stored.traits.serves == "onnx" else None
        elif record.reference:
            source = self.recorded_reference
        elif record.interface.obstacle:
            return None
        else:
            source = self.original
        return self.as_built(source)

    def as_built(self, source: Source) -> Source:
        """Return the model with the steps that were folded into it, and with its declarations corrected."""
        record = self.stored.onnx_record
        if record is None:
            return source
        return edited(
            with_outputs(folded(source, record.folding), record.outputs, prunes=False), record.interface.edits
        )

    def _served_source(self) -> Source | None:
        """Return the served ONNX file as the reference, if it can be probed with this command's samples."""
        with suppress(BadInput):
            if self.stored.traits.serves == "onnx":
                source = open_source(str(self.stored.onnx_file))
                if not is_ragged(self.stored.config):
                    self._probed(source)
                return source
        return None

    def _probed(self, source: Source) -> Interface:
        profiles, sequencing = self.given_settings.stated_profiles, self.sequencing
        request = ProbeRequest(self.name, profiles, max_batch_size=0, data=self.data, sequencing=sequencing)
        return interface_of(source, request)

    @property
    def original(self) -> Source:
        """The source model that the record names."""
        stored, record = self.stored, self.stored.onnx_record
        assert record
        if source := find_source(record.source, stored.folder, stored.onnx_file):
            return source
        message = f"The model that it was built from, {record.source.location}, is gone or has changed."
        raise BadInput("reference-missing", self.name, message, "Give it with --reference MODEL.onnx, or build again.")

    @property
    def recorded_reference(self) -> Source:
        record = self.stored.onnx_record
        assert record and record.reference
        if source := find_source(record.reference, self.stored.folder):
            return source
        message = f"Its reference, {record.reference.location}, is gone or has changed."
        raise BadInput("reference-missing", self.name, message, "Give it with --reference MODEL.onnx, or build again.")

    @property
    def source_digest(self) -> str | None:
        """The source model's digest as the record has it, from before any declarations were corrected."""
        record = self.stored.onnx_record
        reference_digest = open_source(self.reference_location).digest if self.reference_location else None
        if reference_digest and not (record and record.reference and record.reference.digest == reference_digest):
            return reference_digest
        return source_digest_of(record)

    @property
    def is_its_own_reference(self) -> bool:
        """Was the converted model that is served given as `--reference`?"""
        record, path = self.stored.onnx_record, self.stored.onnx_file
        if not (self.reference_location and record and path.is_file()):
            return False
        return record.source.digest != self.source_digest == open_source(str(path)).digest

    @cached_property
    def reference(self) -> Reference | None:
        basic = self.interface is not None and PRECISIONS[self.interface.precision].breaks_onnxruntime_fusions
        return Reference(self.source, basic=basic) if self.source else None

    @cached_property
    def sequencing(self) -> Sequencing | None:
        """How the model keeps state.

        The spec wins over the config, so that a changed config cannot change the reference.
        """
        built = self.stored.onnx_record.interface.sequencing if self.stored.onnx_record else None
        if built and not built.is_configured:
            return built
        return sequencing_of_config(self.stored.config, self.stored.folder)

    def sequence_configs(self, served: pbtxt.Config) -> list[pbtxt.Config]:
        """Return the configs with a sequence batcher, among the model's and those of its steps."""
        configs = [served, *(step.config for step in self.stored.steps)]
        return [config for config in configs if config.HasField("sequence_batching")]

    def sent_inputs(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return the inputs that a client sends, without those that Triton gives a stateful model."""
        return tuple(tensor for tensor in inputs if not self.sequencing or tensor.name not in self.sequencing.inputs)

    def stepped(self, run: Callable[[Feed], Feed]) -> Answering:
        """Wrap a graph like the reference's in what Triton does around it: keeping state, and parting ragged items."""
        assert self.reference
        stepper = Stepper(run, self.reference.inputs, self.sequencing) if self.sequencing else None

        def answer(feed: Feed, mark: Mark | None) -> Feed:
            step = partial(stepper.run, mark=mark) if stepper else run
            return run_alone(step, self.stored.config, feed) if is_ragged(self.stored.config) else step(feed)

        return answer

    @cached_property
    def reference_answer(self) -> Answering:
        assert self.reference
        return self.stepped(self.reference.run)

    @cached_property
    def expected(self) -> Samples | None:
        """The outputs that the user expects. The record's belong to the record's samples, not to others."""
        record, config = self.stored.record, self.stored.config
        if self.given_settings.expected:
            return Samples(self.given_settings.expected)
        if record and record.expected and not self.given_settings.data:
            return Samples(self._require_file(record.expected, "--expected"))
        if isinstance(record, OnnxRecord) and not record.interface.obstacle:
            return None
        if self.data and self.source is None and self.data.file.is_file() and zipfile.is_zipfile(self.data.file):
            with zipfile.ZipFile(self.data.file) as archive:
                names = {name.removesuffix(".npy") for name in archive.namelist()} - {e.name for e in config.input}
            if config.output and names >= {entry.name for entry in config.output}:
                with suppress(BadInput):  # An array of labels can have an output's name too.
                    next(iter(Dataset(self.data, config_tensors(config, "output"))))
                    return self.data
        return None

    @property
    def is_held_to_answers(self) -> bool:
        """Do the user's own answers or labels show when it is wrong, with no source model?"""
        metrics = self.settings.metrics
        has_floor = any(m.min is not None and (m.needs_labels or m.kind == "custom") for m in metrics)
        return self.expected is not None or (has_floor and self.data is not None)

    @cached_property
    def data(self) -> Samples | None:
        record, path = self.stored.record, self.given_settings.data
        if path is None and record and record.data:
            path = self._require_file(record.data, "--data")
            path = path.with_name(f"{path.name}:{record.data_function}") if record.data_function else path
        return self._samples(path) if path else None

    @property
    def sample_check(self) -> SampleCheck | None:
        """What to check the samples against. None without samples, or if only the server knows the model's tensors."""
        config, interface = self.stored.config, self.interface
        if not self.data or not (interface or (self.stored.record and config.input)):
            return None
        has_plain_outputs = not (config.HasField("ensemble_scheduling") or config.model_transaction_policy.decoupled)
        return SampleCheck(
            self.data,
            self.sent_inputs(interface.inputs) if interface else config_tensors(config, "input"),
            config_tensors(config, "output") or (interface.client_outputs if interface else ()),
            self.targets,
            None if config.model_transaction_policy.decoupled else self.expected,
            tuple(self.settings.metrics),
            next(iter(self.class_names.values()), []) if has_plain_outputs else None,
        )

    @cached_property
    def calibration(self) -> Samples | None:
        """The samples that it was calibrated on, unless they are gone."""
        record = self.stored.onnx_record
        path = find_file(record.calibration, self.stored.folder) if record and record.calibration else None
        if path and record and record.calibration_function:
            path = path.with_name(f"{path.name}:{record.calibration_function}")
        return self._samples(path) if path else None

    def _samples(self, path: Path) -> Samples:
        return Samples(path, text_preprocess(self.stored) or self.settings.preprocess)

    @cached_property
    def targets(self) -> Path | None:
        """The file of labels. The record's labels belong to the record's samples, not to others."""
        record = self.stored.record
        if self.given_settings.targets or self.given_settings.data or not record or not record.targets:
            return self.given_settings.targets
        return self._require_file(record.targets, "--targets")

    def _require_file(self, reference: FileRef, option: str) -> Path:
        if path := find_file(reference, self.stored.folder):
            return path
        message = f"What it was built with, {reference.location}, is gone or has changed."
        raise BadInput("data-missing", self.name, message, f"Give it with {option}, or build again.")

    @cached_property
    def interface(self) -> Interface | None:
        """What probing found. None for a model with ragged inputs, or with no ONNX file to probe."""
        if is_ragged(self.stored.config):
            return None
        if self.stored.onnx_record:
            return self.stored.onnx_record.interface
        return self._probed(self.source) if self.source else None

    def artifact_digest(self, arch: str | None) -> str | None:
        """Return the digest of the plan or ONNX file as it is now, which may not be what was built."""
        files = [self.stored.version_folder / plan.file for plan in self.stored.plans if plan.arch == arch]
        path = files[0] if files else self.stored.onnx_file
        return file_digest(path) if path.is_file() else None


def _has_its_inputs(model: StoredModel) -> bool:
    """Are the source model and the samples that its record names still to be found?"""
    record = model.record
    assert record
    if isinstance(record, OnnxRecord) and not find_source(record.source, model.folder, model.onnx_file):
        return False
    files = (record.data, record.targets, record.expected, record.tokenizer)
    return all(find_file(file, model.folder) for file in files if file)


def _class_names(model: StoredModel, members: dict[str, StoredModel]) -> dict[str, list[str]]:
    """Return the class names of each output. An ensemble's output has the names that its step gives it."""
    names: dict[str, list[str]] = {}
    for step in model.config.ensemble_scheduling.step:
        if step.model_name not in members:
            continue
        others = {name: member for name, member in members.items() if name != step.model_name}
        step_names = _class_names(members[step.model_name], others)
        names |= {shared: step_names[output] for output, shared in step.output_map.items() if output in step_names}
    files = {entry.name: entry.label_filename for entry in model.config.output if entry.label_filename}
    for output, name in (files | (model.record.labels if model.record else {})).items():
        path = model.folder / name
        if path.is_file() and path.resolve().is_relative_to(model.folder.resolve()):
            with suppress(BadInput):  # Triton reads any bytes, and `lint` says what is wrong with these.
                names[output] = read_class_names(path)
    return {entry.name: names[entry.name] for entry in model.config.output if entry.name in names}
