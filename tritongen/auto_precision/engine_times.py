"""Times several engines in turns, so that other work on the GPU slows all alike."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from tritongen.benchmarking.telemetry import Telemetry
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.sequences import one_sequence, play
from tritongen.server.client import new_sequence_id

Key = TypeVar("Key")
Timer = Callable[[], float | None]
"""Runs an engine once, and returns its milliseconds for a sample. None if that failed, or the server does not tell."""

_WARM_UP_ROUNDS, _LEAST_ROUNDS = 3, 20


def engine_timer(loaded: LoadedModel) -> Timer:
    """Return a timer that sends one full batch at a time, so that the compute time is the engine's alone."""
    rows = loaded.request_inputs.usual_rows
    feed = loaded.request_inputs.make(rows, 0)

    def milliseconds() -> float | None:
        telemetry = Telemetry(loaded)
        play(loaded, one_sequence([feed], new_sequence_id()))
        for _ in range(20):  # Triton counts a request a moment after it has answered.
            if times := telemetry.server()[0]:
                return times.compute / rows or None
            time.sleep(0.01)
        return None

    return milliseconds


def time_in_turns(
    timers: Mapping[Key, Timer], is_settled: Callable[[Mapping[Key, Sequence[float]]], bool], seconds: float
) -> dict[Key, list[float]]:
    """Return each engine's time in every round. After `_LEAST_ROUNDS`, stop once settled, or after `seconds`."""
    times: dict[Key, list[float]] = {key: [] for key in timers}
    rounds = -_WARM_UP_ROUNDS
    deadline = 0.0
    while times and (rounds < _LEAST_ROUNDS or (time.monotonic() < deadline and not is_settled(times))):
        # Every other round goes backwards, which cancels a steady drift too.
        for key in list(reversed(times) if rounds % 2 else times):
            if (ms := timers[key]()) is None:
                del times[key]
            elif rounds >= 0:
                times[key].append(ms)
        rounds += 1
        if rounds == _LEAST_ROUNDS:
            deadline = time.monotonic() + seconds
    return times
