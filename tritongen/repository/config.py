"""Generates config.pbtxt, as a pure function of a model's record."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from google.protobuf.message import Message

from tritongen import pbtxt, templating
from tritongen.datatypes import from_config, to_config
from tritongen.errors import BadInput, Failed, suggest
from tritongen.records.interface import ConfigInterface, Profile, Tensor
from tritongen.records.model import ModelRecord, OnnxRecord, plans_of
from tritongen.repository.cuda_graphs import generated_graph_fields
from tritongen.repository.sequence_batching import batcher_fields
from tritongen.targets.arch import config_key
from tritongen.targets.backends import backend


def served_tensors(record: ModelRecord) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Return the inputs that clients send and the outputs that they receive."""
    inputs, outputs = built_tensors(record)
    if isinstance(record, OnnxRecord) and (sequencing := record.interface.sequencing):
        inputs = tuple(tensor for tensor in inputs if record.source_name(tensor.name) not in sequencing.inputs)
        outputs = tuple(tensor for tensor in outputs if tensor.name not in sequencing.outputs)
    # A hand-written config may serve only some of the model's outputs.
    listed = {entry.get("name") for entry in record.config.get("output") or ()} if record.is_taken_over else None
    return inputs, tuple(tensor for tensor in outputs if not listed or tensor.name in listed)


def built_tensors(record: ModelRecord) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Return all the inputs and outputs as built.

    A plan may narrow a type or drop an input, and all plans must agree.
    """
    plans = plans_of(record)
    if not plans:
        interface = record.interface
        return tuple(map(interface.as_served, interface.inputs)), tuple(map(interface.as_served, interface.outputs))
    first = plans[0]
    for plan in plans[1:]:
        if differing := {*first.inputs, *first.outputs} ^ {*plan.inputs, *plan.outputs}:
            names = ", ".join(sorted({f"'{tensor.name}'" for tensor in differing}))
            message = f"The plans for {first.arch} and {plan.arch} differ in {names}, so no one config fits both."
            raise Failed("plans-disagree", record.name, message, "Serve them as separate models.")
    return first.inputs, first.outputs


def config_tensors(config: pbtxt.Config, role: str) -> tuple[Tensor, ...]:
    """Return the required inputs, or the outputs, with the shapes that the model sees."""
    return tuple(
        Tensor(name=entry.name, datatype=from_config(pbtxt.type_name(entry)), shape=inner_shape(config, entry))
        for entry in getattr(config, role)
        if not getattr(entry, "optional", False)
    )


def config_interface(config: pbtxt.Config, shapes: Profile, batching: str) -> ConfigInterface:
    """Return the interface that a config declares.

    `shapes` has the sizes to validate dynamic inputs at, and `batching` is the reason for the batch size.
    """
    return ConfigInterface(
        inputs=config_tensors(config, "input"),
        outputs=config_tensors(config, "output"),
        max_batch_size=config.max_batch_size,
        batching=batching,
        profiles=(shapes,),
    )


def inner_shape(config: pbtxt.Config, entry: pbtxt.Tensor) -> tuple[int, ...]:
    """Return the shape that the model sees: after any `reshape`, and with the batch axis."""
    dims = entry.reshape.shape if entry.HasField("reshape") else entry.dims
    return (-1, *dims) if config.max_batch_size else tuple(dims)


def fits_dims(shape: Sequence[int], dims: Sequence[int]) -> bool:
    """Return whether `dims`, in which -1 is any size, allow this shape."""
    return len(shape) == len(dims) and all(dim in (-1, size) for size, dim in zip(shape, dims, strict=True))


def shapes_agree(first: Sequence[int], second: Sequence[int]) -> bool:
    """Return whether one tensor can have both shapes. In either, -1 is any size."""
    return len(first) == len(second) and all(a == b or -1 in (a, b) for a, b in zip(first, second, strict=True))


def wire_shape(tensor: Tensor, batching: bool) -> tuple[int, ...]:
    """Return the shape that clients send.

    Triton's dims cannot be empty, so a scalar or one value a row gains an axis.
    """
    return (*tensor.shape, 1) if len(tensor.shape) == int(batching) else tensor.shape


def warmup_file(index: int) -> str:
    return f"input_{index}"


def warms_up(record: OnnxRecord) -> bool:
    """Return whether the config gets generated warm-up samples.

    It gets none if the spec's `config` overrides something that a sample depends on. Nor does a stateful model, since a
    warm-up request gets no state.
    """
    overridden = {"input", "sequence_batching", "model_warmup"} & record.config.keys()
    return record.warmup and bool(record.interface.values) and not overridden and not record.interface.sequencing


def model_config(record: ModelRecord) -> pbtxt.Config:
    traits = backend(record.backend)
    if record.is_taken_over:
        return _stated_config(record, {})
    if not isinstance(record, OnnxRecord):
        return _stated_config(record, {"name": record.name, **traits.selector})
    size = record.interface.max_batch_size
    inputs, outputs = served_tensors(record)
    shape_tensors = record.interface.shape_tensors if record.plans else {}
    fields: dict[str, Any] = {
        "name": record.name,
        **traits.selector,
        "max_batch_size": size,
        "input": [
            _tensor(tensor, size > 0) | {"is_shape_tensor": record.source_name(tensor.name) in shape_tensors}
            for tensor in inputs
        ],
        "output": [
            _tensor(tensor, size > 0) | {"label_filename": record.labels.get(tensor.name)} for tensor in outputs
        ],
        "cc_model_filenames": plan_names(record),
    }
    overrides = dict(record.config)
    if sequencing := record.interface.sequencing:
        built = {record.source_name(tensor.name): tensor for tensor in built_tensors(record)[0]}
        batcher = overrides.pop("sequence_batching", None) or {}
        fields["sequence_batching"] = batcher_fields(sequencing, built, size > 0, batcher)
    elif size > 1 and "sequence_batching" not in record.config:
        fields["dynamic_batching"] = {}
    if record.plans or record.instances:
        fields["instance_group"] = [_instance_group(record)]
    if traits.serves == "onnx" and record.is_converted and record.precision != "fp16":
        # Basic optimizations only: ONNX Runtime's fused kernels would not compute what the converted graph says.
        fields["optimization"] = {"graph": {"level": -1}}
    if record.plans and record.cuda_graphs:
        fields["optimization"] = {"cuda": generated_graph_fields(record)}
    if warms_up(record):
        fields["model_warmup"] = [_warmup(record, inputs, rows) for rows in sorted({1, usual_rows(record)})]
    for key, value in overrides.items():
        if key in ("input", "output"):
            value = _merged_tensors(record, key, fields[key], value)
        elif key == "instance_group" and value and record.plans:  # Plans need the GPU, and all their profiles.
            value = [fields[key][0] | group for group in value]
        fields[key] = value
    if fields["name"] != record.name:
        message = f"`config` names it '{fields['name']}', but Triton needs the folder's name."
        raise BadInput("spec-invalid", record.name, message, "Set `name` on the model instead.")
    return pbtxt.from_mapping(fields | record.tuned)


def _instance_group(record: OnnxRecord) -> dict[str, Any]:
    group: dict[str, Any] = {"count": record.instances or 1, "kind": "KIND_GPU" if record.plans else None}
    if not record.plans:
        return group
    if backend(record.backend).selects_profiles and len(record.interface.profiles) > 1:
        group["profile"] = [str(index) for index in range(len(record.interface.profiles))]
    if "dla_core" in record.plans[0].options:
        group["secondary_devices"] = [{"kind": "KIND_NVDLA", "device_id": record.plans[0].options["dla_core"]}]
    return group


def config_fields(config: pbtxt.Config) -> dict[str, Any]:
    """Return the config's fields as a spec's `config` holds them, with numbers as numbers."""
    fields = pbtxt.to_mapping(config)
    with suppress(pbtxt.FieldError):  # An enum's value may be a number that has no name.
        return pbtxt.checked_fields(fields)
    return fields


def plan_names(record: ModelRecord) -> dict[str, str]:
    """Return the config's `cc_model_filenames`."""
    return {config_key(plan.arch): plan.file for plan in plans_of(record)}


def _stated_config(record: ModelRecord, identity: dict[str, str]) -> pbtxt.Config:
    """Return the config of a model whose record holds all of it but the names of its plans and label files."""
    config = pbtxt.from_mapping({"cc_model_filenames": plan_names(record)} | record.config | record.tuned | identity)
    for entry in config.output:
        entry.label_filename = entry.label_filename or record.labels.get(entry.name, "")
    return config


def render(config: pbtxt.Config, batching: str) -> str:
    """Return the text of config.pbtxt. It is parsed back, to prove that no name has changed its meaning."""
    blocks = []
    for field, _ in config.ListFields():
        if field.name not in ("name", "platform", "backend", "max_batch_size", "input", "output"):
            blocks.append("\n".join(_lines(config, keep={field.name})))
    tensors = {
        role: [
            {"name": tensor.name, "lines": _lines(tensor, keep=set(tensor.DESCRIPTOR.fields_by_name) - {"name"})}
            for tensor in getattr(config, role[:-1])
        ]
        for role in ("inputs", "outputs")
    }
    text = templating.render("config.pbtxt.j2", config=config, batching=batching, blocks=blocks, **tensors)
    if pbtxt.parse(text) != config:
        raise AssertionError(f"The rendered config of '{config.name}' does not parse back to itself:\n{text}")
    return text


def _lines(message: Message, keep: set[str]) -> list[str]:
    part = type(message)()
    part.CopyFrom(message)
    for name in set(part.DESCRIPTOR.fields_by_name) - keep:
        part.ClearField(name)
    return pbtxt.to_text(part).rstrip("\n").split("\n") if part.ListFields() else []


def _tensor(tensor: Tensor, batching: bool) -> dict[str, Any]:
    shape = wire_shape(tensor, batching)
    dims = list(shape[1:] if batching else shape)
    fields: dict[str, Any] = {"name": tensor.name, "data_type": to_config(tensor.datatype), "dims": dims}
    if batching and len(tensor.shape) == 1:
        fields["reshape"] = {"shape": []}
    return fields


def usual_rows(record: ModelRecord) -> int:
    """Return the largest batch of the first profile, whose shapes the warm-up samples have."""
    size = record.interface.max_batch_size
    return min(size, *(sizes.max[0] for sizes in record.interface.profiles[0].values())) if size else 1


def _warmup(record: ModelRecord, inputs: Sequence[Tensor], rows: int) -> dict[str, Any]:
    first_axis = 1 if record.interface.max_batch_size > 0 else 0
    entries = {
        tensor.name: {
            "data_type": to_config(tensor.datatype),
            "dims": list(record.interface.profiles[0][record.source_name(tensor.name)].opt[first_axis:]) or [1],
            "input_data_file": warmup_file(index),
        }
        for index, tensor in enumerate(inputs)
    }
    return {"name": f"batch_{rows}", "batch_size": rows, "inputs": entries}


def _merged_tensors(
    record: ModelRecord, role: str, generated: list[dict[str, Any]], overrides: list[dict[str, Any]] | None
) -> list[dict[str, Any]]:
    if overrides is None:
        return []
    merged = {tensor["name"]: tensor for tensor in generated}
    for tensor in overrides:
        name = tensor.get("name", "")
        if name not in merged and not tensor.get("optional"):
            message = f"`config` sets the {role} '{name}', which the model does not have."
            raise BadInput("spec-invalid", record.name, message, suggest(name, merged))
        merged[name] = merged.get(name, {}) | tensor
    return list(merged.values())
