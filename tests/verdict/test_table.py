"""The same evidence, and the verdict that each command and report gives it."""

import re

import pytest
from records import record, saved
from rich.console import Console

import tritongen
from tritongen.comparison.changes import Thresholds
from tritongen.comparison.joining import with_matrix
from tritongen.comparison.standing import judged_in, still_standing
from tritongen.publishing.live_verdicts import paired_accuracy
from tritongen.records.checks import Metric
from tritongen.records.results import Gate, MetricResult
from tritongen.reports.files import render
from tritongen.reports.terminal import print_verdict
from tritongen.verdict.decision import conclude
from tritongen.verdict.rule import at_most


def metric(drop, interval, budget, **more):
    figures = {"value": 0.9 - drop, "reference": 0.9, "drop": drop, "drop_interval": interval, "samples": 500}
    return MetricResult(name="top-1", status=at_most(interval, budget), max_drop=budget, **figures, **more)


def scored(result, **options):
    results = record(**options)
    update = {"scores": {}, "metrics": (result,), "status": result.status}
    return results.updated(validations=(results.validations[0].updated(**update),))


@pytest.mark.server
@pytest.mark.parametrize("is_estimate", [False, True])
@pytest.mark.parametrize(
    ("drop", "interval", "status"),
    [
        (0.002, (-0.004, 0.008), "passed"),
        (0.008, (-0.02, 0.036), "inconclusive"),
        (0.012, (-0.01, 0.034), "inconclusive"),
        (0.02, (0.005, 0.035), "inconclusive"),
        (0.05, (0.03, 0.07), "failed"),
    ],
)
def test_a_drop_against_a_budget_of_one_point(drop, interval, status, is_estimate, tmp_path):
    result = metric(drop, interval, 0.1, is_estimate=is_estimate)  # Its own validation allowed more.
    before = scored(metric(0, (0, 0), 0.1, is_estimate=is_estimate), triton="24.04")
    assert headlines(tritongen.compare(saved(tmp_path, before, scored(result)))) == {status.title()}
    assert paired_accuracy(Metric(kind="top_k"), result, Thresholds()).status == status
    assert headlines(conclude(scored(metric(drop, interval, 0.01)), strict=True)) == {status.title()}


def headlines(results):
    """Of the terminal, the Markdown and the page."""
    console = Console(width=200)
    with console.capture() as terminal:
        print_verdict(results, console)
    markdown, page = (render(with_matrix(results), format).decode() for format in ("markdown", "html"))
    found = re.match(r"[\w ]+", terminal.get()), re.search(r"(?<=: ).*", markdown), re.search(r"(?<=<h1>)[\w ]+", page)
    return {match[0] for match in found}


def with_gate(status, name="speed"):
    results = record()
    return results.updated(gates=(Gate.of(results.measurements[0], name, status, "It is so."),))


def with_noisy_speed():
    results = record()
    return results.updated(measurements=(results.measurements[0].updated(status="inconclusive"),))


def with_a_gpu_missing():
    results = record()
    absent = results.validations[0].updated(status="not run", arch="sm75", device=None)
    return results.updated(validations=(*results.validations, absent))


def only_measured():
    return record().updated(command="bench", validations=(), builds=())


def only_built():
    return record().updated(command="build", validations=(), measurements=())


def crashed():
    return with_gate("failed", "answers under load")


# Each has the headline of the command itself, and its exit code with --no-strict and without; the exit code of a
# `compare` of its record; and whether a failed or inconclusive gate then stands against `publish`.
RUNS = {
    "all passed": (record, "Passed", 0, 0, 0, []),
    "an inconclusive validation": (lambda: record(status="inconclusive"), "Inconclusive", 0, 4, 4, []),
    "a GPU is missing": (with_a_gpu_missing, "Inconclusive", 0, 4, 4, []),
    "nothing ran": (lambda: record(status="not run").updated(measurements=()), "Nothing ran", 3, 3, 3, []),
    "a noisy speed that no gate reads": (with_noisy_speed, "Passed", 0, 0, 0, []),
    "an inconclusive gate": (lambda: with_gate("inconclusive"), "Inconclusive", 0, 4, 4, ["inconclusive"]),
    "a crash under load": (crashed, "Failed", 1, 1, 1, ["failed"]),
    "only measured": (only_measured, "Done", 0, 0, 4, []),
    "only built": (only_built, "Done", 0, 0, 3, []),
}


@pytest.mark.server
@pytest.mark.parametrize(("make", "shown", "lenient", "strict", "compared", "standing"), RUNS.values(), ids=RUNS)
def test_one_record_in_every_command(make, shown, lenient, strict, compared, standing, tmp_path):
    for is_strict, exit_code in ((False, lenient), (True, strict)):
        results = conclude(make(), strict=is_strict)
        assert (headlines(results), results.exit_code) == ({shown}, exit_code)
    assert tritongen.compare(saved(tmp_path, results)).exit_code == compared
    assert [found.status for found in still_standing(list(judged_in([results])))] == standing


@pytest.mark.parametrize(
    ("before", "after", "shown", "strict"),
    [
        ({}, {}, "Passed", 0),
        ({}, {"throughput": 970, "spread": 0.2}, "Inconclusive", 4),
        ({}, {"throughput": 850, "spread": 0.2}, "Inconclusive", 4),
        ({}, {"status": "inconclusive"}, "Inconclusive", 4),
        ({"status": "inconclusive"}, {}, "Passed", 0),
        ({"status": "failed"}, {}, "Passed", 0),
        ({}, {"load": 9}, "Passed", 0),
    ],
)
def test_a_release_against_its_baseline(before, after, shown, strict, tmp_path):
    folder = saved(tmp_path, record(triton="24.04", **before), record(**after))
    assert headlines(tritongen.compare(folder, strict=False)) == {shown}
    assert tritongen.compare(folder).exit_code == strict
