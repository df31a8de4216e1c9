"""Prepares the spec's Python models and ensembles. An ensemble's inputs and outputs follow from its steps."""

import graphlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tritongen import pbtxt
from tritongen.errors import BadInput, suggest
from tritongen.files.digests import digest_of
from tritongen.files.text import require_file
from tritongen.preparing.checks import check_data
from tritongen.pretrained.model import open_pretrained
from tritongen.pretrained.services import pipeline_arguments
from tritongen.records.model import AnyRecord, EnsembleRecord, ModelRecord, PythonRecord
from tritongen.repository.config import config_interface, model_config
from tritongen.repository.contents import Contents
from tritongen.repository.recorded_settings import with_settings
from tritongen.repository.references import refer
from tritongen.repository.shipping import Shipment, files_in
from tritongen.spec.schema import Ensemble, PythonModel, RepositorySettings

Folder = tuple[ModelRecord, Contents]


def python_model(name: str, declared: PythonModel, repo_settings: RepositorySettings, repository: Path) -> Folder:
    source = declared.source
    require_file(source / "model.py" if source.is_dir() else source, "a Python model")
    if not declared.config.get("input") or not declared.config.get("output"):
        message = "A Python model's inputs and outputs cannot be read from its code."
        raise BadInput("spec-invalid", name, message, "List them under `config`, as Triton's `input` and `output`.")
    fields = {"instance_group": [{"kind": "KIND_CPU"}]} | declared.config
    record = PythonRecord(
        backend="python",
        requirements=declared.requirements,
        calls=declared.calls,
        interface=config_interface(pbtxt.from_mapping(fields), declared.shapes, "as the spec declares"),
        **common_fields(name, fields, repo_settings),
    )
    record = _with_checks(record, declared, repository / name)
    shipment = Shipment.of(files_in(source) if source.is_dir() else {"model.py": source})
    shipment.check_complete(name, model_config(record))
    return record, {f"1/{file}": content for file, content in shipment.files.items()}


def ensemble_order(ensembles: Mapping[str, Ensemble]) -> list[str]:
    """Return the ensembles' names, each after those of the ensembles that it contains."""
    graph = {
        name: [step.model for step in declared.steps if step.model and step.model in ensembles]
        for name, declared in ensembles.items()
    }
    try:
        return list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        message = f"These ensembles contain each other: {' -> '.join(error.args[1])}."
        raise BadInput("spec-invalid", "ensembles", message, "Break the circle.") from error


def check_members(name: str, declared: Ensemble, members: Mapping[str, ModelRecord]) -> None:
    for step in declared.steps:
        if step.model and step.model not in members:
            message = f"Its step '{step.model}' is not a model of this spec."
            raise BadInput("spec-invalid", name, message, suggest(step.model, members))


def ensemble(
    name: str,
    declared: Ensemble,
    members: Mapping[str, ModelRecord],
    repo_settings: RepositorySettings,
    repository: Path,
) -> tuple[EnsembleRecord, Contents]:
    """Return an ensemble's record and files. Its built-in steps must already have become models."""
    check_members(name, declared, members)
    configs = [model_config(members[step.model or ""]) for step in declared.steps]
    max_batch_size = min(config.max_batch_size for config in configs)
    steps: list[dict[str, Any]] = []
    entries: dict[str, dict[str, dict[str, Any]]] = {"input": {}, "output": {}}
    for step, config in zip(declared.steps, configs, strict=True):
        steps.append({"model_name": step.model, "model_version": step.version or -1})
        for role, renames in (("input", step.inputs), ("output", step.outputs)):
            tensors = {entry.name: entry for entry in getattr(config, role)}
            if unknown := sorted(renames.keys() - tensors.keys()):
                message = f"Its step '{step.model}' has no {role} '{unknown[0]}'."
                raise BadInput("spec-invalid", name, message, suggest(unknown[0], tensors))
            steps[-1][f"{role}_map"] = {tensor: renames.get(tensor, tensor) for tensor in tensors}
            for tensor, entry in tensors.items():
                dims = list(entry.dims)
                if config.max_batch_size > 0 and not max_batch_size:
                    dims.insert(0, -1)  # An ensemble that does not batch has to write out its step's batch axis.
                shared = renames.get(tensor, tensor)
                entries[role].setdefault(shared, {"name": shared, "data_type": pbtxt.type_name(entry), "dims": dims})
    outputs = declared.outputs or [tensor for tensor in entries["output"] if tensor not in entries["input"]]
    for output in outputs:
        if output not in entries["output"]:
            message = f"No step gives its output '{output}'."
            raise BadInput("spec-invalid", name, message, suggest(output, entries["output"]))
    used = {*outputs, *entries["input"]}
    for wired in steps:  # Triton refuses a tensor that nothing reads.
        wired["output_map"] = {tensor: shared for tensor, shared in wired["output_map"].items() if shared in used}
    fields: dict[str, Any] = {
        "max_batch_size": max_batch_size,
        "input": [entry for tensor, entry in entries["input"].items() if tensor not in entries["output"]],
        "output": [entries["output"][tensor] for tensor in outputs],
        "ensemble_scheduling": {"step": steps},
    }
    fields |= declared.config
    record = EnsembleRecord(
        backend="ensemble",
        interface=config_interface(pbtxt.from_mapping(fields), declared.shapes, "the smallest that its steps allow"),
        **common_fields(name, fields, repo_settings),
    )
    return _with_checks(record, declared, repository / name), {"1/.keep": b""}


def with_pipeline(record: EnsembleRecord, declared: Ensemble, folder: Path) -> EnsembleRecord:
    """Add the pipeline to validate against. `declared` is as the spec states it, before any default is filled in."""
    if not declared.reference:
        return record
    model = open_pretrained(declared.reference)
    pipeline = refer(model.location, model.exported, model.digest, folder)
    return record.updated(pipeline=pipeline, pipeline_arguments=pipeline_arguments(declared))


def common_fields(name: str, config: dict[str, Any], repo_settings: RepositorySettings) -> dict[str, Any]:
    """Return the fields that the records of Python models, built-in steps and ensembles fill in alike."""
    return {
        "name": name,
        "model": name,
        "version": 1,
        "triton": repo_settings.triton,
        "image": repo_settings.image,
        "recipe": digest_of(config),
        "config": config,
    }


def _with_checks(record: AnyRecord, declared: PythonModel | Ensemble, folder: Path) -> AnyRecord:
    record = with_settings(record, declared, folder)
    # A stream's expected outputs have another shape than its responses. Validation reports what is left out.
    is_stream = pbtxt.from_mapping(record.config).model_transaction_policy.decoupled
    check_data(declared.updated(expected=None) if is_stream else declared, record.interface, None)
    return record
