"""Two models up at the same time, on one server where they can share it, to compare their speed in turns."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from tritongen.benchmarking.speedup import compare_speed, speedup_gate
from tritongen.errors import BadInput, Failed, TritongenError
from tritongen.inference.loading import bring_up
from tritongen.inference.under_test import ModelUnderTest
from tritongen.proving.tester import ModelTester
from tritongen.records.results import Speedup
from tritongen.repository.listing import list_models
from tritongen.server.choice import choose_server
from tritongen.server.kinds import Server
from tritongen.verdict.outcome import Outcome

Pair = tuple[ModelUnderTest, ModelUnderTest]
"""A model, and its baseline."""


@dataclass(frozen=True)
class Side:
    repository: Path
    subject: ModelUnderTest
    server: Server


def race(side: Side, baseline: Side, least: float | None) -> Speedup:
    models = [side.subject.stored, baseline.subject.stored]
    is_alike = (side.repository, side.server) == (baseline.repository, baseline.server)
    with ExitStack() as stack:
        if is_alike and len(side.server.groups(models)) == 1:
            first = second = stack.enter_context(side.server.start(side.repository, models))
        else:
            first = stack.enter_context(side.server.start(side.repository, models[:1]))
            second = stack.enter_context(baseline.server.start(baseline.repository, models[1:]))
        loaded = stack.enter_context(bring_up(first, side.subject, unload=False))
        loaded_baseline = stack.enter_context(bring_up(second, baseline.subject, unload=False))
        return compare_speed(loaded, loaded_baseline, least)


def race_each(pairs: Sequence[tuple[Side, Side]], least: float) -> Iterator[tuple[str, Speedup | Failed]]:
    """Race models of one repository against those of another. They share servers where they can."""
    pending = list(pairs)
    while pending:
        group = [pair for pair in pending if all(map(_shares_server, pending[0], pair))]
        try:
            with ExitStack() as stack:
                first, second = (
                    stack.enter_context(sides[0].server.start(sides[0].repository, [s.subject.stored for s in sides]))
                    for sides in zip(*group, strict=True)
                )
                for side, baseline in group:
                    with bring_up(first, side.subject) as loaded, bring_up(second, baseline.subject) as loaded_baseline:
                        speedup = compare_speed(loaded, loaded_baseline, least)
                    pending = [pair for pair in pending if pair[0] is not side]
                    yield side.subject.name, speedup
        except Failed as error:  # The next model gets new servers.
            failed = next((pair for pair in pending if any(pair is member for member in group)), None)
            if failed:
                pending = [pair for pair in pending if pair is not failed]
                yield failed[0].subject.name, error


def _shares_server(side: Side, other: Side) -> bool:
    models = [side.subject.stored, other.subject.stored]
    return side.server == other.server and len(side.server.groups(models)) == 1


def baseline_pairs(tester: ModelTester) -> list[Pair]:
    """Pair each model with its baseline. Call this before measuring, so that a mistyped baseline costs no time."""
    pairs, repository = [], tester.journal.repository
    for subject in tester.runnable():
        wanted, record = subject.settings.bench.baseline, subject.stored.record
        if wanted is None:
            if subject.settings.bench.min_speedup:
                raise BadInput("option-invalid", subject.name, "`min_speedup` has no `baseline`.", "Name one.")
            continue
        variant = f"{record.model}_{wanted}" if record else wanted
        (other,) = list_models(repository, [variant if (repository / variant).is_dir() else wanted])
        if reason := choose_server(tester.server_options, [other]).obstacle(other):
            message = f"Its baseline {other.name} cannot run, because {reason}."
            tester.journal.add_caveat(Outcome("not run", subject.name, message, "speed-inconclusive"))
        elif other.name != subject.name:
            pairs.append((subject, replace(subject, stored=other)))
    return pairs


def race_baselines(tester: ModelTester, pairs: Sequence[Pair]) -> None:
    journal = tester.journal
    failed = {finding.subject for finding in journal.findings if finding.severity == "error"}
    for model, baseline in pairs:
        measured = next((measurement for measurement in journal.measurements if measurement.model == model.name), None)
        if measured is None or failed & {model.name, baseline.name}:
            continue
        sides = [Side(journal.repository, subject, tester.server_for(subject.stored)) for subject in (model, baseline)]
        try:
            speedup = race(sides[0], sides[1], model.settings.bench.min_speedup)
        except TritongenError as error:
            journal.add_error(model.name, error)
            continue
        journal.speedups.append(speedup)
        journal.add_gate(measured, f"speed against {baseline.name}", speedup_gate(speedup), least=speedup.min_speedup)
