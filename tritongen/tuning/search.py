"""The search for the config, and the load, with the most throughput inside a latency and a memory budget."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tritongen import pbtxt
from tritongen.records.checks import Bench
from tritongen.records.results import Setting, Trial
from tritongen.repository.cuda_graphs import graph_fields
from tritongen.targets.backends import backend
from tritongen.tuning.crashes import crash_against
from tritongen.tuning.surrogate import expected_gain, fit

Space = dict[str, Sequence[Any]]
_LEAST_EXPECTED_GAIN = 0.001


def space_of(config: pbtxt.Config, rows: int, tries_graphs: bool, concurrencies: Sequence[int]) -> Space:
    """Return the values to try. The preferred batch size varies, but not `max_batch_size`, on which clients rely."""
    max_batch_size = config.max_batch_size
    batches_sequences = config.sequence_batching.HasField("oldest") and max_batch_size > 1
    has_batcher = config.HasField("dynamic_batching") or batches_sequences
    powers_of_two = [2**n for n in range(max_batch_size.bit_length())]
    sizes = sorted({size for size in (max_batch_size, *powers_of_two) if size >= rows}) or [0]
    loads = [2**n for n in range(max(4 * max_batch_size // rows, 8).bit_length())]
    return {
        "concurrency": sorted(concurrencies) or loads,
        "instances": (1, 2, 4),
        "batch_size": sizes if has_batcher else [0],
        "delay_us": (0, 200, 2000) if has_batcher else (0,),
        "cuda_graphs": (False, True) if tries_graphs else (False,),
    }


def all_settings(space: Space) -> list[Setting]:
    return [Setting(**dict(zip(space, values, strict=True))) for values in itertools.product(*space.values())]


def config_fields(config: pbtxt.Config, setting: Setting) -> dict[str, Any]:
    """Return the fields of `config` that a setting's instances and batching replace."""
    fields = pbtxt.to_mapping(config)
    changed: dict[str, Any] = {
        "instance_group": [group | {"count": setting.instances} for group in fields.get("instance_group", [{}])]
    }
    if setting.batch_size:
        batcher = {"preferred_batch_size": [setting.batch_size], "max_queue_delay_microseconds": setting.delay_us}
        if sequences := fields.get("sequence_batching"):
            changed["sequence_batching"] = sequences | {"oldest": sequences["oldest"] | batcher}
        else:
            changed["dynamic_batching"] = fields.get("dynamic_batching", {}) | batcher
    return changed


def optimization_fields(config: pbtxt.Config, served: pbtxt.Config, setting: Setting) -> dict[str, Any]:
    """Return the `optimization` field that turns CUDA graphs on or off, if it changes. A `graph_spec` is kept."""
    optimization = pbtxt.to_mapping(config.optimization)
    cuda = optimization.get("cuda", {})
    if setting.cuda_graphs:
        wanted = graph_fields(backend(served.backend), served.max_batch_size) | cuda | {"graphs": True}
    elif cuda.get("graphs"):
        wanted = cuda | {"graphs": False}
    else:
        return {}
    return {"optimization": optimization | {"cuda": wanted}} if wanted != cuda else {}


def excess(trial: Trial, budget: Bench) -> float:
    """Return the factor by which a trial exceeds its budget. At 1 or less, it is within the budget."""
    latency = trial.p99_ms / budget.max_p99_ms if budget.max_p99_ms else 0
    memory = (trial.memory_mb or 0) / budget.max_memory_mb if budget.max_memory_mb else 0
    return math.inf if trial.failure else max(latency, memory)


def merit(trial: Trial, budget: Bench) -> float:
    """Score a trial: by its throughput if it is within the budget, and otherwise below zero, by its excess."""
    return trial.throughput if excess(trial, budget) <= 1 else -excess(trial, budget)


def climb(space: Space, measure: Callable[[Setting], Trial], budget: Bench, most: int) -> list[Trial]:
    """Move to the best neighbour until none is better, in at most `most` measurements. Noise can stop it early."""
    tried: dict[Setting, Trial] = {}

    def value(setting: Setting) -> float:
        if setting not in tried and len(tried) < most:
            tried[setting] = measure(setting)
        return merit(tried[setting], budget) if setting in tried else -math.inf

    def moved(setting: Setting, key: str, steps: int) -> Setting:
        values = space[key]
        index = min(max(values.index(getattr(setting, key)) + steps, 0), len(values) - 1)
        return setting.updated(**{key: values[index]})

    def along(setting: Setting, *keys: str) -> Setting:
        """Raise the keys together for as long as that helps, and then lower them likewise."""
        for direction in (1, -1):
            while True:
                step = setting
                for key in keys:
                    step = moved(step, key, direction)
                if value(step) <= value(setting):
                    break
                setting = step
        return setting

    loads = space["concurrency"]
    best = Setting(
        concurrency=loads[len(loads) // 2], instances=space["instances"][0], batch_size=space["batch_size"][-1]
    )
    while True:
        start = best = along(best, "concurrency")
        # More instances, or larger batches, often pay only together with more load.
        for keys in (
            ["cuda_graphs"],
            ["instances"],
            ["batch_size"],
            ["delay_us"],
            ["instances", "concurrency"],
            ["batch_size", "concurrency"],
        ):
            best = along(best, *keys)
        best = max(best, moved(moved(best, "instances", 1), "batch_size", -1), key=value)
        if best == start:
            return list(tried.values())


def explore(
    space: Space, earlier_trials: Sequence[Trial], measure: Callable[[Setting], Trial], budget: Bench, most: int
) -> list[Trial]:
    """Try the setting with the highest expected gain until none is worth it. Return the trials, the best first."""
    settings = all_settings(space)
    trials = list(earlier_trials)
    points = {setting: [values.index(getattr(setting, key)) for key, values in space.items()] for setting in settings}
    while usable := [trial for trial in trials if trial.throughput and not trial.failure]:
        known, all_points = [points[trial.setting] for trial in usable], list(points.values())
        log_throughputs = fit(known, [math.log(trial.throughput) for trial in usable], all_points)
        log_excesses = fit(known, [math.log(max(excess(trial, budget), 0.2)) for trial in usable], all_points)
        speeds = dict(zip(settings, log_throughputs, strict=True))
        chance_within_budget = {
            setting: estimate.cdf(0) for setting, estimate in zip(settings, log_excesses, strict=True)
        }
        best = max((speeds[trial.setting].mean for trial in usable if excess(trial, budget) <= 1), default=None)
        gains = {
            setting: chance_within_budget[setting] * (1 if best is None else expected_gain(speeds[setting], best))
            for setting in settings
            if all(setting != trial.setting for trial in trials) and not crash_against(setting, trials)
        }
        if len(trials) >= most or max(gains.values(), default=0) < _LEAST_EXPECTED_GAIN:
            break
        trials.append(measure(max(gains, key=gains.__getitem__)))
    return sorted(trials, key=lambda trial: merit(trial, budget), reverse=True)


def front(trials: Sequence[Trial]) -> list[Trial]:
    """Return the Pareto front: the trials that no other beats in both throughput and latency, by rising latency."""
    kept: list[Trial] = []
    usable = (trial for trial in trials if not trial.failure and not crash_against(trial.setting, trials))
    for trial in sorted(usable, key=lambda trial: (trial.p99_ms, -trial.throughput)):
        if not kept or trial.throughput > kept[-1].throughput:
            kept.append(trial)
    return kept
