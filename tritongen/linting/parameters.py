"""A model's `parameters` and its accelerators, against what its backend takes in the target release."""

from collections.abc import Sequence

from tritongen import pbtxt
from tritongen.errors import suggest
from tritongen.linting.model import LintedModel
from tritongen.linting.outline import FieldPath
from tritongen.targets.backend_parameters import (
    CPU_ACCELERATORS,
    GPU_ACCELERATORS,
    LAST_READ,
    MODEL_PARAMETERS,
    ONNXRUNTIME_ACCELERATORS,
    Accelerator,
    Parameter,
)
from tritongen.templating import quoted

_PRECISION_KEYS = {"trt_fp16_enable": "FP16", "trt_bf16_enable": "BF16", "trt_int8_enable": "INT8"}
"""ONNX Runtime's own names, which Triton does not take."""


def check_parameters(model: LintedModel) -> None:
    config = model.config
    known = [row for row in MODEL_PARAMETERS.get(config.backend, ()) if model.may_use_gpu or not row.needs_gpu]
    for key, parameter in sorted(config.parameters.items()):
        if rows := [row for row in known if row.key == key]:
            _check_value(model, model.map_entry(("parameters",), key), parameter.string_value, rows)
    if model.traits.serves == "onnx":
        fields = (GPU_ACCELERATORS, CPU_ACCELERATORS) if model.may_use_gpu else (CPU_ACCELERATORS,)
        for field in fields:
            for index, entry in enumerate(getattr(config.optimization.execution_accelerators, field)):
                _check_accelerator(model, ("optimization", "execution_accelerators", field, index), entry, field)


def _check_accelerator(
    model: LintedModel,
    at: FieldPath,
    entry: pbtxt.schema.ModelOptimizationPolicy.ExecutionAccelerators.Accelerator,
    field: str,
) -> None:
    accelerator = ONNXRUNTIME_ACCELERATORS.get(entry.name)
    triton_release = model.target.release
    if accelerator is None or accelerator.field != field:
        names = [other.name for other in ONNXRUNTIME_ACCELERATORS.values() if other.field == field]
        message = f"The ONNX Runtime backend has no {field} named '{entry.name}'."
        remedy = f"Move it to `{accelerator.field}`." if accelerator else suggest(entry.name, names)
        meant = quoted(entry.name.lower()) if entry.name.lower() in names else None
        model.report("accelerator-unknown", message, remedy, (*at, "name"), value=meant, certain=_is_in_tables(model))
    elif triton_release and triton_release.name < accelerator.since:
        message = (
            f"The accelerator '{entry.name}' came with Triton {accelerator.since}, so {triton_release.name} refuses it."
        )
        model.report("accelerator-unknown", message, "Remove it, or use a later release.", (*at, "name"))
    else:
        for key, text in sorted(entry.parameters.items()):
            _check_accelerator_parameter(model, model.map_entry((*at, "parameters"), key), accelerator, key, text)


def _check_accelerator_parameter(
    model: LintedModel, at: FieldPath, accelerator: Accelerator, key: str, text: str
) -> None:
    if accelerator.parameters is None:
        message = f"The backend reads no parameter of the accelerator '{accelerator.name}', so {key} has no effect."
        model.report("parameter-ignored", message, "Remove it.", at)
        return
    rows = [row for row in accelerator.parameters if row.key == key]
    if not rows:
        message = f"The accelerator '{accelerator.name}' has no parameter {key}."
        remedy = suggest(key, [row.key for row in accelerator.parameters])
        if key in _PRECISION_KEYS:
            remedy = f"Set precision_mode to {_PRECISION_KEYS[key]} on the accelerator 'tensorrt'."
        model.report("parameter-invalid", message, remedy, at, certain=_is_in_tables(model))
        return
    _check_value(model, at, text, rows)
    if key in accelerator.overwritten:
        message = f"The backend overwrites the accelerator's {key}, so it has no effect here."
        model.report("parameter-ignored", message, "Set it among the model's own `parameters`.", at)


def _check_value(model: LintedModel, at: FieldPath, text: str, rows: Sequence[Parameter]) -> None:
    """Check a parameter's value against the `rows` of its key, which come oldest first.

    Without a Triton release, a value that any Triton release takes is accepted.
    """
    key, triton_release = rows[0].key, model.target.release
    in_force = rows
    if triton_release:
        in_force = [row for row in rows if row.since <= triton_release.name][-1:]
        if not in_force:
            message = f"The parameter {key} came with Triton {rows[0].since}, so {triton_release.name} refuses it."
            model.report("parameter-invalid", message, "Remove it, or use a later release.", at)
            return
    if any(row.values.allow(text) for row in in_force):
        return
    refuser = f"Triton {triton_release.name}" if triton_release else "the backend"
    message = f"The parameter {key} is '{text}', which {refuser} refuses."
    remedy = f"Give {in_force[-1].values.description}."
    if later := [row.since for row in rows if row.since > in_force[-1].since and row.values.allow(text)]:
        remedy += f" Triton takes '{text}' from {later[0]} on."
    model.report("parameter-invalid", message, remedy, at, certain=_is_in_tables(model))


def _is_in_tables(model: LintedModel) -> bool:
    return model.target.release is None or model.target.release.name <= LAST_READ
