"""Writes the steps of an inner ensemble into the outer one, so that one config decides all that the outer one runs."""

import copy
from collections.abc import Mapping

from tritongen import pbtxt


def flattened(config: pbtxt.Config, inner: Mapping[str, pbtxt.Config]) -> pbtxt.Config:
    """`inner` holds the configs of the ensembles among its steps, which are flat already."""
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
        for own, shared in list(tensors.items()):
            if shared in not_given:
                del tensors[own]
            else:
                tensors[own] = names.get(shared, prefix + shared)
    return steps


def _without_unread(steps: list[pbtxt.Step], outputs: set[str]) -> list[pbtxt.Step]:
    """Triton refuses a tensor that nothing reads, and the outer ensemble need not use every output of the inner."""
    read = outputs | {shared for step in steps for shared in step.input_map.values()}
    for step in steps:
        for own in [own for own, shared in step.output_map.items() if shared not in read]:
            del step.output_map[own]
    used = [step for step in steps if step.output_map]
    return used if len(used) == len(steps) else _without_unread(used, outputs)
