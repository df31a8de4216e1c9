"""Validates one served model, and says what its checks mean and what to do about them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tritongen.accuracy.metrics import describe_metric
from tritongen.findings import Finding, Severity
from tritongen.inference.loaded import LoadedModel, attach
from tritongen.records.base import Status
from tritongen.records.checks import Tolerance
from tritongen.records.results import Check, MetricResult, Validation
from tritongen.repository.fingerprint import model_digest
from tritongen.repository.store import altered_files
from tritongen.validation.built_in import step_remedy
from tritongen.validation.checks import CONCURRENT, CheckRunner
from tritongen.validation.oracle import Oracle
from tritongen.validation.replay import read_failure, replay
from tritongen.validation.sequences import INTERLEAVED

_EXPECTED = "Give the outputs that it should have under `expected`, or labels and a metric with `min`."


def validate_model(live: LoadedModel) -> tuple[Validation, list[Finding]]:
    subject, oracle = live.subject, Oracle(live)
    runner = CheckRunner(live, oracle)
    checks = [*runner.run(), *_step_checks(live, oracle)]
    if subject.stored.is_unknown_older_version and not subject.reference_location:
        checks = [_excused(check) for check in checks]
    metrics = runner.tally.results() if runner.tally and not subject.stored.is_unknown_older_version else ()
    for narrowed in live.traffic.narrowed:
        runner.pace.leave_out(f"the sizes of '{narrowed}' outside --shape")
    details = {
        "checks": tuple(checks),
        "metrics": metrics,
        "reference_digest": runner.reference_digest,
        "inputs_digest": runner.inputs_digest,
        "source_digest": subject.source_digest,
        "tolerance": Tolerance(**{key: getattr(live.limits, key) for key in Tolerance.model_fields}),
        "interface": live.wire.interface,
        "coverage": tuple(axis.coverage for axes in runner.axes for axis in axes),
        "left_out": tuple(runner.pace.left_out),
        "is_partial": runner.pace.is_partial,
    }
    if live.evidence.model_digest not in (None, model_digest(subject.stored.reread(), live.evidence.arch)):
        details |= {"model_digest": None, "artifact_digest": None}  # It was replaced meanwhile, so this proves neither.
    validation = Validation(**dict(live.evidence) | details, status=_worst([*checks, *metrics]))
    return validation, list(_findings(live, validation, oracle))


def replay_failure(live: LoadedModel, path: Path) -> tuple[Validation, list[Finding]]:
    """One request is no evidence about the whole model, so the result is bound to none."""
    check = replay(live, *read_failure(path))
    unbound = {"model_digest": None, "artifact_digest": None, "samples_digest": None}
    validation = Validation(**dict(live.evidence) | unbound, status=check.status, checks=(check,))
    remedy = "The file has the inputs under their names, and the answers under found/ and expected/."
    finding = Finding("validation-failed", "error", live.subject.title, check.detail, remedy)
    return validation, [finding] if check.status == "failed" else []


def _worst(parts: Sequence[Check | MetricResult]) -> Status:
    statuses = {part.status for part in parts}
    return "failed" if "failed" in statuses else "inconclusive" if "inconclusive" in statuses else "passed"


def _step_checks(live: LoadedModel, oracle: Oracle) -> Iterator[Check]:
    """A Python step with samples and expected outputs of its own is held to them."""
    for step in oracle.pipeline.steps_without_source if oracle.pipeline else ():
        if step.is_held_to_answers:
            attached = attach(live.endpoint, step, live.clients, None)
            runner = CheckRunner(attached, Oracle(attached))
            check = runner.every_sample()
            metrics = runner.tally.results() if runner.tally else ()
            missed = [describe_metric(metric) for metric in metrics if metric.status != "passed"]
            outcome = {"status": _worst([check, *metrics]), "detail": "; ".join([*missed, check.detail])}
            yield check.model_copy(update={"name": f"step {step.name}"} | outcome)


def _excused(check: Check) -> Check:
    """An older version may rightly be another model. Only a request that fails is then surely a fault."""
    if check.status != "failed" or not check.outputs:
        return check
    detail = f"It differs from the version that was built, and nothing records its own source: {check.detail}"
    return check.model_copy(update={"status": "inconclusive", "detail": detail, "replay": None})


def _findings(live: LoadedModel, validation: Validation, oracle: Oracle) -> Iterator[Finding]:
    title = live.subject.title
    # The first check says it; the others are in the record.
    for check in [check for check in validation.checks if check.status == validation.status != "passed"][:1]:
        message = f"Check '{check.name}': {check.detail}"
        if check.status == "failed":
            command = next((check.replay for check in validation.checks if check.replay), None)
            remedy = _remedy(live, check) + (f" To send the request again: {command}" if command else "")
            yield Finding("validation-failed", "error", title, message, remedy)
        else:
            yield Finding("validation-inconclusive", "warning", title, message, _way_to_proof(live, check, oracle))
    for metric in validation.metrics:
        message = f"{describe_metric(metric)}{', simulated' if live.evidence.simulated else ''}."
        if metric.chance is not None:
            severity: Severity = "error" if metric.status == "failed" else "warning"
            yield Finding("score-near-chance", severity, title, message, _label_remedy(metric))
        elif metric.status == "failed":
            remedy = _lower_precision_remedy(live) or "Compare its preprocessing and its labels with those of training."
            yield Finding("accuracy-budget-missed", "error", title, message, remedy)
        elif metric.status == "inconclusive":
            remedy = "The interval reaches past the budget; more samples would narrow it."
            yield Finding("accuracy-inconclusive", "warning", title, message, remedy)
    if validation.left_out:
        message = f"Not tried: {'; '.join(validation.left_out)}."
        remedy = "Leave --shape out." if live.traffic.narrowed else "Raise --time-budget to try them."
        yield Finding("checks-thinned", "warning", title, message, remedy)


def _remedy(live: LoadedModel, check: Check) -> str:
    stored, record = live.subject.stored, live.subject.stored.record
    if record and not stored.is_recorded:
        return (
            f"Triton serves version {stored.version} too, and gives the highest to clients that name none; what was "
            f"built is version {record.version}. Delete the folder {stored.version}, or change `version_policy`."
        )
    if record and (altered := altered_files(stored.folder, record)) and live.endpoint.info.kind != "url":
        return f"Build again, which restores {', '.join(altered)}."
    if check.name == "labels":
        return "Give the right names with `labels`, one a line, in the order of the classes."
    if remedy := step_remedy(check):
        return remedy
    if not check.outputs:
        return "Triton's reason is above; look at the queue's limits in the config, and at the model's own code."
    if live.open_sequences and check.name != CONCURRENT and not live.subject.expected:
        causes = "Look for state that is lost, shared or drifting; `lint` checks how the config pairs the states."
        return " ".join(filter(None, [causes, _lower_precision_remedy(live)]))
    if check.name == CONCURRENT:
        return "Answers change when requests are batched together. Set max_batch_size to 0, or correct the model."
    if any(score.fault and score.fault.startswith("missing from the reply") for score in check.outputs):
        return "List every output of the model in its config."
    if live.subject.expected or check.name.startswith("step "):
        return "Correct the model and its steps, or the expected outputs if those are out of date."
    if types := record and record.interface.client_types:
        names = ", ".join(f"'{name}' as {datatype}" for name, datatype in types.datatypes.items())
        first = f"`tensor_types` sends {names}; check that the values fit."
        return " ".join(filter(None, [first, _lower_precision_remedy(live)]))
    if live.endpoint.info.kind == "url":
        return "Check that the server has loaded this build of the model."
    return (
        _lower_precision_remedy(live)
        or "The server computes something other than the source model; look at the saved request."
    )


def _lower_precision_remedy(live: LoadedModel) -> str | None:
    if live.precision == "fp32":
        return None
    return (
        "Use a higher precision here, or let `run --repair` search for nodes to keep in one. If this much is "
        "acceptable, set `tolerance`; if the output is of another kind, set `output_kinds`."
    )


def _way_to_proof(live: LoadedModel, check: Check, oracle: Oracle) -> str:
    if live.subject.stored.is_unknown_older_version:
        return "Build that version again from its own source, with `version`, or stop serving it."
    if oracle.gap and live.subject.interface and live.subject.interface.obstacle:
        return "Give the model in standard operators with --reference, or --data with --expected."
    if oracle.gap and oracle.crossed_state:
        return oracle.crossed_state.remedy
    if oracle.gap:
        return (
            _EXPECTED
            if oracle.pipeline or live.subject.stored.traits.serves == "code"
            else "Give the source model with --reference."
        )
    if check.name == INTERLEAVED:
        return "Give real samples through --data, in the order of their steps."
    if live.is_repeatable and any(score.unproven for score in check.outputs):
        return "Give samples with different answers through --data, or call the output `constant` in `output_kinds`."
    return ""


def _label_remedy(metric: MetricResult) -> str:
    if metric.label_shift:
        way = f"{abs(metric.label_shift)} {'higher' if metric.label_shift > 0 else 'lower'}"
        return (
            f"The labels look shifted: the model's class is mostly {way} than the label. Check the order of the "
            "label file, a background class, and whether classes count from 0."
        )
    return "The labels may be shifted or in another order than the samples, or the preprocessing may be wrong."
