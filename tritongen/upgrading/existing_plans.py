"""Which of an existing repository's plans load on one side of an upgrade, and what to rebuild the others from."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tritongen.errors import BadInput, suggest
from tritongen.findings import Finding
from tritongen.graph.source import open_source
from tritongen.options import StrPath
from tritongen.records.model import OnnxRecord
from tritongen.records.results import Build
from tritongen.repository.listing import StoredModel
from tritongen.repository.references import find_source
from tritongen.runners.probes import probe_python
from tritongen.spec.schema import ExistingModel, ExistingVersion, Spec
from tritongen.takeover.preparing import survey_of, unbuilt, versions_of
from tritongen.targets.plan_header import read_plan_header
from tritongen.targets.releases import loads_plan, numbers
from tritongen.upgrading.sides import UpgradeSide


@dataclass
class SidePlans:
    spec: Spec
    """The spec, with a source for each version that must be rebuilt."""
    builds: list[Build] = field(default_factory=list)
    """The failed builds of the models whose plans neither load nor can be rebuilt."""
    findings: list[Finding] = field(default_factory=list)
    archs: list[str] = field(default_factory=list)
    """The architectures that the plans are known to be for."""


def with_references(spec: Spec, onnx: Mapping[str, StrPath] | Sequence[str]) -> Spec:
    """Apply `--onnx` to the spec. It maps a model's name, or NAME/VERSION, to its ONNX source."""
    pairs = onnx.items() if isinstance(onnx, Mapping) else [text.partition("=")[::2] for text in onnx]
    models = dict(spec.existing_models)
    for key, location in pairs:
        name, _, number = key.partition("/")
        if not location:
            raise BadInput("option-invalid", "--onnx", f"'{key}' names no file.", "Write NAME=FILE.")
        if name not in models:
            raise BadInput("option-invalid", "--onnx", f"There is no existing model '{name}'.", suggest(name, models))
        versions = versions_of(name, models[name], survey_of(models[name]))
        chosen = [version for version in versions if number in ("", str(version))]
        if len(chosen) != 1:
            message = f"'{key}' is not one version; {name} has {', '.join(map(str, versions)) or 'none'}."
            raise BadInput("option-invalid", "--onnx", message, f"Write {name}/VERSION=FILE for each.")
        open_source(location := os.path.expanduser(location))
        declared = versions[chosen[0]]
        if declared.source:
            versions[chosen[0]] = declared.updated(source=location, sha256=None)
        else:
            versions[chosen[0]] = declared.updated(reference=location, sha256=None)
        models[name] = models[name].updated(versions=versions, source=None)
    return spec.updated(existing_models=models)


def plans_for(spec: Spec, side: UpgradeSide, before: UpgradeSide | None) -> SidePlans:
    """Decide which plans must be rebuilt for this side.

    `before` is the side that serves today, unless this is that side.
    """
    plans = SidePlans(spec)
    models = {name: _decided(name, declared, side, before, plans) for name, declared in spec.existing_models.items()}
    plans.spec = spec.updated(existing_models=models)
    return plans


def _decided(
    name: str, declared: ExistingModel, side: UpgradeSide, before: UpgradeSide | None, plans: SidePlans
) -> ExistingModel:
    """Return the model with a source for each version, if its plans must be rebuilt.

    The versions share one config, which names the plans, so they are rebuilt together or not at all.
    """
    survey = survey_of(declared)
    versions = versions_of(name, declared, survey)
    carried = [survey.at(number) for number, version in versions.items() if not version.source]
    carried = [model for model in carried if model.traits.serves == "plans"]
    plans.archs += [plan.arch for model in carried for plan in model.plans]
    reasons = [reason for model in carried if (reason := _why_not_loaded(model, side, before))]
    if not reasons or "server" in side.options:
        return declared
    sources = {model.version: _source_of(model, versions[model.version]) for model in carried}
    start = f"Its plans must be rebuilt for {side.label}: {reasons[0]}."
    if lacking := [number for number, source in sources.items() if source is None]:
        record = survey.records.get(lacking[0])
        cause = (
            f"Its source, {record.source.location}, is gone or has changed"
            if isinstance(record, OnnxRecord)
            else "Nothing names its source"
        )
        key = name
        if len(versions) > 1:
            cause += f", for version {lacking[0]}"
            key += f"/{lacking[0]}"
        message = f"{start} {cause}."
        remedy = f"Give its ONNX model with --onnx {key}=FILE."
        plans.builds += unbuilt(name, declared, side.options.get("triton"), "failed", f"{message} {remedy}")
        plans.findings.append(Finding("plans-need-source", "warning", name, message, remedy))
        return declared
    origins = ", ".join(f"version {number} from {source}" for number, source in sources.items())
    plans.findings.append(Finding("plans-need-rebuild", "info", name, f"{start} To build: {origins}."))
    for number, source in sources.items():
        versions[number] = versions[number].updated(source=source, reference=None)
    return declared.updated(versions=versions, source=None)


def _source_of(model: StoredModel, declared: ExistingVersion) -> str | None:
    if declared.reference or model.onnx_record is None:
        return declared.reference
    source = find_source(model.onnx_record.source, model.folder)
    return str(source.path) if source else None


def _why_not_loaded(model: StoredModel, side: UpgradeSide, before: UpgradeSide | None) -> str | None:
    """Return why the plans will not load on this side, or None if they load or only trying can tell."""
    runtime = _tensorrt_of(side, model)
    title = model.traits.title
    if runtime is None:
        return None
    recorded = {plan.file: plan for plan in model.plans}
    for path in _plan_files(model):
        header = read_plan_header(path)
        plan = recorded.get(path.name)
        built = (header and header.version) or (plan and plan.toolchain.version)
        is_compatible = bool(plan and plan.options.get("version_compatible"))
        is_from_image = plan and side.release.is_image(plan.toolchain.image)
        if built and not is_from_image and not loads_plan(runtime, built, version_compatible=is_compatible):
            return f"{path.name} is from {title} {built}, and that side has {runtime}"
        # The header of a plan gives no version before TensorRT 10, so it is taken to be of the side that serves it.
        today = _tensorrt_of(before, model) if before else None
        if not built and today and numbers(today) != numbers(runtime):
            return f"{path.name} is served with {title} {today}, and that side has {runtime}"
    return None


def _tensorrt_of(side: UpgradeSide, model: StoredModel) -> str | None:
    """Return the side's TensorRT version for the model.

    Only a Python, not a Triton release, decides that of TensorRT-RTX.
    """
    if python := (side.options.get("builder") or {}).get("python"):
        return probe_python(python, model.backend).get("version")
    return side.release.tensorrt if model.traits.is_in_stock_images else None


def _plan_files(model: StoredModel) -> list[Path]:
    names = [model.config.default_model_filename or "model.plan", *sorted(model.config.cc_model_filenames.values())]
    return [path for name in names if (path := model.version_folder / name).is_file()]
