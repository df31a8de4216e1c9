"""Two models up at the same time, on one server where they can share it, to compare their speed in turns."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tritongen.measure.live import bring_up
from tritongen.measure.speedup import compare_speed
from tritongen.measure.subject import Subject
from tritongen.records.results import Speedup
from tritongen.server.choice import ServerOptions, server_groups, start


@dataclass(frozen=True)
class Side:
    repository: Path
    subject: Subject
    options: ServerOptions


def race(server: str, side: Side, baseline: Side, least: float | None) -> Speedup:
    models = [side.subject.stored, baseline.subject.stored]
    is_shared = (side.repository, side.options) == (baseline.repository, baseline.options) and len(
        server_groups(server, models)
    ) == 1
    with ExitStack() as stack:
        first = stack.enter_context(start(server, side.repository, models if is_shared else models[:1], side.options))
        second = (
            first
            if is_shared
            else stack.enter_context(
                start(baseline.options.server or server, baseline.repository, models[1:], baseline.options)
            )
        )
        ours, theirs = (
            stack.enter_context(bring_up(*each, unload=False))
            for each in ((first, side.subject), (second, baseline.subject))
        )
        return compare_speed(ours, theirs, least)
