"""Checks that the versions of a model can share one config and one set of warm-up samples."""

import dataclasses
from collections.abc import Sequence

from tritongen import pbtxt
from tritongen.errors import BadInput
from tritongen.findings import Finding
from tritongen.preparing.models import PreparedModel
from tritongen.records.model import ModelRecord, OnnxRecord
from tritongen.repository.config import model_config, warms_up

_APART = "Serve them as separate models, or leave one version out."


def sharing_one_config(versions: Sequence[PreparedModel]) -> list[PreparedModel]:
    """Refuse versions that need different configs. If only their warm-up samples differ, turn warm-up off."""
    *older, highest = versions
    if not older:
        return [highest]
    without_warmup = [dataclasses.replace(model, record=model.record.updated(warmup=False)) for model in versions]
    if message := config_conflict([model.record for model in without_warmup]):
        sizes = {model.record.interface.max_batch_size for model in versions}
        remedy = f"Set `max_batch_size: {min(sizes)}`, which all of them can take." if len(sizes) > 1 else _APART
        raise BadInput("versions-disagree", highest.record.name, message, remedy)
    if all(_warmup(model.record) == _warmup(highest.record) for model in older):
        return list(versions)
    message = "Its versions take different values or sizes, so no one sample can warm them all up, and none is written."
    remedy = "Give a sample that they all take as `model_warmup` under `config`, or set `warmup: false`."
    finding = Finding("warmup-off", "warning", highest.record.name, message, remedy)
    return [*without_warmup[:-1], dataclasses.replace(without_warmup[-1], findings=[*highest.findings, finding])]


def config_conflict(records: Sequence[ModelRecord]) -> str | None:
    """Describe the first difference between the configs that the versions need."""
    *older, highest = records
    for record in older:
        first, second = _parts(record), _parts(highest)
        for key in first | second:
            if first.get(key) != second.get(key):
                return (
                    f"Triton gives all versions one config, but {key} is {first.get(key, 'absent')} in version "
                    f"{record.version}, and {second.get(key, 'absent')} in version {highest.version}."
                )
    return None


def _parts(record: ModelRecord) -> dict[str, object]:
    config = model_config(record)
    parts: dict[str, object] = {"max_batch_size": config.max_batch_size}
    for role in ("input", "output"):
        for entry in getattr(config, role):
            labels = f" with {entry.label_filename}" if getattr(entry, "label_filename", "") else ""
            reshaped = f" reshaped to {list(entry.reshape.shape)}" if entry.HasField("reshape") else ""
            parts[f"the {role} '{entry.name}'"] = f"{pbtxt.type_name(entry)} {list(entry.dims)}{reshaped}{labels}"
    return parts | {key: value for key, value in pbtxt.to_mapping(config).items() if key not in ("input", "output")}


def _warmup(record: OnnxRecord) -> object:
    """Return all that the warm-up samples and their entries in the config are made from."""
    interface = record.interface
    usual = [(name, sizes.opt, sizes.max[:1]) for name, sizes in interface.profiles[0].items()]
    return (interface.values, usual) if warms_up(record) else None
