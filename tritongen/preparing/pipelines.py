"""The spec's Python models and ensembles. An ensemble's inputs and outputs follow from its steps."""

import graphlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tritongen import pbtxt
from tritongen.data.samples import Samples
from tritongen.errors import BadInput, suggest
from tritongen.files.digests import digest_of
from tritongen.files.text import require_file
from tritongen.preparing.checks import check_data, check_fields
from tritongen.pretrained.model import open_pretrained
from tritongen.pretrained.services import pipeline_arguments
from tritongen.records.interface import Interface
from tritongen.records.model import ModelRecord
from tritongen.repository.config import config_tensors, model_config
from tritongen.repository.contents import Contents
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
    needs = {"requirements": declared.requirements, "calls": declared.calls}
    record = pipeline_record(repository / name, declared, fields, repo_settings, **needs)
    shipment = Shipment.of(files_in(source) if source.is_dir() else {"model.py": source})
    shipment.check_complete(name, model_config(record))
    return record, {f"1/{file}": content for file, content in shipment.files.items()}


def ensemble_order(ensembles: Mapping[str, Ensemble]) -> list[str]:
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
    for model in (step.model for step in declared.steps if step.model and step.model not in members):
        message = f"Its step '{model}' is not a model of this spec."
        raise BadInput("spec-invalid", name, message, suggest(model, members))


def ensemble(
    name: str,
    declared: Ensemble,
    members: Mapping[str, ModelRecord],
    repo_settings: RepositorySettings,
    repository: Path,
) -> Folder:
    """Its built-in steps must have become models."""
    check_members(name, declared, members)
    configs = [model_config(members[step.model or ""]) for step in declared.steps]
    size = min(config.max_batch_size for config in configs)
    steps: list[dict[str, Any]] = []
    ends: dict[str, dict[str, dict[str, Any]]] = {"input": {}, "output": {}}
    for step, config in zip(declared.steps, configs, strict=True):
        steps.append({"model_name": step.model, "model_version": step.version or -1})
        for role, renames in (("input", step.inputs), ("output", step.outputs)):
            tensors = {entry.name: entry for entry in getattr(config, role)}
            for wrong in sorted(renames.keys() - tensors.keys()):
                message = f"Its step '{step.model}' has no {role} '{wrong}'."
                raise BadInput("spec-invalid", name, message, suggest(wrong, tensors))
            steps[-1][f"{role}_map"] = {own: renames.get(own, own) for own in tensors}
            for own, entry in tensors.items():
                # A step's batch axis has to be written out in an ensemble that does not batch.
                dims = [-1] * (config.max_batch_size > 0 and not size) + list(entry.dims)
                shared = renames.get(own, own)
                ends[role].setdefault(shared, {"name": shared, "data_type": pbtxt.type_name(entry), "dims": dims})
    outputs = declared.outputs or [tensor for tensor in ends["output"] if tensor not in ends["input"]]
    for wrong in (tensor for tensor in outputs if tensor not in ends["output"]):
        raise BadInput("spec-invalid", name, f"No step gives its output '{wrong}'.", suggest(wrong, ends["output"]))
    for wired in steps:  # Triton refuses a tensor that nothing reads.
        wired["output_map"] = {own: t for own, t in wired["output_map"].items() if t in outputs or t in ends["input"]}
    fields = {
        "max_batch_size": size,
        "input": [entry for tensor, entry in ends["input"].items() if tensor not in ends["output"]],
        "output": [ends["output"][tensor] for tensor in outputs],
        "ensemble_scheduling": {"step": steps},
    }
    return pipeline_record(repository / name, declared, fields | declared.config, repo_settings), {"1/.keep": b""}


def reference_fields(declared: Ensemble, folder: Path) -> dict[str, Any]:
    """`declared` is as the spec states it, before any default is filled in."""
    if not declared.reference:
        return {}
    model = open_pretrained(declared.reference)
    reference = refer(model.location, model.exported, model.digest, folder)
    return {"pipeline": reference, "pipeline_arguments": pipeline_arguments(declared)}


def pipeline_record(
    folder: Path,
    declared: PythonModel | Ensemble,
    fields: dict[str, Any],
    repo_settings: RepositorySettings,
    **more: Any,
) -> ModelRecord:
    config, is_python = pbtxt.from_mapping(fields), isinstance(declared, PythonModel)
    interface = Interface(
        inputs=config_tensors(config, "input"),
        outputs=config_tensors(config, "output"),
        max_batch_size=config.max_batch_size,
        batching="as the spec declares" if is_python else "the smallest that its steps allow",
        profiles=(declared.shapes,),
        ir_version=0,
        opset=0,
    )
    samples = Samples(declared.data, declared.preprocess) if declared.data else None
    record = ModelRecord(
        name=folder.name,
        model=folder.name,
        version=1,
        backend="python" if is_python else "ensemble",
        precision="fp32",
        triton=repo_settings.triton,
        image=repo_settings.image,
        interface=interface,
        recipe=digest_of(fields),
        config=fields,
        **check_fields(declared, samples, [tensor.name for tensor in interface.outputs], folder) | more,
    )
    # A stream's expected outputs have another shape than its responses. Validation reports what is left out.
    is_stream = config.model_transaction_policy.decoupled
    check_data(declared.updated(expected=None) if is_stream else declared, interface, None)
    return record
