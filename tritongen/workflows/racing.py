"""Two models up at the same time, on one server where they can share it, to compare their speed in turns."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from tritongen.benchmarking.speedup import compare_speed, speedup_findings
from tritongen.errors import BadInput
from tritongen.findings import Finding
from tritongen.inference.loaded import bring_up
from tritongen.inference.under_test import ModelUnderTest
from tritongen.records.results import Gate, Speedup
from tritongen.repository.listing import list_models
from tritongen.server.choice import choose_server
from tritongen.server.kinds import Server
from tritongen.workflows.testing import ModelTester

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
        ours = stack.enter_context(bring_up(first, side.subject, unload=False))
        theirs = stack.enter_context(bring_up(second, baseline.subject, unload=False))
        return compare_speed(ours, theirs, least)


def baseline_pairs(tester: ModelTester) -> list[Pair]:
    """Call this before any model is measured, so that a mistyped baseline costs no time."""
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
            tester.journal.findings.append(Finding("speed-inconclusive", "warning", subject.name, message))
        elif other.name != subject.name:
            pairs.append((subject, replace(subject, stored=other)))
    return pairs


def race_baselines(tester: ModelTester, pairs: Sequence[Pair]) -> None:
    journal = tester.journal
    for pair in pairs:
        if any(f.severity == "error" and f.subject in (pair[0].name, pair[1].name) for f in journal.findings):
            continue
        ours, theirs = (Side(journal.repository, subject, tester.server_for(subject.stored)) for subject in pair)
        speedup = race(ours, theirs, pair[0].settings.bench.min_speedup)
        findings = speedup_findings(speedup)
        journal.speedups.append(speedup)
        journal.findings += findings
        name, detail = f"speed against {speedup.baseline}", "".join(finding.message for finding in findings)
        if measured := next((taken for taken in journal.measurements if taken.model == speedup.model), None):
            journal.gates.append(Gate.of(measured, name, speedup.status, detail, least=speedup.min_speedup))
