"""Writes the steps of an inner ensemble into the outer one, so that one config decides all that the outer one runs."""

import copy
from collections.abc import Mapping

from tritongen import pbtxt


def flattened(config: pbtxt.Config, inner: Mapping[str, pbtxt.Config]) -> pbtxt.Config:
    """Return the config with the steps of its inner ensembles inlined. The configs in `inner` are flat already."""
    steps = []
    for index, step in enumerate(config.ensemble_scheduling.step):
        if step.model_name in inner:
            steps += _inlined(step, inner[step.model_name], f"{step.model_name}.{index}.")
        else:
            steps.append(copy.deepcopy(step))
    flat = copy.deepcopy(config)
    del flat.ensemble_scheduling.step[:]
    flat.ensemble_scheduling.step.extend(_without_unread(steps, {output.name for output in config.output}))
    return flat


def _inlined(outer: pbtxt.Step, ensemble: pbtxt.Config, prefix: str) -> list[pbtxt.Step]:
    names = {**outer.input_map, **outer.output_map}
    not_given = {tensor.name for tensor in ensemble.input} - names.keys()
    steps = [copy.deepcopy(step) for step in ensemble.ensemble_scheduling.step]
    for tensors in (tensors for step in steps for tensors in (step.input_map, step.output_map)):
        for step_tensor, ensemble_tensor in list(tensors.items()):
            if ensemble_tensor in not_given:
                del tensors[step_tensor]
            else:
                tensors[step_tensor] = names.get(ensemble_tensor, prefix + ensemble_tensor)
    return steps


def _without_unread(steps: list[pbtxt.Step], outputs: set[str]) -> list[pbtxt.Step]:
    """Drop the outputs, and then the steps, that nothing reads.

    Triton refuses a tensor that nothing reads, and the outer ensemble need not use every output of the inner.
    """
    read = outputs | {ensemble_tensor for step in steps for ensemble_tensor in step.input_map.values()}
    for step in steps:
        for step_tensor in [
            step_tensor for step_tensor, ensemble_tensor in step.output_map.items() if ensemble_tensor not in read
        ]:
            del step.output_map[step_tensor]
    used = [step for step in steps if step.output_map]
    return used if len(used) == len(steps) else _without_unread(used, outputs)
