"""Reads the models of a repository, whether or not tritongen wrote them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from tritongen import pbtxt
from tritongen.errors import BadInput, suggest
from tritongen.records.code import without_code
from tritongen.records.interface import Interface
from tritongen.records.model import (
    HISTORY,
    ModelRecord,
    OnnxRecord,
    PlanRecord,
    TakenOverRecord,
    calls_of,
    plans_of,
    step_of,
)
from tritongen.records.steps import BuiltInStep
from tritongen.repository import calls
from tritongen.repository.store import CONFIG, read_config, read_record
from tritongen.repository.versions import chosen_versions, versions_in
from tritongen.targets.backends import FORMS, UNKNOWN, BackendTraits, backend, backend_of_platform


@dataclass(frozen=True)
class StoredModel:
    folder: Path
    record: ModelRecord | None
    config: pbtxt.Config
    """The config as written. It is empty if the file is absent or does not parse, which Triton reports."""
    chosen_version: int | None = None
    """The version to work on. Default: the one that was built, or without a record, the highest that is served."""

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def onnx_record(self) -> OnnxRecord | None:
        """The record, if it is that of a model with an ONNX source."""
        return self.record if isinstance(self.record, OnnxRecord) else None

    @property
    def plans(self) -> tuple[PlanRecord, ...]:
        return plans_of(self.record)

    @property
    def built_in_step(self) -> BuiltInStep | None:
        return step_of(self.record)

    @property
    def inherited_digest(self) -> str | None:
        """The digest of the folder that the model was taken over from, if it was."""
        return self.record.inherited if isinstance(self.record, TakenOverRecord) else None

    @property
    def served_versions(self) -> list[int]:
        """The versions that the config serves, the highest first."""
        return chosen_versions(self.config, versions_in(self.folder))

    @property
    def version(self) -> int:
        if self.chosen_version is not None:
            return self.chosen_version
        return self.record.version if self.record else next(iter(self.served_versions), 1)

    @property
    def version_folder(self) -> Path:
        return self.folder / str(self.version)

    @property
    def is_recorded(self) -> bool:
        """Whether the record describes the chosen version."""
        return self.record is not None and self.record.version == self.version

    @property
    def is_unknown_older_version(self) -> bool:
        return self.record is not None and self.version < self.record.version

    def at(self, version: int) -> "StoredModel":
        """Return the model at another version.

        An older version comes with the record that it was built with, if that was kept. A newer one does not: it is
        what clients get by default, so it has to be the model that was built last.
        """
        kept = None
        if self.record and version < self.record.version:
            kept = _trusted_record(self.folder, version)
        elif self.record and version > self.record.version and version in self.record.versions:
            kept = _trusted_record(self.folder, version) or _trusted_record(self.folder)
        return replace(self, record=kept if kept and kept.version == version else self.record, chosen_version=version)

    @property
    def built_versions(self) -> list["StoredModel"]:
        """Each version that the last build wrote, the lowest first."""
        listed = self.record.versions if self.record else ()
        return [self.at(version) for version in listed] if len(listed) > 1 else [self]

    def as_served(self) -> "StoredModel":
        """Return the highest version of the last build that the config serves, which may be an older one."""
        listed = self.record.versions if self.record else ()
        served = next((version for version in self.served_versions if version in listed), self.version)
        return self if served == self.version else self.at(served)

    def for_step(self, version: int) -> "StoredModel":
        """Return the version that an ensemble's step gets. A negative version stands for the highest that is served."""
        return self.at(version if version > 0 else next(iter(self.served_versions), self.version))

    def reread(self) -> "StoredModel":
        return replace(self, config=_stored(self.folder).config)

    @property
    def backend(self) -> str:
        by_file = (name for name, _, file in FORMS if (self.version_folder / file).exists())
        return str(self.config.backend or backend_of_platform(self.config.platform) or next(by_file, UNKNOWN.name))

    @property
    def traits(self) -> BackendTraits:
        return backend(self.backend)

    @cached_property
    def steps(self) -> list["StoredModel"]:
        """The models inside an ensemble, at any depth, that this repository has."""
        return self._reached(lambda model: model.step_names)

    @cached_property
    def members(self) -> list["StoredModel"]:
        """The models that this one needs: its steps, and the models that it is declared to call, at any depth."""
        return self._reached(lambda model: [*model.step_names, *model.declared_calls])

    @property
    def step_names(self) -> list[str]:
        return [step.model_name for step in self.config.ensemble_scheduling.step]

    @property
    def declared_calls(self) -> tuple[str, ...]:
        return calls_of(self.record)

    @cached_property
    def makes_calls(self) -> bool:
        """Whether the code of this model or of a member can call other models."""
        with_code = (model for model in [self, *self.members] if model.traits.serves == "code")
        return any(model.declared_calls or calls.makes_calls(model.folder) for model in with_code)

    @property
    def named_callees(self) -> set[str]:
        """The models that this one or a member declares or names in its code, without any chosen at run time."""
        if not self.makes_calls:
            return set()
        with_code = [model for model in [self, *self.members] if model.traits.serves == "code"]
        named = {name for model in with_code for name in calls.named_models(model.folder, model.config)}
        return named | {name for model in with_code for name in model.declared_calls}

    def siblings(self) -> list["StoredModel"]:
        """Return the repository's other models, as far as their records can be read."""
        models = []
        for folder in model_folders(self.folder.parent):
            with suppress(BadInput):
                if folder.name != self.name:
                    model = _stored(folder)
                    _ = model.members  # Raises if a member's record cannot be read.
                    models.append(model)
        return models

    def _reached(self, used_by: Callable[["StoredModel"], Sequence[str]]) -> list["StoredModel"]:
        reached: dict[str, StoredModel] = {}
        pending = [self]
        for model in pending:
            for name in used_by(model):
                is_folder_name = "/" not in name and name[:1] not in ("", ".")
                if (
                    name not in reached
                    and name != self.name
                    and is_folder_name
                    and (self.folder.parent / name).is_dir()
                ):
                    reached[name] = _stored(self.folder.parent / name)
                    pending.append(reached[name])
        return list(reached.values())

    @property
    def records(self) -> list[ModelRecord]:
        """The records of this model and of its members."""
        return [model.record for model in [self, *self.members] if model.record]

    @property
    def probed_interfaces(self) -> list[Interface]:
        """The interfaces of this model and of its members, for those that have an ONNX source."""
        return [record.interface for record in self.records if isinstance(record, OnnxRecord)]

    @property
    def common_archs(self) -> list[str]:
        """The architectures that have a plan in this model and in every member with plans."""
        planned = [[plan.arch for plan in model.plans] for model in [self, *self.members] if model.plans]
        return [arch for arch in planned[0] if all(arch in archs for archs in planned)] if planned else []

    @property
    def has_plans(self) -> bool:
        return any(model.traits.serves == "plans" for model in [self, *self.members])

    @property
    def needs_gpu(self) -> bool:
        groups = [group for model in [self, *self.members] for group in model.config.instance_group]
        return self.has_plans or any(group.kind == group.KIND_GPU for group in groups)

    @property
    def onnx_file(self) -> Path:
        path = self.version_folder / (self.config.default_model_filename or "model.onnx")
        return path / "model.onnx" if path.is_dir() else path


def list_models(repository: Path, names: Sequence[str] = ()) -> list[StoredModel]:
    return [_stored(folder) for folder in model_folders(repository, names)]


def model_folders(repository: Path, names: Sequence[str] = ()) -> list[Path]:
    if not repository.is_dir():
        remedy = "Give the folder that `tritongen build -o` wrote."
        raise BadInput("repository-missing", repository, "There is no such model repository.", remedy)
    if (repository / CONFIG).is_file():
        message = "This is one model's folder, not a repository."
        raise BadInput("repository-missing", repository, message, f"Give {repository.absolute().parent}.")
    folders = {path.name: path for path in sorted(repository.iterdir()) if path.is_dir() and path.name[0] != "."}
    if not folders:
        raise BadInput("repository-empty", repository, "It holds no models.", "Write one with `tritongen build`.")
    for name in names:
        if name not in folders:
            raise BadInput("model-missing", repository, f"It has no model '{name}'.", suggest(name, folders))
    return [folders[name] for name in names or folders]


def judged_alone(models: Sequence[StoredModel]) -> list[StoredModel]:
    """Return the models without the Python steps, which have no reference and are judged through their ensemble."""
    steps = {step.name for model in models for step in model.steps if step.traits.serves == "code"}
    return [model for model in models if model.name not in steps]


def _stored(folder: Path) -> StoredModel:
    return StoredModel(folder, _trusted_record(folder), read_config(folder / CONFIG))


def _trusted_record(folder: Path, version: int | None = None) -> ModelRecord | None:
    """Read a record. In a destination, where others can write, drop the Python functions that it names."""
    record = read_record(folder if version is None else folder / str(version))
    return without_code(record) if record and (folder / HISTORY).is_file() else record
