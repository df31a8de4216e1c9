"""A config against its TensorRT plans: their headers, and tritongen's records where there are any."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tritongen import pbtxt
from tritongen.errors import BadInput, suggest
from tritongen.files.digests import file_digest
from tritongen.linting.layout import model_file
from tritongen.linting.model import LintedModel, listed
from tritongen.linting.supplied import check_ragged, check_supplied, supplied_inputs
from tritongen.linting.tensors import check_type, entries, model_dims
from tritongen.records.interface import narrow_profiles
from tritongen.records.model import PlanRecord
from tritongen.targets.arch import config_key, parse_arch
from tritongen.targets.backends import backend
from tritongen.targets.plan_header import read_plan_header
from tritongen.targets.releases import loads_plan
from tritongen.templating import quoted

_TYPES_SINCE = {"TYPE_INT64": "24.05", "TYPE_BF16": "24.06"}
_INT64_SHAPES_SINCE = "24.07"
_VALID_KEY = re.compile(r"[1-9]\d?\.\d")
_TYPES = {"TYPE_INVALID", "TYPE_FP32", "TYPE_FP16", "TYPE_INT32", "TYPE_INT8", "TYPE_UINT8", "TYPE_BOOL", *_TYPES_SINCE}


def check_plans(model: LintedModel) -> None:
    config, default = model.config, model.config.default_model_filename or "model.plan"
    _check_types(model)
    for version in model.versions:
        has_default = (model.folder / str(version) / default).is_file()
        plans: dict[Path, str | None] = {}
        if (has_default or not config.cc_model_filenames) and (path := model_file(model, version, default)):
            plans[path] = None
        for key, name in sorted(config.cc_model_filenames.items()):
            at = model.map_entry(("cc_model_filenames",), key) if not _is_valid_entry(model, version, key, name) else ()
            _check_key(model, key, at)
            if path := model_file(model, version, name, at or ("cc_model_filenames",)):
                plans[path] = key
        records = {path: _record_of(path) for path in plans}
        versions = {_check_file(model, path, records[path]) for path in plans} - {None}
        if len(versions) > 1 and not model.has_error("plan-version"):
            message = (
                f"The plans are from TensorRT {' and '.join(sorted(map(str, versions)))}, and a server has only one."
            )
            model.report(
                "plan-version", message, "Keep one repository for each release.", ("cc_model_filenames",), certain=False
            )
        for path, record in records.items():
            if record:
                _check_against_record(model, record, path, plans[path])
        if plans and not any(records.values()) and not model.has_error():
            message = "The plans' tensors and profiles cannot be read without a GPU, so they were not checked."
            model.report("plan-unchecked", message, "`tritongen validate` checks them on a GPU.")
        _check_coverage(model, has_default, records.get(model.folder / str(version) / default))


def _is_valid_entry(model: LintedModel, version: int, key: str, name: str) -> bool:
    return bool(_VALID_KEY.fullmatch(key)) and (model.folder / str(version) / name).is_file()


def _check_types(model: LintedModel) -> None:
    triton_release = model.target.release if model.traits.is_in_stock_images else None
    for _, at, entry in entries(model.config):
        kind = pbtxt.type_name(entry)
        if kind not in _TYPES:
            message = f"'{entry.name}' is {kind}, which a TensorRT plan cannot take or give."
            model.report("type-unsupported", message, "Use the type that the plan binds.", (*at, "data_type"))
        elif triton_release and triton_release.name < _TYPES_SINCE.get(kind, ""):
            message = f"'{entry.name}' is {kind}, which plans have only from Triton {_TYPES_SINCE[kind]}."
            value, remedy = None, "Use a later release, or give the graph FP16 or FP32 inputs and outputs."
            if kind == "TYPE_INT64":
                value, remedy = "TYPE_INT32", "TensorRT 8 binds INT64 as INT32."
            model.report("type-unsupported", message, remedy, (*at, "data_type"), value=value)
        elif (
            triton_release
            and triton_release.name < _INT64_SHAPES_SINCE
            and kind == "TYPE_INT64"
            and _is_shape_input(model, entry)
        ):
            message = f"'{entry.name}' is an INT64 shape tensor, which Triton takes only from {_INT64_SHAPES_SINCE}."
            remedy = (
                f"Use a later release, or build it with --triton {triton_release.name}, which makes that input INT32."
            )
            model.report("type-unsupported", message, remedy, (*at, "data_type"))


def _is_shape_input(model: LintedModel, entry: Any) -> bool:
    return bool(entry.is_shape_tensor) and any(entry.name == listed_input.name for listed_input in model.config.input)


def _check_key(model: LintedModel, key: str, at: tuple[str | int, ...]) -> None:
    if _VALID_KEY.fullmatch(key):
        return
    right_key = None
    with suppress(ValueError):
        right_key = config_key(parse_arch(f"{key}.0" if key.isdecimal() and int(key) < 20 else key))
    message = f"The key '{key}' never matches a GPU, so its plan is never used."
    safe = right_key not in model.config.cc_model_filenames
    value = right_key and quoted(right_key)
    model.report("plan-key", message, "Write MAJOR.MINOR, such as 8.9.", (*at, "key"), value=value, safe=safe)


def _record_of(path: Path) -> PlanRecord | None:
    with suppress(BadInput):
        if path.with_suffix(".json").is_file():
            record = PlanRecord.load(path.with_suffix(".json"))
            return record if record.digest == file_digest(path) else None
    return None


def _check_file(model: LintedModel, path: Path, record: PlanRecord | None) -> str | None:
    """Check a plan's header, and return its TensorRT version if that is known."""
    header = read_plan_header(path)
    traits = model.traits
    triton_release = model.target.release
    if header is None:
        model.report(
            "plan-invalid", "This is not a TensorRT plan.", "Build it again, or copy it in binary mode.", file=path
        )
        return None
    if header.prefix:
        message = (
            f"An exporter put {header.prefix} bytes of JSON metadata in front of the plan, and Triton cannot load that."
        )
        model.report("plan-prefixed", message, f"Cut it off: tail -c +{header.prefix + 1} {path.name}", file=path)
    if (header.size or 0) > (size := path.stat().st_size - header.prefix):
        message = f"The plan is truncated: it has {size:,} of its {header.size:,} bytes."
        model.report("plan-truncated", message, "Copy it again.", file=path)
    if header.library != traits.name:
        needed = backend(header.library)
        ((field, value),) = needed.selector.items()
        otherwise = "" if needed.is_in_stock_images else ", which no stock image has, or build it with classic TensorRT"
        message = f"This is a {needed.long_title} plan, which the {traits.name} backend cannot load."
        model.report("plan-library", message, f'Serve it with {field}: "{value}"{otherwise}.', file=path)
        return None
    version = header.version or (record.toolchain.version if record else None)
    if version and traits.is_in_stock_images and triton_release:
        compatible = bool(record and record.options.get("version_compatible"))
        from_image = bool(record and triton_release.is_image(record.toolchain.image))
        tensorrt = None if from_image else model.release_value("tensorrt", "plans' version")
        if tensorrt and not loads_plan(tensorrt, version, version_compatible=compatible):
            is_near = version.split(".")[:2] == tensorrt.split(".")[:2]
            message = f"The plan is from TensorRT {version}, but Triton {triton_release.name} has TensorRT {tensorrt}."
            remedy = f"Build it with --triton {triton_release.name}. A version-compatible plan loads on later versions."
            is_doubtful = is_near and "tensorrt" in triton_release.unconfirmed
            model.report("plan-version", message, remedy, file=path, certain=not is_doubtful)
    return version


def _check_against_record(model: LintedModel, record: PlanRecord, path: Path, key: str | None) -> None:
    config = model.config
    if key and key != config_key(record.arch) and "hardware_compatibility" not in record.options and "." in key:
        message = f"{path.name} was built for {config_key(record.arch)}, but is listed under {key}."
        model.report(
            "plan-key", message, "Build a plan for that architecture.", model.map_entry(("cc_model_filenames",), key)
        )
    supplied = {name for name, _ in supplied_inputs(config)}
    supplied |= {state.output_name for state in config.sequence_batching.state}
    scattered = {name for entry in config.batch_output for name in entry.target_name}
    inputs = {tensor.name: tensor for tensor in record.inputs}
    outputs = {tensor.name: tensor for tensor in record.outputs}
    check_supplied(model, inputs, outputs)
    for role, tensors in (("input", record.inputs), ("output", record.outputs)):
        named = {entry.name for entry in getattr(config, role)}
        missing = [tensor.name for tensor in tensors if tensor.name not in named | supplied]
        if missing and (named or not model.target.autocomplete):
            message = f"The plan has the {role}s {missing}, which the config must list."
            names = [model.place(role, index, "name") for index in range(len(getattr(config, role)))]
            model.report("tensor-missing", message, "Add them.", (role,), about=model.unlisted(role), relies_on=names)
    for role, at, entry in entries(config):
        provided = inputs if role == "input" else outputs
        if entry.name not in provided:
            message = f"The plan has no {role} '{entry.name}'."
            model.report("tensor-unknown", message, suggest(entry.name, provided), (*at, "name"))
            continue
        check_type(model, at, entry, provided[entry.name])
        if isinstance(entry, pbtxt.schema.ModelInput) and entry.allow_ragged_batch:
            check_ragged(model, at, provided[entry.name])
            continue
        if entry.name in scattered:
            continue
        shape, dims = list(provided[entry.name].shape), model_dims(entry)
        # Without max_batch_size, autocomplete takes dims that are one short for a sign of batching.
        batching = config.max_batch_size > 0 or (model.target.autocomplete and len(dims) == len(shape) - 1)
        full = [-1, *dims] if batching else dims
        if entry.dims and (
            len(full) != len(shape) or any(-1 not in (a, b) and a != b for a, b in zip(shape, full, strict=True))
        ):
            message = f"The plan has the shape {shape} for '{entry.name}', but the config gives {full}."
            value = listed(shape[batching:]) if shape[batching:] and not entry.HasField("reshape") else None
            model.report("dims-mismatch", message, "Use the plan's sizes.", (*at, "dims"), value=value, safe=True)
    _check_profiles(model, record)


def _check_profiles(model: LintedModel, record: PlanRecord) -> None:
    config = model.config
    for index, group in enumerate(config.instance_group or [None]):
        group_profiles = [int(text) for text in (group.profile if group else ()) if text.isdecimal()]
        chosen = group_profiles or ([0] if model.traits.selects_profiles else list(range(len(record.profiles))))
        if max(chosen) >= len(record.profiles):
            message = f"The profile {max(chosen)} is asked for, but the plan has only {len(record.profiles)}."
            model.report("plan-profile", message, "Profiles count from 0.", ("instance_group", index, "profile"))
            continue
        profiles = [record.profiles[number] for number in chosen]
        min_batch_sizes = [[(sizes.min or (1,))[0] for sizes in profile.values()] for profile in profiles]
        smallest = min(map(max, min_batch_sizes))
        largest = max(min((sizes.max or (1,))[0] for sizes in profile.values()) for profile in profiles)
        if config.max_batch_size > largest or (config.max_batch_size > 0 and smallest > 1):
            message = (
                f"max_batch_size is {config.max_batch_size}, but the plan takes only batches of {smallest} to "
                f"{largest}."
            )
            remedy = "Build it for 1 up to that size, or lower it."
            model.report(
                "plan-profile", message, remedy, ("max_batch_size",), value=str(largest) if smallest == 1 else None
            )
        elif narrow := narrow_profiles(profiles, config.max_batch_size):
            name, sizes = next(iter(narrow[0].items()))
            message = (
                f"Triton joins requests into batches of up to {config.max_batch_size} rows, but at the sizes of "
                f"{name}={sizes} the plan takes fewer. Every request of such a batch fails."
            )
            remedy = "Build it again, or lower max_batch_size."
            model.report("plan-profile", message, remedy, ("max_batch_size",), certain=False)
        for _, at, entry in entries(config):
            if not isinstance(entry, pbtxt.schema.ModelInput) or entry.allow_ragged_batch:
                continue
            for sizes in (profile[entry.name] for profile in profiles if entry.name in profile):
                axes = zip(model_dims(entry)[::-1], sizes.min[::-1], sizes.max[::-1], strict=False)
                if any(size > 0 and low < high and not low <= size <= high for size, low, high in axes):
                    message = f"The dims {list(entry.dims)} of '{entry.name}' lie outside the profile {sizes}."
                    model.report("plan-profile", message, "Use -1, or a size within it.", (*at, "dims"))


def _check_coverage(model: LintedModel, has_default: bool, default: PlanRecord | None) -> None:
    """Report the target architectures that have no plan."""
    keys = model.config.cc_model_filenames
    at = ("cc_model_filenames",)
    uncovered = [arch for arch in model.target.archs if config_key(arch) not in keys]
    uncovered = [arch for arch in uncovered if not default or default.arch != arch]
    if not uncovered or model.has_error("plan-key") or (model.has_error("model-file-missing") and not keys):
        return
    names = ", ".join(f"{arch} ({config_key(arch)})" for arch in uncovered)
    remedy = f"Build with --arch {','.join(uncovered)}, and merge."
    if not has_default or default:
        model.report("plan-coverage", f"There is no plan for {names}, so the model fails to load there.", remedy, at)
    elif len(uncovered) > 1 or keys:
        message = f"{names} would fall back to the default plan, which loads only on the architecture that built it."
        model.report("plan-coverage", message, remedy, at, certain=False)
