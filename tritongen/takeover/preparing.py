"""Prepares a model that is taken over from an existing repository: each version is carried, or built from a source."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tritongen import pbtxt
from tritongen.data.traced_models import with_own_samples
from tritongen.errors import BadInput
from tritongen.findings import Finding
from tritongen.options import spelling
from tritongen.preparing.models import PreparedModel
from tritongen.preparing.pipelines import Folder
from tritongen.records.base import Precision
from tritongen.records.model import (
    ModelRecord,
    OnnxRecord,
    TakenOverOnnxRecord,
    TakenOverRecord,
    as_taken_over,
    plans_of,
)
from tritongen.records.results import Build
from tritongen.repository.config import config_fields, plan_names
from tritongen.repository.listing import StoredModel
from tritongen.repository.store import check_writable
from tritongen.spec.matrix import layered
from tritongen.spec.schema import ExistingModel, ExistingVersion, RepositorySettings, Settings, Spec
from tritongen.takeover.copying import carried_record, is_own_file
from tritongen.takeover.inherited import local_folder_digest
from tritongen.takeover.rebuilding import files_beside_model, prepare_rebuilt, settings_to_rebuild
from tritongen.takeover.survey import Survey
from tritongen.targets.arch import config_key
from tritongen.targets.backends import backend

_FOR_GENERATED_CONFIGS = {
    *("max_batch_size", "labels", "instances", "warmup", "cuda_graphs", "version"),
    *("state", "initial_state", "controls", "tensor_types", "outputs"),
}
_FOR_BUILDS = {"backend", "precision", "arch_precision", "quantization", "arch_keep", "calibration", "fix_graph"}


@dataclass
class TakenOver:
    name: str
    carried: list[Folder] = field(default_factory=list)
    rebuilt: list[PreparedModel] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def check_apart(spec: Spec, *outputs: Path) -> None:
    """Refuse outputs inside a repository that is being taken over, including those that reach it through a link."""
    for declared in spec.existing_models.values():
        original = declared.folder.absolute().parent.resolve()
        real = declared.folder.resolve()
        for output in outputs:
            if output.resolve().is_relative_to(original) or output.resolve().is_relative_to(real):
                message = f"This is within {original}, which the spec takes over, and which is never changed."
                raise BadInput("output-invalid", output, message, "Choose a folder outside it.")


def survey_of(declared: ExistingModel) -> Survey:
    """Survey the model's folder, with the spec's config in place of the folder's."""
    survey = Survey.of(declared.folder)
    if "config" in declared.model_fields_set:
        survey.config = pbtxt.from_mapping(declared.config)
    return survey


def versions_of(name: str, declared: ExistingModel, survey: Survey) -> dict[int, ExistingVersion]:
    versions = dict(sorted(declared.versions.items())) or dict.fromkeys(survey.versions, ExistingVersion())
    if declared.source:
        (number, version_spec), *others = versions.items() or [(1, ExistingVersion())]
        if others or version_spec.source:
            message = "It has `source`, but also several versions or a version's own source."
            raise BadInput("spec-invalid", name, message, "Give each version its source under `versions`.")
        versions = {number: version_spec.updated(source=declared.source)}
    for number, version_spec in versions.items():
        if version_spec.source and version_spec.reference:
            message = f"Version {number} has both `source` and `reference`."
            raise BadInput("spec-invalid", name, message, "A version that is built is validated against its source.")
        if not version_spec.source and number not in survey.versions:
            message = f"{declared.folder} has no version {number}."
            raise BadInput("spec-invalid", name, message, "Give that version a `source`, or leave it out.")
    return versions


def take_over(name: str, spec: Spec, overrides: Settings, repo_settings: RepositorySettings, root: Path) -> TakenOver:
    declared = spec.existing_models[name]
    target = root / name
    check_writable(root, name)
    _check_settings(name, spec, overrides)
    survey = survey_of(declared)
    survey.shipment.check_complete(name, survey.config)
    for path in survey.files.values():
        if isinstance(path, Path) and path.resolve().is_relative_to(root.resolve()):
            message = f"It leads into {root}, which the build would change."
            raise BadInput("output-invalid", path, message, "Choose another -o.")
    versions = versions_of(name, declared, survey)
    taken_over = TakenOver(name, findings=[*survey.findings(name), *_unlisted(name, survey, versions)])
    numbers = tuple(versions)
    shared = survey.files_of(None)
    # A folder without versions is carried too, and `lint` then says what it lacks.
    for number, version_spec in versions.items() or [(1, ExistingVersion())]:
        model = survey.at(number)
        files = survey.files_of(number)
        stated = _stated(name, spec, declared, version_spec, overrides)
        if version_spec.source and not (is_own_file(version_spec.source, model) and not _asked_of(model, stated)):
            like = model if files or not survey.versions else survey.at(survey.versions[-1])
            model = model if files else dataclasses.replace(model, record=like.record)
            settings = _for_this_job(settings_to_rebuild(model, stated, like), repo_settings)
            if settings is None:
                return TakenOver(name)
            prepared = prepare_rebuilt(model, version_spec, settings, numbers, repo_settings, target)
            contents = shared | files_beside_model(model, files) | prepared.contents
            taken_over.rebuilt.append(dataclasses.replace(prepared, contents=contents))
        else:
            taken_over.findings += _not_applied(name, model, stated, declared, version_spec)
            record, findings = carried_record(model, version_spec, stated, repo_settings, target)
            taken_over.carried.append((record, shared | files))
            taken_over.findings += findings
    return _with_config(taken_over, survey, declared, numbers)


def unbuilt(
    name: str, declared: ExistingModel, triton: str | None, status: Literal["failed", "not run"], detail: str
) -> list[Build]:
    """Return a build for each architecture that the model has plans for, to stand for a model that cannot be tried."""
    survey = survey_of(declared)
    model = survey.at(max(survey.versions, default=1))
    places: dict[str | None, Precision] = {plan.arch: plan.precision for plan in model.plans}
    return [
        Build(
            name="-".join(filter(None, [name, triton, arch])),
            model=name,
            backend=model.backend,
            precision=precision,
            triton=triton,
            arch=arch,
            status=status,
            detail=detail,
        )
        for arch, precision in (places or {None: model.record.listed_precision if model.record else "fp32"}).items()
    ]


def _check_settings(name: str, spec: Spec, overrides: Settings) -> None:
    """Refuse settings that only a generated config takes.

    At the top of a spec that has `models`, they are for those.
    """
    message, remedy = "An existing model keeps its own config, so this has no effect.", "Change it under `config`."
    if not spec.models and (keys := overrides.model_fields_set & _FOR_GENERATED_CONFIGS):
        raise BadInput("option-invalid", spelling((min(keys),)), message, remedy)
    at_top = set() if spec.models else spec.model_fields_set & {*_FOR_GENERATED_CONFIGS, "config"}
    if keys := (spec.existing_models[name].model_fields_set & _FOR_GENERATED_CONFIGS) | at_top:
        raise BadInput("spec-invalid", f"{name}: {min(keys)}", message, remedy)


def _stated(
    name: str, spec: Spec, declared: ExistingModel, version_spec: ExistingVersion, overrides: Settings
) -> Settings:
    settings = with_own_samples(layered(Settings, spec, declared, version_spec, overrides), [name], spec.names)
    keys = settings.model_fields_set - _FOR_GENERATED_CONFIGS - {"config"}
    if version_spec.source and len(settings.precision) > 1:
        message = "An existing model keeps its name, so it can have only one precision."
        raise BadInput("spec-invalid", name, message, "Give it one, and list the others under `models`.")
    return Settings.model_construct(**{key: getattr(settings, key) for key in keys})


def _for_this_job(settings: Settings, repo_settings: RepositorySettings) -> Settings | None:
    """Return the settings with only the architectures of `--only-arch`, or None if they have none of those."""
    if not repo_settings.only_arch:
        return settings
    archs = tuple(arch for arch in repo_settings.only_arch if not settings.arch or arch in settings.arch)
    return settings.updated(arch=archs) if archs else None


def _asked_of(model: StoredModel, stated: Settings) -> list[str]:
    """Return the settings that ask for something other than the version's own files."""
    precision = model.record.listed_precision if model.record else "fp32"
    asked = {
        "backend": stated.backend not in (None, model.backend),
        "precision": "precision" in stated.model_fields_set and stated.precision != (precision,),
        "fix_graph": stated.fix_graph,
    }
    return [key for key, is_asked in asked.items() if is_asked]


def _not_applied(
    name: str, model: StoredModel, stated: Settings, declared: ExistingModel, version_spec: ExistingVersion
) -> Iterator[Finding]:
    """Yield warnings about build settings that a copied version ignores.

    One that is set for this very model is refused.
    """
    asked = _asked_of(model, stated)
    set_for_model = (declared.model_fields_set | version_spec.model_fields_set) & _FOR_BUILDS
    remedy = f"Give it its ONNX model as `versions.{model.version}.source`."
    if key := next((key for key in asked if key in set_for_model), None):
        raise BadInput("spec-invalid", name, f"It sets `{key}`, but version {model.version} has no source.", remedy)
    if model.traits.serves in ("code", "steps"):
        return
    if asked:
        message = f"Version {model.version} has no source, so it is carried as it is, without regard to `{asked[0]}`."
        yield Finding("model-carried", "warning", name, message, remedy)
    elif model.traits.serves != "onnx":
        message = f"Version {model.version} is carried as it is, for the {model.backend} backend."
        yield Finding("model-carried", "info", name, message, remedy)


def _unlisted(name: str, survey: Survey, versions: dict[int, ExistingVersion]) -> Iterator[Finding]:
    if unlisted := [str(version) for version in survey.versions if version not in versions]:
        message = (
            f"{survey.folder} has versions that the spec does not list, and that are left out: {', '.join(unlisted)}."
        )
        yield Finding("file-left-out", "warning", name, message, "To carry them, add them under `versions`.")


def _with_config(taken_over: TakenOver, survey: Survey, declared: ExistingModel, numbers: tuple[int, ...]) -> TakenOver:
    """Give every version's record the model's one config."""
    fields = _config_fields(taken_over, survey)
    labels = {}
    for entry in fields.get("output", ()):
        if entry.get("name") and entry.get("label_filename") in survey.files:
            labels[entry["name"]] = entry.pop("label_filename")

    inherited = declared.folder_digest or local_folder_digest(survey.folder)

    def completed(record: ModelRecord) -> TakenOverRecord:
        config, record = dict(fields), as_taken_over(record)
        if plans_of(record) and config.pop("cc_model_filenames", {}) != plan_names(record) and not taken_over.rebuilt:
            config["cc_model_filenames"] = fields.get("cc_model_filenames", {})
        if isinstance(record, TakenOverOnnxRecord):
            record = record.updated(warmup=False, cuda_graphs=False, instances=None)
        return record.updated(
            versions=numbers,
            config=config,
            labels=labels,
            tuned={},
            inherited=inherited,
            requirements=declared.requirements or record.requirements,
            calls=declared.calls or record.calls,
        )

    taken_over.carried = [(completed(record), contents) for record, contents in taken_over.carried]
    for index, model in enumerate(taken_over.rebuilt):
        record = completed(model.record)
        assert isinstance(record, OnnxRecord)
        taken_over.rebuilt[index] = dataclasses.replace(model, record=record)
    return taken_over


def _config_fields(taken_over: TakenOver, survey: Survey) -> dict[str, Any]:
    """Return the config's fields. Only those that say which files to load change, and only if those files have."""
    fields = config_fields(survey.config)
    before = survey.at(survey.versions[-1] if survey.versions else 1).backend
    if not taken_over.rebuilt:
        return fields
    model = taken_over.rebuilt[-1]
    chosen = model.record.backend
    _check_one_kind(taken_over.name, taken_over.carried, model)
    has_other_files = bool(model.plan_builds) or chosen != before
    if not has_other_files:
        if survey.config.cc_model_filenames:
            message = "Its config names a file for each architecture, and one source would not replace those."
            raise BadInput("spec-invalid", taken_over.name, message, "Leave `cc_model_filenames` out of `config`.")
        return fields
    is_named = chosen == before and ("backend" in fields or "platform" in fields)
    selector = {} if is_named else backend(chosen).selector
    gone = {"cc_model_filenames", "default_model_filename"}
    if selector:
        gone |= {"backend", "platform"}
    if selector or set(survey.config.cc_model_filenames.values()) != _plan_files(model):
        message = f"It is built for the {chosen} backend, so its config names that and the new model files."
        taken_over.findings.append(Finding("config-changed", "info", taken_over.name, message))
    return {key: value for key, value in fields.items() if key not in gone} | selector


def _plan_files(model: PreparedModel) -> set[str]:
    return {f"model.{plan_build.arch}.plan" for plan_build in model.plan_builds}


def _check_one_kind(name: str, carried: Sequence[Folder], model: PreparedModel) -> None:
    archs = {config_key(plan_build.arch) for plan_build in model.plan_builds}
    for record, _ in carried:
        if record.backend != model.record.backend or set(plan_names(record)) != archs:
            message = (
                f"Triton gives all versions one config, but version {record.version} is carried as it is, and version "
                f"{model.record.version} is built into other files, for the {model.record.backend} backend."
            )
            raise BadInput("versions-disagree", name, message, "Give every version its `source`, or leave one out.")
