"""Validates one served model: runs its checks, and reports each outcome with what to do about it."""

from collections.abc import Iterator
from pathlib import Path

from tritongen.accuracy.metrics import describe_metric
from tritongen.findings import Finding
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.loading import attach
from tritongen.records.results import Check, Validation
from tritongen.repository.fingerprint import model_digest
from tritongen.validation import remedies
from tritongen.validation.checks import CheckRunner
from tritongen.validation.failures import read_failure
from tritongen.validation.framework import check_framework
from tritongen.validation.oracle import Oracle
from tritongen.validation.replay import replay
from tritongen.verdict.outcome import Outcome
from tritongen.verdict.rule import worst


def validate_model(loaded: LoadedModel) -> tuple[Validation, list[Finding]]:
    subject, oracle = loaded.subject, Oracle(loaded)
    runner = CheckRunner(loaded, oracle)
    with oracle.remembering():
        checks = [*runner.run(), *_step_checks(loaded, oracle)]
        framework, pipeline = check_framework(loaded, oracle) or (None, None)
    if framework:
        checks.append(framework)
    if subject.stored.is_unknown_older_version and not subject.reference_location:
        checks = [_excused(check) for check in checks]
    metrics = () if subject.stored.is_unknown_older_version else runner.metrics
    for narrowed in loaded.request_inputs.narrowed:
        runner.time_budget.leave_out(f"the sizes of '{narrowed}' outside --shape")
    details = {
        "checks": tuple(checks),
        "metrics": metrics,
        "reference_digest": runner.reference_digest,
        "inputs_digest": runner.inputs_digest,
        "source_digest": subject.source_digest,
        "pipeline": pipeline,
        "tolerance": loaded.limits.tolerance.updated(max_changed=loaded.limits.budget),
        "interface": loaded.wire.interface,
        "coverage": tuple(axis.coverage for axes in runner.axes for axis in axes),
        "left_out": tuple(runner.time_budget.left_out),
        "is_partial": runner.time_budget.is_partial,
        "has_reference": oracle.gap is None and loaded.is_repeatable,
        "calls": loaded.called(),
    }
    if loaded.evidence.model_digest not in (None, model_digest(subject.stored.reread(), loaded.evidence.arch)):
        details |= {"model_digest": None, "artifact_digest": None}  # It was replaced meanwhile, so this proves neither.
    # A check that does not apply, such as the protocol that a URL lacks, is listed as not run and decides nothing.
    status = worst(
        [*(check.status for check in checks if check.status != "not run"), *(metric.status for metric in metrics)]
    )
    validation = Validation(**dict(loaded.evidence) | details, status=status)
    findings = [finding for outcome in _outcomes(loaded, validation, oracle) for finding in outcome.findings()]
    findings += undeclared_calls(loaded)
    if validation.left_out:
        message = f"Not tried: {'; '.join(validation.left_out)}."
        remedy = "Leave --shape out." if loaded.request_inputs.narrowed else "Raise --time-budget, or leave it out."
        findings.append(Finding("checks-thinned", "warning", subject.title, message, remedy))
    return validation, findings


def undeclared_calls(loaded: LoadedModel) -> list[Finding]:
    """Warn of calls that the spec does not declare.

    A repository that tritongen did not write gets no warning: it has no spec to declare them in, and is not published.
    """
    stored = loaded.subject.stored
    declared = {member.name for member in stored.members}
    names = [callee.name for callee in loaded.callees() if callee.name not in declared]
    if not (names and stored.record):
        return []
    message = (
        f"It calls {', '.join(names)}, which its proof does not cover, and which --name would not publish with it."
    )
    remedy = f"Add `calls: [{', '.join(names)}]` to the Python model in the spec."
    return [Finding("call-undeclared", "warning", loaded.subject.title, message, remedy)]


def replay_failure(loaded: LoadedModel, path: Path) -> tuple[Validation, list[Finding]]:
    """Replay a saved failure. One request proves nothing about the whole model, so the result has no digests."""
    check = replay(loaded, Oracle(loaded), *read_failure(path))
    unbound = {"model_digest": None, "artifact_digest": None, "samples_digest": None}
    validation = Validation(**dict(loaded.evidence) | unbound, status=check.status, checks=(check,))
    remedy = "--keep-samples DIR saves the inputs under their names, and the answers under found/ and expected/."
    return validation, Outcome(check.status, loaded.subject.title, check.detail, "validation-failed", remedy).findings()


def _step_checks(loaded: LoadedModel, oracle: Oracle) -> Iterator[Check]:
    """Check each Python step that has samples and expected outputs of its own against them."""
    if not oracle.pipeline:
        return
    for step in oracle.pipeline.steps_without_source:
        if step.is_held_to_answers:
            attached = attach(loaded.endpoint, step, loaded.connections, None)
            runner = CheckRunner(attached, Oracle(attached))
            check = runner.every_sample()
            metrics = runner.metrics
            missed = [describe_metric(metric) for metric in metrics if metric.status != "passed"]
            yield check.updated(
                name=f"step {step.name}",
                status=worst([check.status, *(metric.status for metric in metrics)]),
                detail="; ".join([*missed, check.detail]),
            )


def _excused(check: Check) -> Check:
    """Make an older version's wrong answers inconclusive, since it may rightly be another model. Refusals fail."""
    if check.status != "failed" or not check.outputs:
        return check
    detail = f"It differs from the version that was built, and nothing records its own source: {check.detail}"
    return check.updated(status="inconclusive", detail=detail, replay=None)


def _outcomes(loaded: LoadedModel, validation: Validation, oracle: Oracle) -> Iterator[Outcome]:
    """Give the first check that did not pass, every task metric, and the largest estimated loss.

    Estimates only measure the same error again where a check has failed. The record has them all.
    """
    title = loaded.subject.title
    failed = [check for check in validation.checks if check.status == "failed"]
    doubted = [check for check in validation.checks if check.status == validation.status == "inconclusive"]
    if failed:
        check = failed[0]
        command = next((check.replay for check in failed if check.replay), None)
        message = f"Check '{check.name}': {check.detail}"
        if check.outputs and not loaded.subject.expected:
            message = f"The server does not compute this conversion. {message}"
        remedy = remedies.for_failed_check(loaded, check)
        if command:
            remedy += f" To send the request again: {command}"
        yield Outcome("failed", title, message, "validation-failed", remedy)
    elif doubted:
        message = f"Check '{doubted[0].name}': {doubted[0].detail}"
        remedy = remedies.for_doubt(loaded, doubted[0], oracle)
        yield Outcome("inconclusive", title, message, "validation-inconclusive", remedy)
    metrics = [metric for metric in validation.metrics if not metric.is_estimate]
    missed = [metric for metric in validation.metrics if metric.is_estimate and metric.status != "passed"]
    if missed and not failed:
        metrics.append(max(missed, key=lambda metric: (metric.status == "failed", metric.drop)))
    for metric in metrics:
        measured = f"{describe_metric(metric)}{', simulated' if loaded.evidence.simulated else ''}."
        remedy = remedies.for_metric(loaded, metric, is_served_wrongly=bool(failed))
        if metric.chance is not None and not remedies.source_fits_labels(metric):
            yield Outcome(metric.status, title, measured, "score-near-chance", remedy)
        elif metric.status == "failed":
            cause = "It scores below the `min` of the spec" if metric.is_below_min else "It loses more than its budget"
            message = f"{cause}: {measured}"
            yield Outcome("failed", title, message, "accuracy-budget-missed", remedy)
        else:
            message = f"It may lose more than its budget: {measured}"
            yield Outcome(metric.status, title, message, "accuracy-inconclusive", remedy)
