"""An ensemble against the models of its steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tritongen import pbtxt
from tritongen.errors import suggest
from tritongen.linting.ensemble_wiring import steps_of
from tritongen.linting.model import LintedModel
from tritongen.linting.outline import FieldPath
from tritongen.linting.root_causes import Place
from tritongen.linting.tensors import entries, model_dims
from tritongen.repository.config import shapes_agree


@dataclass(frozen=True)
class _TensorView:
    """One model's view of an ensemble tensor."""

    model: LintedModel
    at: FieldPath
    data_type: str
    dims: list[int]

    @property
    def full(self) -> list[int]:
        return [-1, *self.dims] if self.model.config.max_batch_size > 0 else self.dims

    @property
    def type_places(self) -> list[Place]:
        return [self.model.place(*self.at, "data_type")]

    @property
    def shape_places(self) -> list[Place]:
        model = self.model
        return [model.place(*self.at, "dims"), model.place(*self.at, "reshape"), model.whether_it_batches]


def check_members(ensemble: LintedModel, models: Mapping[str, LintedModel]) -> None:
    config = ensemble.config
    if cycle := _cycle_from(ensemble.name, models):
        message = f"There is a circular dependency between ensembles: {' -> '.join(cycle)}."
        about = (min(cycle), "ensemble_scheduling")
        ensemble.report("ensemble-cycle", message, "Break the circle.", ("ensemble_scheduling",), about=about)
        return
    views = {
        entry.name: _TensorView(ensemble, at, pbtxt.type_name(entry), model_dims(entry))
        for _, at, entry in entries(config)
    }
    members = []
    for at, step in steps_of(config):
        if not step.model_name:
            continue
        member = models.get(step.model_name)
        if member is None:
            message = f"The step's model '{step.model_name}' is not available in this repository."
            remedy = suggest(step.model_name, models) if len(models) < 20 else "Add it."
            # With namespaces or several --model-repository flags, it may be in another one.
            ensemble.report(
                "ensemble-model-missing",
                message,
                remedy,
                (*at, "model_name"),
                certain=not step.model_namespace,
                about=(step.model_name,),
            )
        elif member.is_parsed:
            members.append(member)
            _check_version(ensemble, at, step, member)
            for role in ("input", "output"):
                _check_names(ensemble, at, step, member, role)
                _check_views(ensemble, at, step, member, role, views)
    _check_batch_size(ensemble, members)
    _check_decoupled(ensemble, models)


def _check_version(ensemble: LintedModel, at: FieldPath, step: pbtxt.Step, member: LintedModel) -> None:
    if step.model_version != -1 and step.model_version not in member.versions and member.versions:
        message = (
            f"The step needs version {step.model_version} of '{member.name}', which is not loaded; "
            f"{member.versions} are."
        )
        remedy = "Use -1 for the latest, or change that model's version policy."
        ensemble.report("ensemble-model-missing", message, remedy, (*at, "model_version"), value="-1")


def _check_batch_size(ensemble: LintedModel, members: Sequence[LintedModel]) -> None:
    max_batch_size = ensemble.config.max_batch_size
    smaller = [member for member in members if 0 < member.config.max_batch_size < max_batch_size]
    for member in sorted(smaller, key=lambda member: member.config.max_batch_size):
        size = member.config.max_batch_size
        relies_on = [member.place("max_batch_size")]
        message = f"The ensemble allows a maximum batch size of {max_batch_size}, but '{member.name}' only {size}."
        remedy = "Lower the ensemble's."
        ensemble.report(
            "ensemble-batch-size", message, remedy, ("max_batch_size",), value=str(size), relies_on=relies_on
        )


def _check_names(ensemble: LintedModel, at: FieldPath, step: pbtxt.Step, member: LintedModel, role: str) -> None:
    map_at = (*at, f"{role}_map")
    mapping = getattr(step, f"{role}_map")
    tensors = {entry.name: entry for entry in getattr(member.config, role)}
    unknown = [name for name in sorted(mapping) if name not in tensors] if member.tensors_known else []
    # Until a model has a backend, nobody can tell what autocomplete would add to its config.
    relies_on = [*member.tensor_names(role), *member.backend_choice, member.place("versions")]
    for name in unknown:
        message = (
            f"The ensemble tensor '{mapping[name]}' is mapped to a non-existing {role} '{name}' of '{member.name}'."
        )
        about = ensemble.place(*map_at, name)
        if not tensors:
            remedy = f"List the {role}s of '{member.name}' in its config."
            about = member.place("every tensor")
        elif mapping[name] in tensors:
            remedy = "The key is the step model's name, the value the ensemble's."
        else:
            remedy = suggest(name, tensors)
        entry_at = ensemble.map_entry(map_at, name)
        ensemble.report("ensemble-mapping", message, remedy, entry_at, about=about, relies_on=relies_on)
    if role == "output" or unknown or not mapping:  # A mistyped key also leaves the input that it meant unmapped.
        return
    unmapped = [name for name, entry in tensors.items() if name not in mapping and not entry.optional]
    for name in unmapped:
        message = f"The input '{name}' of '{member.name}' is not mapped to any ensemble tensor."
        remedy = "Add it to the step's `input_map`."
        about = ensemble.place(*map_at, name)
        ensemble.report("ensemble-mapping", message, remedy, at, about=about, relies_on=member.tensor_names(role))


def _check_views(
    ensemble: LintedModel,
    at: FieldPath,
    step: pbtxt.Step,
    member: LintedModel,
    role: str,
    views: dict[str, _TensorView],
) -> None:
    """Check a step's tensors against `views`, which holds the first view of each ensemble tensor."""
    mapping = getattr(step, f"{role}_map")
    for index, entry in enumerate(getattr(member.config, role)):
        if entry.name in mapping and entry.data_type and entry.dims:
            tensor = mapping[entry.name]
            view = _TensorView(member, (role, index), pbtxt.type_name(entry), list(entry.dims))
            _compare(ensemble, (*at, f"{role}_map"), entry.name, tensor, views.setdefault(tensor, view), view)


def _compare(
    ensemble: LintedModel, at: FieldPath, key: str, tensor: str, first: _TensorView, second: _TensorView
) -> None:
    def report(code: str, message: str, remedy: str, relies_on: list[Place]) -> None:
        about = ensemble.place("ensemble tensor", tensor, code)
        ensemble.report(code, message, remedy, ensemble.map_entry(at, key), about=about, relies_on=relies_on)

    first_name, second_name = first.model.name, second.model.name
    if first.data_type != second.data_type and first.data_type != "TYPE_INVALID":
        message = (
            f"Inconsistent data type: '{tensor}' is {first.data_type} in '{first_name}' and {second.data_type} "
            f"in '{second_name}'."
        )
        report("ensemble-type", message, "Make them equal.", first.type_places + second.type_places)
    may_batch = not second.model.config.max_batch_size and not second.model.tensors_known
    if shapes_agree(first.full, second.full) or (may_batch and shapes_agree(first.full, [-1, *second.dims])):
        return
    shapes = f"'{tensor}' is {first.full} in '{first_name}' and {second.full} in '{second_name}'"
    relies_on = first.shape_places + second.shape_places
    if not shapes_agree(first.dims, second.dims):
        report("ensemble-shape", f"Inconsistent shape: {shapes}.", "Make them equal, or add a `reshape`.", relies_on)
    elif not may_batch:
        message = f"{shapes}. Triton accepts that, but adds or drops the batch axis, and can return flattened answers."
        report("ensemble-batch-axis", message, "Let both batch, or write the axis into dims.", relies_on)


def _members(name: str, models: Mapping[str, LintedModel]) -> list[str]:
    return [step.model_name for _, step in steps_of(models[name].config)] if name in models else []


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
    """Return whether a model is decoupled, or is an ensemble with a decoupled model anywhere inside it."""
    reached = [name]
    for outer in reached:
        reached += [member for member in dict.fromkeys(_members(outer, models)) if member not in reached]
    configs = (models[member].config for member in reached if member in models)
    return any(config.model_transaction_policy.decoupled for config in configs)


def _check_decoupled(ensemble: LintedModel, models: Mapping[str, LintedModel]) -> None:
    """Report the first place that joins the replies of different decoupled models.

    Each decoupled step starts a stream of replies of its own, and streams cannot be joined.
    """
    config = ensemble.config
    streams: dict[str, FieldPath] = {entry.name: () for entry in config.input}
    waiting = dict(steps_of(config))
    joins = []
    while runnable := [at for at, step in waiting.items() if streams.keys() >= set(step.input_map.values())]:
        for at in runnable:
            step = waiting.pop(at)
            sources = {streams[name] for name in step.input_map.values()}
            if len(sources) > 1:
                joins.append((at, f"The step of '{step.model_name}'"))
            stream = at if _is_decoupled(step.model_name, models) else min(sources, default=())
            streams |= dict.fromkeys(step.output_map.values(), stream)
    if len({streams[entry.name] for entry in config.output if entry.name in streams}) > 1:
        joins.append((("output",), "The ensemble's reply"))
    if joins:
        at, what = joins[0]
        message = f"{what} receives inputs that originate from different decoupled models."
        ensemble.report("ensemble-decoupled", message, "Keep each decoupled model's replies on one path.", at)
