"""An ensemble by itself: its steps, and the way from its inputs to its outputs."""

from collections.abc import Iterator

from tritongen import pbtxt
from tritongen.linting.model import LintedModel
from tritongen.linting.outline import FieldPath


def steps_of(config: pbtxt.Config) -> Iterator[tuple[FieldPath, pbtxt.Config]]:
    for index, step in enumerate(config.ensemble_scheduling.step):
        yield ("ensemble_scheduling", "step", index), step


def check_wiring(model: LintedModel) -> None:
    config = model.config
    at: FieldPath = ("ensemble_scheduling",)
    if config.HasField("ensemble_scheduling") != model.is_ensemble:
        message = "An ensemble must set `ensemble_scheduling`."
        if not model.is_ensemble:
            message = "`ensemble_scheduling` cannot be set for a model whose platform is not ensemble."
        model.report("ensemble-config", message, 'platform: "ensemble" and `ensemble_scheduling` go together.', at)
    if not config.HasField("ensemble_scheduling") or not model.is_ensemble:
        return
    for field in (field.name for field, _ in config.ListFields()):
        if field in ("instance_group", "optimization", "model_warmup"):
            message = f"An ensemble may not specify `{field}`."
            model.report("ensemble-config", message, "Set it on the steps' models.", (field,))
    if not config.ensemble_scheduling.step:
        model.report("ensemble-config", "An ensemble must specify at least one `step`.", "Add one.", at)
        return
    for at, step in steps_of(config):
        for field in (field for field in ("model_name", "input_map", "output_map") if not getattr(step, field)):
            model.report("ensemble-step", f"Step {at[-1]} must specify '{field}'.", "Add it.", at)
    if not model.has_error("ensemble-step"):
        _check_flow(model)


def _check_flow(model: LintedModel) -> None:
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
    ready, waiting = {entry.name for entry in config.input}, [step for _, step in steps_of(config)]
    while runnable := [step for step in waiting if ready.issuperset(step.input_map.values())]:
        ready.update(name for step in runnable for name in step.output_map.values())
        waiting = [step for step in waiting if not any(step is done for done in runnable)]
    outputs = {entry.name for entry in config.output}
    for role in ("input", "output"):
        for index, entry in enumerate(getattr(config, role)):
            if entry.name not in reader and entry.name not in writer:
                message = f"The ensemble {role} '{entry.name}' is not used by any step."
                model.report("ensemble-tensor", message, "Map it, or remove it.", (role, index))
            elif entry.name not in ready:
                message = f"The ensemble output '{entry.name}' is not written: it cannot be reached from the inputs."
                model.report(
                    "ensemble-tensor", message, "Check the steps that lead to it for a gap or a cycle.", (role, index)
                )
    for name in sorted((reader.keys() | writer.keys()) - outputs):
        if name not in ready and name not in writer:
            message = f"The ensemble tensor '{name}' is unused or not connected: no input or step provides it."
            model.report(
                "ensemble-tensor", message, "Check its spelling. Map values are the ensemble's names.", reader[name]
            )
        elif name not in reader or (name not in ready and not model.has_error("ensemble-tensor")):
            message = f"The ensemble tensor '{name}' is unused: it leads to no output."
            model.report(
                "ensemble-tensor", message, "Remove it from the output map, or make it an output.", writer[name]
            )
