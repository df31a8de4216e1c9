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
    checks += [framework] if framework else []
    if subject.stored.is_unknown_older_version and not subject.reference_location:
        checks = [_excused(check) for check in checks]
    metrics = () if subject.stored.is_unknown_older_version else runner.metrics
    for narrowed in loaded.request_inputs.narrowed:
        runner.pace.leave_out(f"the sizes of '{narrowed}' outside --shape")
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
        "left_out": tuple(runner.pace.left_out),
        "is_partial": runner.pace.is_partial,
        "has_reference": oracle.gap is None and loaded.is_repeatable,
        "calls": loaded.called(),
    }
    if loaded.evidence.model_digest not in (None, model_digest(subject.stored.reread(), loaded.evidence.arch)):
        details |= {"model_digest": None, "artifact_digest": None}  # It was replaced meanwhile, so this proves neither.
    # A check that does not apply, such as the protocol that a URL lacks, is listed as not run and decides nothing.
    status = worst([*(check.status for check in checks if check.status != "not run"), *(one.status for one in metrics)])
    validation = Validation(**dict(loaded.evidence) | details, status=status)
    findings = [finding for outcome in _outcomes(loaded, validation, oracle) for finding in outcome.findings()]
    findings += undeclared_calls(loaded)
    if validation.left_out:
        message = f"Not tried: {'; '.join(validation.left_out)}."
        remedy = "Leave --shape out." if loaded.request_inputs.narrowed else "Raise --time-budget, or leave it out."
        findings.append(Finding("checks-thinned", "warning", subject.title, message, remedy))
    return validation, findings


def undeclared_calls(loaded: LoadedModel) -> list[Finding]:
    """A repository that tritongen did not write has no spec to declare them in, and is not published."""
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
    """One request is no evidence about the whole model, so the result is bound to none."""
    check = replay(loaded, Oracle(loaded), *read_failure(path))
    unbound = {"model_digest": None, "artifact_digest": None, "samples_digest": None}
    validation = Validation(**dict(loaded.evidence) | unbound, status=check.status, checks=(check,))
    remedy = "--keep-samples DIR saves the inputs under their names, and the answers under found/ and expected/."
    return validation, Outcome(check.status, loaded.subject.title, check.detail, "validation-failed", remedy).findings()


def _step_checks(loaded: LoadedModel, oracle: Oracle) -> Iterator[Check]:
    """A Python step with samples and expected outputs of its own is held to them."""
    for step in oracle.pipeline.steps_without_source if oracle.pipeline else ():
        if step.is_held_to_answers:
            attached = attach(loaded.endpoint, step, loaded.connections, None)
            runner = CheckRunner(attached, Oracle(attached))
            check = runner.every_sample()
            metrics = runner.metrics
            missed = [describe_metric(metric) for metric in metrics if metric.status != "passed"]
            outcome = {
                "status": worst([check.status, *(metric.status for metric in metrics)]),
                "detail": "; ".join([*missed, check.detail]),
            }
            yield check.updated(**{"name": f"step {step.name}"} | outcome)


def _excused(check: Check) -> Check:
    """An older version may rightly be another model. Only a request that fails is then surely a fault."""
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
        check, command = failed[0], next((check.replay for check in failed if check.replay), None)
        message = f"Check '{check.name}': {check.detail}"
        if check.outputs and not loaded.subject.expected:
            message = f"The server does not compute this conversion. {message}"
        remedy = remedies.for_failed_check(loaded, check) + (
            f" To send the request again: {command}" if command else ""
        )
        yield Outcome("failed", title, message, "validation-failed", remedy)
    elif doubted:
        message, remedy = (
            f"Check '{doubted[0].name}': {doubted[0].detail}",
            remedies.for_doubt(loaded, doubted[0], oracle),
        )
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
            yield Outcome(
                "failed", title, f"It loses more than its budget: {measured}", "accuracy-budget-missed", remedy
            )
        else:
            message = f"It may lose more than its budget: {measured}"
            yield Outcome(metric.status, title, message, "accuracy-inconclusive", remedy)
