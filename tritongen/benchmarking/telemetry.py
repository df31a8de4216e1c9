"""Reads the statistics of the server and the sensors of the GPU during a load."""

import statistics
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from tritongen.inference.loaded import LoadedModel
from tritongen.records.results import GpuUse, ServerTime
from tritongen.repository.sequence_batching import instance_count
from tritongen.server.client import Client, RequestFailed
from tritongen.targets.backends import backend

_PHASES = {"queue": "queue", "copy_in": "compute_input", "compute": "compute_infer", "copy_out": "compute_output"}


class Telemetry:
    """The statistics since this object was made. Make it before the load, so that its query delays no request."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._before = self._statistics(loaded)
        self._readings: dict[str, list[float]] = {"memory_mb": [], "utilization": [], "power_w": []}
        self._sensors = _sensors(loaded)

    def sample(self) -> None:
        for name, read in self._sensors.items():
            with suppress(Exception):  # Each GPU lacks some sensor, and NVML raises many kinds of error for that.
                self._readings[name].append(read())

    def gpu(self) -> GpuUse | None:
        means = {name: statistics.fmean(values) for name, values in self._readings.items() if values}
        return GpuUse(**means) if means else None

    def server(self) -> tuple[ServerTime | None, float | None]:
        """Return the server's milliseconds for each request, and the mean batch size."""
        before, after = self._before, self._statistics(self._loaded)
        if before is None or after is None or not (requests := after["requests"] - before["requests"]):
            return None, None
        times = ServerTime(**{name: (after[name] - before[name]) / requests / 1e6 for name in _PHASES})
        runs = after["runs"] - before["runs"]
        return times, (after["rows"] - before["rows"]) / runs if runs else None

    @staticmethod
    def _statistics(loaded: LoadedModel) -> dict[str, int] | None:
        with suppress(RequestFailed):
            reported = loaded.client.statistics(loaded.subject.name, loaded.subject.version)
            phases = reported.get("inference_stats", {})
            times = {name: int(phases.get(key, {}).get("ns", 0)) for name, key in _PHASES.items()}
            if (engine_ns := loaded.endpoint.engine_ns(loaded.subject.name)) is not None:
                times |= {"copy_in": times["copy_in"] + times["compute"] - engine_ns, "compute": engine_ns}
            return times | {
                "requests": int(phases.get("success", {}).get("count", 0)),
                "rows": int(reported.get("inference_count", 0)),
                "runs": int(reported.get("execution_count", 0)),
            }
        return None


class Totals(NamedTuple):
    rows: int
    busy_seconds: float
    """The sum over the model's instances."""


@dataclass(frozen=True)
class Step:
    """A model of an ensemble, as the server has loaded it."""

    client: Client
    name: str
    version: str
    instances: int
    is_code: bool

    def totals(self) -> Totals:
        with suppress(RequestFailed):
            reported = self.client.statistics(self.name, self.version)
            phases = [phase for phase in _PHASES.values() if phase != "queue"]
            times = (
                int(batch.get(phase, {}).get("ns", 0)) for batch in reported.get("batch_stats", ()) for phase in phases
            )
            return Totals(int(reported.get("inference_count", 0)), sum(times) / 1e9)
        return Totals(0, 0)


def steps_of(loaded: LoadedModel) -> list[Step]:
    """Return the ensemble itself, and then each model that computes for it, however deeply it is nested."""
    steps: list[Step] = []
    waiting = [(loaded.subject.name, loaded.subject.version)]
    for name, version in waiting:
        config = loaded.client.config(name, version)
        if not steps or not config.HasField("ensemble_scheduling"):
            is_code = backend(config.backend).serves == "code"
            steps.append(Step(loaded.client, name, version, instance_count(config), is_code))
        for step in config.ensemble_scheduling.step:
            member = (step.model_name, str(step.model_version) if step.model_version > 0 else "")
            if member not in waiting:
                waiting.append(member)
    return steps


def _sensors(loaded: LoadedModel) -> dict[str, Callable[[], float]]:
    if loaded.evidence.device == "cpu" or not loaded.endpoint.gpus:
        return {}
    import pynvml

    try:
        pynvml.nvmlInit()
        handles: list[Any] = [pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid) for gpu in loaded.endpoint.gpus]
    except pynvml.NVMLError:
        return {}
    # A MIG instance tells only its memory. The other readings of its GPU would count the neighbours' work.
    return {
        "memory_mb": lambda: max(pynvml.nvmlDeviceGetMemoryInfo(handle).used for handle in handles) / 2**20,
        "utilization": lambda: max(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu for handle in handles) / 100,
        "power_w": lambda: sum(pynvml.nvmlDeviceGetPowerUsage(handle) for handle in handles) / 1000,
    }
