"""An ensemble against the models of its steps."""

from collections.abc import Mapping
from dataclasses import dataclass

from tritongen import pbtxt
from tritongen.errors import suggest
from tritongen.linting.ensemble_wiring import steps_of
from tritongen.linting.model import LintedModel
from tritongen.linting.outline import FieldPath
from tritongen.linting.tensors import entries, model_dims


@dataclass(frozen=True)
class _End:
    """One model's view of an ensemble tensor."""

    model: str
    data_type: str
    dims: list[int]
    batching: bool

    @property
    def full(self) -> list[int]:
        return [-1] * self.batching + self.dims


def check_members(ensemble: LintedModel, models: Mapping[str, LintedModel]) -> None:
    config = ensemble.config
    if cycle := _cycle_from(ensemble.name, models):
        message = f"There is a circular dependency between ensembles: {' -> '.join(cycle)}."
        ensemble.report("ensemble-cycle", message, "Break the circle.", ("ensemble_scheduling",))
        return
    ends = {
        entry.name: _End(ensemble.name, pbtxt.type_name(entry), model_dims(entry), config.max_batch_size > 0)
        for *_, entry in entries(config)
    }
    for at, step in (located for located in steps_of(config) if located[1].model_name):
        member = models.get(step.model_name)
        if member is None:
            message = f"The step's model '{step.model_name}' is not available in this repository."
            remedy = suggest(step.model_name, models) if len(models) < 20 else "Add it."
            # With namespaces or several --model-repository flags, it may be in another one.
            ensemble.report(
                "ensemble-model-missing", message, remedy, (*at, "model_name"), certain=not step.model_namespace
            )
        elif member.config is not None:
            _check_step(ensemble, at, step, member, ends)
    _check_decoupled(ensemble, models)


def _check_step(
    ensemble: LintedModel, at: FieldPath, step: pbtxt.Config, member: LintedModel, ends: dict[str, _End]
) -> None:
    if step.model_version != -1 and step.model_version not in member.versions and member.versions:
        message = (
            f"The step needs version {step.model_version} of '{member.name}', which is not loaded; "
            f"{member.versions} are."
        )
        remedy = "Use -1 for the latest, or change that model's version policy."
        ensemble.report("ensemble-model-missing", message, remedy, (*at, "model_version"), value="-1")
    size, most = member.config.max_batch_size, ensemble.config.max_batch_size
    if 0 < size < most:
        message = f"The ensemble allows a maximum batch size of {most}, but '{member.name}' only {size}."
        ensemble.report("ensemble-batch-size", message, "Lower the ensemble's.", ("max_batch_size",), value=str(size))
    for role, mapping in (("input", step.input_map), ("output", step.output_map)):
        tensors = {entry.name: entry for entry in getattr(member.config, role)}
        for name, shared in sorted(mapping.items()):
            entry = tensors.get(name)
            if entry is None and member.tensors_known:
                message = (
                    f"The ensemble tensor '{shared}' is mapped to a non-existing {role} '{name}' of '{member.name}'."
                )
                remedy = (
                    "The key is the step model's name, the value the ensemble's."
                    if shared in tensors
                    else suggest(name, tensors)
                )
                ensemble.report("ensemble-mapping", message, remedy, ensemble.map_entry((*at, f"{role}_map"), name))
            elif entry is not None and entry.data_type and entry.dims:
                end = _End(member.name, pbtxt.type_name(entry), list(entry.dims), size > 0)
                may_batch = not size and not member.tensors_known
                _compare(ensemble, (*at, f"{role}_map"), name, shared, ends.setdefault(shared, end), end, may_batch)
        for name in (n for n, entry in tensors.items() if role == "input" and n not in mapping and not entry.optional):
            message = f"The input '{name}' of '{member.name}' is not mapped to any ensemble tensor."
            ensemble.report("ensemble-mapping", message, "Add it to the step's `input_map`.", at)


def _compare(
    ensemble: LintedModel, at: FieldPath, key: str, tensor: str, first: _End, second: _End, may_batch: bool
) -> None:
    if first.data_type != second.data_type and first.data_type != "TYPE_INVALID":
        message = (
            f"Inconsistent data type: '{tensor}' is {first.data_type} in '{first.model}' and {second.data_type} "
            f"in '{second.model}'."
        )
        ensemble.report("ensemble-type", message, "Make them equal.", ensemble.map_entry(at, key))
    if _agree(first.full, second.full) or (may_batch and _agree(first.full, [-1, *second.dims])):
        return
    shapes = f"'{tensor}' is {first.full} in '{first.model}' and {second.full} in '{second.model}'"
    if not _agree(first.dims, second.dims):
        ensemble.report(
            "ensemble-shape",
            f"Inconsistent shape: {shapes}.",
            "Make them equal, or add a `reshape`.",
            ensemble.map_entry(at, key),
        )
    elif not may_batch:
        message = f"{shapes}. Triton accepts that, but adds or drops the batch axis, and can return flattened answers."
        ensemble.report(
            "ensemble-batch-axis", message, "Let both batch, or write the axis into dims.", ensemble.map_entry(at, key)
        )


def _agree(first: list[int], second: list[int]) -> bool:
    return len(first) == len(second) and all(a == b or -1 in (a, b) for a, b in zip(first, second, strict=True))


def _members(name: str, models: Mapping[str, LintedModel]) -> list[str]:
    config = models[name].config if name in models else None
    return [step.model_name for _, step in steps_of(config)] if config is not None else []


def _cycle_from(start: str, models: Mapping[str, LintedModel]) -> list[str] | None:
    paths, seen = [[start]], set()
    for path in paths:
        for member in _members(path[-1], models):
            if member == start:
                return [*path, start]
            if member not in seen:
                seen.add(member)
                paths.append([*path, member])
    return None


def _is_decoupled(name: str, models: Mapping[str, LintedModel]) -> bool:
    """An ensemble counts as decoupled if any model inside it is decoupled."""
    reached = [name]
    for outer in reached:
        reached += [member for member in dict.fromkeys(_members(outer, models)) if member not in reached]
    configs = (models[member].config for member in reached if member in models)
    return any(config is not None and config.model_transaction_policy.decoupled for config in configs)


def _check_decoupled(ensemble: LintedModel, models: Mapping[str, LintedModel]) -> None:
    """Each decoupled step starts a stream of replies of its own, and streams cannot be joined."""
    config = ensemble.config
    streams: dict[str, FieldPath] = {entry.name: () for entry in config.input}
    waiting = dict(steps_of(config))
    joins = []
    while runnable := [at for at, step in waiting.items() if streams.keys() >= set(step.input_map.values())]:
        for at in runnable:
            step = waiting.pop(at)
            sources = {streams[name] for name in step.input_map.values()}
            joins += [(at, f"The step of '{step.model_name}'")] if len(sources) > 1 else []
            stream = at if _is_decoupled(step.model_name, models) else min(sources, default=())
            streams |= dict.fromkeys(step.output_map.values(), stream)
    if len({streams[entry.name] for entry in config.output if entry.name in streams}) > 1:
        joins.append((("output",), "The ensemble's reply"))
    for at, what in joins[:1]:
        message = f"{what} receives inputs that originate from different decoupled models."
        ensemble.report("ensemble-decoupled", message, "Keep each decoupled model's replies on one path.", at)
