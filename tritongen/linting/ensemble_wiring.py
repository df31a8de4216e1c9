"""An ensemble by itself: its steps, and the way from its inputs to its outputs."""

from collections.abc import Iterator

from tritongen import pbtxt
from tritongen.errors import suggest
from tritongen.linting.model import LintedModel
from tritongen.linting.outline import FieldPath


def steps_of(config: pbtxt.Config) -> Iterator[tuple[FieldPath, pbtxt.Step]]:
    for index, step in enumerate(config.ensemble_scheduling.step):
        yield ("ensemble_scheduling", "step", index), step


def check_wiring(model: LintedModel) -> None:
    config = model.config
    at: FieldPath = ("ensemble_scheduling",)
    if config.HasField("ensemble_scheduling") != model.is_ensemble:
        message = "An ensemble must set `ensemble_scheduling`."
        if not model.is_ensemble:
            message = "`ensemble_scheduling` cannot be set for a model whose platform is not ensemble."
        remedy = 'platform: "ensemble" and `ensemble_scheduling` go together.'
        model.report("ensemble-config", message, remedy, at, relies_on=[model.place("platform")])
    if not config.HasField("ensemble_scheduling") or not model.is_ensemble:
        return
    for descriptor, _ in config.ListFields():
        field = descriptor.name
        if field in ("instance_group", "optimization", "model_warmup"):
            message = f"An ensemble may not specify `{field}`."
            model.report("ensemble-config", message, "Set it on the steps' models.", (field,))
    if not config.ensemble_scheduling.step:
        model.report("ensemble-config", "An ensemble must specify at least one `step`.", "Add one.", at)
        return
    for at, step in steps_of(config):
        for field in ("model_name", "input_map", "output_map"):
            if not getattr(step, field):
                message = f"Step {at[-1]} must specify '{field}'."
                model.report("ensemble-step", message, "Add it.", at, about=model.place(*at, field))
    if not model.has_error("ensemble-step"):
        _check_flow(model)


def _check_flow(model: LintedModel) -> None:
    """Check that every tensor is written once and is used.

    A mistyped name leaves loose ends on both sides and cuts off all that follows, so only the break is reported.
    """
    config = model.config
    writer: dict[str, FieldPath] = {}
    reader: dict[str, FieldPath] = {}
    for at, step in steps_of(config):
        for name in sorted(step.output_map.values()):
            if name in writer:
                message = f"The ensemble tensor '{name}' appears in an output map more than once."
                model.report("ensemble-tensor", message, "Give each output a tensor of its own.", at)
            writer.setdefault(name, at)
        reader = dict.fromkeys(step.input_map.values(), at) | reader
    inputs = {entry.name: ("input", index) for index, entry in enumerate(config.input)}
    outputs = {entry.name: ("output", index) for index, entry in enumerate(config.output)}
    if model.has_error("ensemble-tensor") or "" in inputs or "" in outputs:
        return
    provided: dict[str, FieldPath] = {**writer, **inputs}
    needed: dict[str, FieldPath] = {**outputs, **reader}
    unused = [name for name in provided if name not in needed or (name not in reader and name not in writer)]
    if missing := [name for name in needed if name not in provided]:
        for name in missing:
            message = f"The ensemble tensor '{name}' is not written: no input or step provides it."
            remedy = suggest(name, unused) if unused else "Map a step's output to it, or make it an input."
            model.report("ensemble-tensor", message, remedy, needed[name])
    elif stuck := _steps_that_never_run(config):
        names = ", ".join(f"'{step.model_name}'" for step in stuck.values())
        message = f"The steps of {names} never run: there is a cycle among the tensors that they wait for."
        model.report("ensemble-tensor", message, "Break the cycle.", next(iter(stuck)))
    else:
        input_maps = [model.place(*at, "input_map") for at, _ in steps_of(config)]
        for name in unused:
            if name in inputs:
                message, remedy = f"The ensemble input '{name}' is not used by any step.", "Map it, or remove it."
            else:
                message = f"The ensemble tensor '{name}' is unused: it leads to no output."
                remedy = "Remove it from the output map, or make it an output."
            model.report("ensemble-tensor", message, remedy, provided[name], relies_on=input_maps)


def _steps_that_never_run(config: pbtxt.Config) -> dict[FieldPath, pbtxt.Step]:
    ready = {entry.name for entry in config.input}
    waiting = dict(steps_of(config))
    while runnable := [at for at, step in waiting.items() if ready.issuperset(step.input_map.values())]:
        for at in runnable:
            ready.update(waiting.pop(at).output_map.values())
    return waiting
