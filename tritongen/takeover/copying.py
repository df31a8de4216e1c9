"""The record of a version whose files are copied from an existing repository as they are."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from tritongen.data.samples import Samples
from tritongen.errors import BadInput, TargetRefuses
from tritongen.findings import Finding
from tritongen.graph.interfaces import ProbeRequest
from tritongen.graph.source import open_source
from tritongen.preparing.models import runtime_of
from tritongen.records.interface import Interface
from tritongen.records.model import (
    FileRef,
    ModelRecord,
    OnnxRecord,
    TakenOverOnnxRecord,
    TakenOverRecord,
    as_taken_over,
)
from tritongen.repository.listing import StoredModel
from tritongen.repository.probing import probe_as_configured
from tritongen.repository.recorded_settings import with_settings
from tritongen.repository.references import moved, refer
from tritongen.repository.sequence_batching import sequencing_of_config
from tritongen.repository.store import altered_files
from tritongen.spec.schema import ExistingVersion, RepositorySettings, Settings
from tritongen.takeover.inherited import declared_record

_ROWS_TRIED = 8
"""Copying a model should not cost a batch of hundreds on the CPU. Validation tries the config's whole batch."""


def is_own_file(location: str | None, model: StoredModel) -> bool:
    """Return whether `location` is the ONNX file that the version serves."""
    return (
        location is not None and model.traits.serves == "onnx" and Path(location).resolve() == model.onnx_file.resolve()
    )


def carried_record(
    model: StoredModel, declared: ExistingVersion, settings: Settings, repo_settings: RepositorySettings, target: Path
) -> tuple[TakenOverRecord, list[Finding]]:
    """Return the record of a copied version.

    If tritongen built it, it is still validated against its original source.
    """
    declared_only = declared_record(target.name, model.version, model.backend, model.config, settings.shapes)
    record = _recorded(model, target) or declared_only
    findings = []
    location = declared.reference or settings.reference or declared.source
    if location is None and not isinstance(record, OnnxRecord) and model.traits.serves == "onnx":
        location = str(model.onnx_file)
    if model.record and (altered := altered_files(model.folder, model.record)):
        in_version = [name for name in altered if name.startswith(f"{model.version}/")]
        message = f"Changed or missing since tritongen built it: {', '.join(in_version)}. It is carried as it is now."
        if in_version:
            findings.append(Finding("files-altered", "warning", target.name, message))
    if location:
        probed = partial(_with_source, record, model, location, repo_settings=repo_settings, target=target)
        try:
            record = probed(declared, settings)
            findings += _batching_advice(record.interface)
        except BadInput as error:
            if isinstance(error, TargetRefuses) or not is_own_file(location, model) or _is_the_specs_fault(probed):
                raise
            message = f"Version {model.version} is carried as it is, since it cannot be probed: {error.finding.message}"
            remedy = f"{error.finding.remedy} Or give another ONNX file as `versions.{model.version}.source`."
            findings.append(Finding("model-carried", "warning", target.name, message, remedy))
    record = record.updated(triton=repo_settings.triton or record.triton, image=repo_settings.image or record.image)
    return with_settings(record, settings, target), findings


def recorded_inputs(model: StoredModel, target: Path) -> dict[str, FileRef]:
    """Return the files that the model's record points at, by field, as seen from `target`."""
    references = model.record.references if model.record else {}
    return {key: moved(reference, model.folder, target) for key, reference in references.items()}


def _recorded(model: StoredModel, target: Path) -> TakenOverRecord | None:
    if model.record is None or model.record.backend != model.backend:
        return None
    record = as_taken_over(model.record).updated(**recorded_inputs(model, target)).updated(files={})
    return record if record.name == target.name else record.updated(name=target.name, model=target.name)


def _with_source(
    record: TakenOverRecord,
    model: StoredModel,
    location: str,
    declared: ExistingVersion,
    settings: Settings,
    repo_settings: RepositorySettings,
    target: Path,
) -> TakenOverOnnxRecord:
    source = open_source(location, declared.sha256)
    file = refer(source.location, source.path, source.digest, target)

    def probe() -> Interface:
        request = ProbeRequest(
            target.name,
            settings.stated_profiles,
            data=Samples(settings.data, settings.preprocess) if settings.data else None,
            runtime=runtime_of(repo_settings) if model.traits.serves == "onnx" else None,
            shape_values=settings.shape_values,
            sequencing=sequencing_of_config(model.config, model.folder),
        )
        if model.traits.serves == "plans" or is_own_file(location, model):
            request = replace(request, backend=model.backend)
        tried = type(model.config)()
        tried.CopyFrom(model.config)
        tried.max_batch_size = min(tried.max_batch_size, _ROWS_TRIED)
        return probe_as_configured(source, request, tried)

    if not isinstance(record, TakenOverOnnxRecord):
        interface = probe()
        learnt = {"source": file, "interface": interface, "precision": record.precision or interface.precision}
        return TakenOverOnnxRecord.model_validate(dict(record) | learnt)
    if record.source.digest != source.digest:
        return record.updated(source=file, reference=None, outputs=(), interface=probe())
    # The config of an adapted model fits the served copy, and not the source.
    is_adapted = record.interface.edits.adapters or record.interface.client_types or record.outputs
    if not is_adapted and (settings.stated_profiles or settings.data):
        return record.updated(source=file, interface=probe())
    return record.updated(source=file)


def _is_the_specs_fault(probed: Callable[[ExistingVersion, Settings], ModelRecord]) -> bool:
    """Return whether the model can be probed without the digest, the samples and the shapes that the spec gives it."""
    try:
        probed(ExistingVersion(), Settings())
    except BadInput:
        return False
    return True


def _batching_advice(interface: Interface) -> list[Finding]:
    """Reword the probe's batching finding, which assumes a generated config, for a config that stays as written."""
    fault = interface.batching_fault
    if fault is None or fault.severity == "info":
        return []
    message = f"Its config batches, but {interface.batching}. Validation will not pass that."
    return [replace(fault, severity="warning", message=message)]
