"""Inputs and outputs, by the rules that Triton's core applies whatever the backend."""

from collections.abc import Iterator, Sequence

from tritongen import pbtxt
from tritongen.datatypes import to_config
from tritongen.linting.model import LintedModel, listed
from tritongen.linting.outline import FieldPath
from tritongen.records.interface import Tensor
from tritongen.targets.backends import TENSORRT

_BATCH_INPUT_TYPES = (pbtxt.schema.TYPE_INT32, pbtxt.schema.TYPE_FP32)


def entries(config: pbtxt.Config) -> Iterator[tuple[str, FieldPath, pbtxt.Tensor]]:
    for role in ("input", "output"):
        for index, entry in enumerate(getattr(config, role)):
            yield role, (role, index), entry


def model_dims(entry: pbtxt.Tensor) -> list[int]:
    """Return the dims that the model itself sees, after any `reshape` and without the batch axis."""
    return list(entry.reshape.shape if entry.HasField("reshape") else entry.dims)


def completes_tensors(model: LintedModel) -> bool:
    """Return whether the backend may fill in what an input or an output leaves out."""
    traits = model.traits
    if not model.target.autocomplete or not model.config.backend or not traits.completes_tensors:
        return False
    if traits.serves == "onnx":  # The ONNX rules have already completed the config from the graph.
        return False
    if traits.serves != "code":
        return True
    scripts = [model.folder / str(version) / model.config.default_model_filename for version in model.versions]
    present = [script for script in scripts if script.is_file()]
    return not present or any(b"auto_complete_config" in script.read_bytes() for script in present)


def check_tensors(model: LintedModel) -> None:
    config = model.config
    completed = completes_tensors(model)
    seen = set()
    if completed and model.traits.serves != "plans":
        model.tensors_known = False
    elif completed:
        model.tensors_known = all([config.input, config.output, *(e.dims and e.data_type for *_, e in entries(config))])
    for role, at, entry in entries(config):
        label = f"{role.capitalize()} '{entry.name}'"
        for field in ("name", "data_type", "dims"):
            if not getattr(entry, field) and (field == "name" or not completed):
                remedy = "Add it."
                if field == "dims":
                    remedy = "For one value a row, write dims: [ 1 ] and reshape: { shape: [ ] }."
                message = f"{label} must specify '{field}'."
                about = model.place(*at, field)
                model.report("tensor-incomplete", message, remedy, at, about=about, relies_on=model.backend_choice)
        if (role, entry.name) in seen:
            model.report("tensor-duplicate", f"{label} is listed twice.", "Remove one.", at)
        seen.add((role, entry.name))
        _check_sizes(model, at, entry, label, completed)
        _check_format(model, at, entry, label)
    _check_batch_io(model)


def check_type(model: LintedModel, at: FieldPath, entry: pbtxt.Tensor, tensor: Tensor) -> None:
    wanted = to_config(tensor.datatype)
    if entry.data_type and pbtxt.type_name(entry) != wanted:
        message = f"'{entry.name}' is {pbtxt.type_name(entry)} in the config, but {wanted} in the model."
        remedy = "Use the model's type; the precision inside does not change it."
        model.report("type-mismatch", message, remedy, (*at, "data_type"), value=wanted, safe=True)


def _check_sizes(model: LintedModel, at: FieldPath, entry: pbtxt.Tensor, label: str, completed: bool) -> None:
    valid = True
    for path, sizes in ((("dims",), entry.dims), (("reshape", "shape"), entry.reshape.shape)):
        if any(size < 1 and size != -1 for size in sizes):
            message = (
                f"{label} has {path[0]} {list(sizes)}; each dimension must be at least 1, or -1 for a variable size."
            )
            value = listed([size if size > 0 else -1 for size in sizes])
            model.report("dims-invalid", message, "Correct that size.", (*at, *path), value=value)
            valid = False
    if not valid or not entry.HasField("reshape") or not entry.dims:
        return
    dims = list(entry.dims)
    shape = list(entry.reshape.shape)
    at = (*at, "reshape")
    # Autocomplete may turn batching on, unless the config is explicit that there is none.
    may_batch = (completed or not model.tensors_known) and not model.outline.named("max_batch_size")
    if not shape and model.config.max_batch_size == 0 and not may_batch:
        message = f"{label} has an empty reshape, which is allowed only with batching."
        model.report("reshape-invalid", message, "For a scalar, write dims: [ 1 ] and no reshape.", at)
    elif dims.count(-1) != shape.count(-1) and -1 in dims and -1 in shape:
        message = f"{label} has a different number of variable-size dimensions in dims {dims} and reshape {shape}."
        model.report("reshape-invalid", message, "Give both the same number of -1.", at)
    elif _element_counts(dims) != _element_counts(shape):
        message = f"{label} has a different size for dims {dims} and reshape {shape}."
        model.report("reshape-invalid", message, "Both must hold the same number of elements around each -1.", at)


def _element_counts(sizes: Sequence[int]) -> list[int]:
    """Return the number of elements before, between and after the variable sizes."""
    counts = [1]
    for size in sizes:
        if size == -1:
            counts.append(1)
        else:
            counts[-1] *= size
    return counts


def _check_format(model: LintedModel, at: FieldPath, entry: pbtxt.Tensor, label: str) -> None:
    for field in ("format", "is_non_linear_format_io"):
        if getattr(entry, field, None) and entry.dims and len(entry.dims) != 3:
            message = f"{label} sets '{field}', which requires 3 dims, but has {len(entry.dims)}."
            model.report("format-invalid", message, f"Remove '{field}'.", (*at, field))
    for field in ("is_shape_tensor", "is_non_linear_format_io"):
        if getattr(entry, field) and model.config.platform != TENSORRT.platform:
            message = f"{label} sets '{field}', which only TensorRT takes."
            model.report("tensorrt-only", message, "Remove it.", (*at, field), relies_on=model.backend_choice)
    triton_release = model.target.release
    if entry.is_non_linear_format_io and triton_release and triton_release.name < "24.08":
        message = f"'is_non_linear_format_io' came with Triton 24.08, so {triton_release.name} cannot parse it."
        model.report("field-too-new", message, "Remove it, or use a later release.", (*at, "is_non_linear_format_io"))


def _check_batch_io(model: LintedModel) -> None:
    config = model.config
    inputs = {entry.name for entry in config.input}
    for field, code in (("batch_input", "batch-input"), ("batch_output", "batch-output")):
        for index, entry in enumerate(getattr(config, field)):
            at = (field, index)
            kind = entry.Kind.Name(entry.kind) if entry.kind in entry.Kind.values() else entry.kind
            if len(entry.source_input) != 1:
                message = f"The kind {kind} takes exactly 1 source input, but has {len(entry.source_input)}."
                model.report(code, message, "Give one `source_input`.", at)
            for name in entry.source_input:
                if name not in inputs and (inputs or model.tensors_known):
                    message, remedy = f"Unknown source input '{name}'.", "Name one of the inputs."
                    model.report(code, message, remedy, (*at, "source_input"), relies_on=model.tensor_names("input"))
            if field == "batch_input" and entry.data_type not in _BATCH_INPUT_TYPES:
                message = "A batch input's data type must be TYPE_INT32 or TYPE_FP32."
                model.report(code, message, "Choose one.", (*at, "data_type"))
            if field == "batch_output":
                _check_targets(model, at, entry.target_name)


def _check_targets(model: LintedModel, at: FieldPath, targets: Sequence[str]) -> None:
    """Check that a batch output's targets are outputs of the model, each named once."""
    outputs = {entry.name for entry in model.config.output}
    if not targets:
        model.report("batch-output", "A batch output has no target, which crashes Triton.", "Give a `target_name`.", at)
    at = (*at, "target_name")
    for name in sorted(set(targets)):
        if name not in outputs and (outputs or model.tensors_known):
            message, remedy = f"Unknown target output '{name}'.", "Name one of the outputs."
            model.report("batch-output", message, remedy, at, relies_on=model.tensor_names("output"))
        elif list(targets).count(name) > 1:
            model.report("batch-output", f"The target output '{name}' may be given only once.", "Remove one.", at)
