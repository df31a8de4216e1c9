"""What a config reads from files beside it: labels, warm-up samples and initial states."""

import math
import os
import re
from pathlib import Path

from tritongen import pbtxt
from tritongen.datatypes import from_config
from tritongen.files.text import encoding_of, is_lfs_pointer
from tritongen.linting.layout import report_lfs_pointer
from tritongen.linting.model import LintedModel, listed
from tritongen.linting.outline import FieldPath
from tritongen.repository.config import fits_dims

_LABELS_READ = 8 << 20


def check_side_files(model: LintedModel) -> None:
    config = model.config
    for index, output in enumerate(config.output):
        if output.label_filename:
            _check_labels(model, ("output", index, "label_filename"), output)
    for index, sample in enumerate(() if model.is_ensemble else config.model_warmup):
        if sample.batch_size:  # Triton skips a sample of no rows.
            _check_warmup(model, ("model_warmup", index), sample)
    for index, state in enumerate(config.sequence_batching.state):
        _check_state(model, ("sequence_batching", "state", index), state)


def _inside(model: LintedModel, *parts: str) -> Path | None:
    """Return a path in the model's folder, or None if the path, or a link on it, leads out of that folder."""
    path = Path(os.path.normpath("/".join([str(model.folder), *parts]).replace("\0", "")))
    return path if path.resolve().is_relative_to(model.folder.resolve()) else None


def _check_labels(model: LintedModel, at: FieldPath, output: pbtxt.schema.ModelOutput) -> None:
    path = _inside(model, output.label_filename)
    if path is None or not path.is_file():
        where = "outside the model's folder" if path is None else "missing"
        message = f"The label file '{output.label_filename}' is {where}."
        file = model.folder / output.label_filename
        model.report("labels", message, "Put it beside config.pbtxt.", at, about=model.file_place(file))
        return
    if is_lfs_pointer(path):
        report_lfs_pointer(model, path, "the labels")
        return
    with path.open("rb") as stream:
        raw = stream.read(_LABELS_READ)
    count, classes = len(raw.rstrip().split(b"\n")), math.prod(output.dims)
    if encoding_of(raw) != "utf-8" or b"\r" in raw:
        message = "Triton keeps a byte order mark, UTF-16 or a carriage return as part of the labels."
        model.report("labels-misread", message, "Save it as UTF-8 with Unix line endings.", file=path)
    elif (
        min(output.dims, default=0) > 0
        and classes > 1
        and count not in (classes, *output.dims)
        and len(raw) < _LABELS_READ
    ):
        message = f"The label file has {count} lines, but output '{output.name}' has {classes} values."
        model.report("labels-misread", message, "Line n names class n, counted from 0.", at)


def _check_warmup(model: LintedModel, at: FieldPath, sample: pbtxt.schema.ModelWarmup) -> None:
    config = model.config
    label = f"Warm-up sample '{sample.name}'"
    inputs = {entry.name: entry for entry in config.input}
    missing = [name for name, entry in inputs.items() if name not in sample.inputs and not entry.optional]
    if missing:
        message = f"{label} has no data for the inputs {missing}."
        model.report("warmup", message, "Give every input.", at, relies_on=model.tensor_names("input"))
    if sample.batch_size > max(config.max_batch_size, 1) and model.tensors_known and model.traits.limits_warmup_batch:
        message = f"{label} has a batch of {sample.batch_size}, but max_batch_size is {config.max_batch_size}."
        model.report(
            "warmup", message, "Lower it.", (*at, "batch_size"), value=str(max(config.max_batch_size, 1)), certain=False
        )
    for name, warmup_input in sorted(sample.inputs.items()):
        entry, dims = inputs.get(name), list(warmup_input.dims)
        fault, remedy, field, value = None, "", None, None
        if any(size < 0 for size in dims):
            fault, remedy, field = "has a variable size", "Give concrete sizes.", "dims"
        elif warmup_input.WhichOneof("input_data_type") is None:
            fault, remedy = "has no data", "Set zero_data, random_data or input_data_file."
        elif entry and entry.data_type and warmup_input.data_type != entry.data_type:
            value, field = pbtxt.type_name(entry), "data_type"
            fault, remedy = f"is {pbtxt.type_name(warmup_input)}, but the input is {value}", "Make them equal."
        elif entry and entry.dims and not fits_dims(dims, list(entry.dims)):
            value, field = None if -1 in entry.dims else listed(entry.dims), "dims"
            fault, remedy = f"has dims {dims}, but the input has {list(entry.dims)}", "Leave the batch axis out."
        elif warmup_input.HasField("input_data_file"):
            fault = _file_fault(model, "warmup", warmup_input.input_data_file, warmup_input)
            remedy = "Give the raw bytes of one row."
        if fault:
            place = (*model.map_entry((*at, "inputs"), name), "value", *([field] if field else []))
            declared = [model.place("input", index) for index, other in enumerate(config.input) if other.name == name]
            model.report("warmup", f"{label}: '{name}' {fault}.", remedy, place, value=value, relies_on=declared)


def _check_state(model: LintedModel, at: FieldPath, state: pbtxt.State) -> None:
    faults: list[str | None] = ["has more than one initial state"] if len(state.initial_state) > 1 else []
    for initial in state.initial_state[:1]:
        if not initial.name:
            faults.append("has an initial state with no name")
        if initial.data_type != state.data_type:
            faults.append("has an initial state of another data type")
        if min(initial.dims, default=0) < 0 or not fits_dims(list(initial.dims), list(state.dims)):
            faults.append(f"has dims {list(state.dims)}, which the initial state's {list(initial.dims)} do not fix")
        if initial.WhichOneof("state_data") is None:
            faults.append("has an initial state with neither zero_data nor data_file")
        elif initial.HasField("data_file"):
            faults.append(_file_fault(model, "initial_state", initial.data_file, initial))
    for fault in filter(None, faults):
        model.report("sequence-state", f"The state '{state.input_name}' {fault}.", "Correct `initial_state`.", at)


def _file_fault(
    model: LintedModel,
    folder: str,
    name: str,
    tensor: pbtxt.schema.ModelWarmup.Input | pbtxt.schema.ModelSequenceBatching.InitialState,
) -> str | None:
    path = _inside(model, folder, name)
    if path is None or not path.is_file():
        return f"reads {folder}/{name}, which is not in the model's folder"
    bits = re.search(r"\d+", from_config(pbtxt.type_name(tensor)))
    needed = math.prod(tensor.dims) * (int(bits[0]) // 8 if bits else 1)
    if is_lfs_pointer(path):
        return f"reads {folder}/{name}, which is a Git LFS pointer"
    size = path.stat().st_size
    return f"needs {needed} bytes, but {folder}/{name} has {size}" if size < needed else None
