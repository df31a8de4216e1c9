"""Turns a command's record into its outcomes, its headline and its exit code."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from tritongen.errors import INTERRUPTED, UNPROVEN, Failed, Unavailable
from tritongen.findings import Finding, listed
from tritongen.records.results import Results
from tritongen.verdict.outcome import Outcome

_SERVING = ("run", "validate", "bench", "tune")
_HEADLINES = {0: "Passed", UNPROVEN: "Inconclusive", INTERRUPTED: "Interrupted"}


@dataclass(frozen=True)
class Verdict:
    outcomes: tuple[Outcome, ...]
    exit_code: int
    """The exit code without --no-strict."""
    headline: str
    """'Passed' only if something was proven, and nothing is left open. 'Done' if nothing was to be proven."""
    summary: str
    """The sentences that follow the headline: what did not pass, and whether the samples were real."""

    @property
    def tone(self) -> str:
        return {0: "good", UNPROVEN: "doubt"}.get(self.exit_code, "bad")


def verdict_of(results: Results) -> Verdict:
    judged = list(_outcomes(results))
    exit_code = _exit_code(results, judged)
    if exit_code == UNPROVEN and any(caveat.status == "failed" for caveat in results.caveats):
        headline = "Overridden"
    elif exit_code == 0 and not judged and not results.checked:
        headline = "Done"
    elif exit_code == Unavailable.exit_code and not _has_run(results):
        headline = "Nothing ran"
    else:
        headline = _HEADLINES.get(exit_code, "Failed")
    outcomes = (*judged, *(Outcome(caveat.status, caveat.subject, caveat.detail) for caveat in results.caveats))
    summary = " ".join(filter(None, [_counts(results, outcomes), _samples(results), _pipelines(results)]))
    return Verdict(outcomes, exit_code, headline, summary)


def conclude(results: Results, *, strict: bool) -> Results:
    """Give the record its exit code, with a finding that explains it if no other does."""
    verdict = verdict_of(results)
    findings = list(dict.fromkeys(results.findings))
    exit_code = 0 if verdict.exit_code == UNPROVEN and not strict else verdict.exit_code
    unproven = [outcome for outcome in verdict.outcomes if outcome.status != "passed"]
    if exit_code == UNPROVEN and not results.exit_code:
        remedy = "Run it where nothing is missing, and see the warnings for the rest. Or accept it with --no-strict."
        if all(outcome.status == "inconclusive" for outcome in unproven):
            remedy = "The warnings say what would settle each. Or accept it with --no-strict."
        findings.append(Finding("strict", "error", results.command, f"Not proven{_reasons(unproven)}", remedy))
    elif exit_code == Unavailable.exit_code and not results.exit_code:
        message = f"Nothing could run{_reasons(unproven)}"
        remedy = "Run it on a machine that has what is missing; `tritongen doctor` shows what this one has."
        findings.append(Finding("nothing-ran", "error", results.command, message, remedy))
    return results.updated(findings=tuple(findings), exit_code=exit_code)


def _outcomes(results: Results) -> Iterator[Outcome]:
    """Yield what the command was asked to prove. A build proves nothing, nor does a speed that no gate reads."""
    if results.is_dry_run:
        return
    yield from (Outcome("passed", name) for record in (results, *results.parts) for name in record.unchanged)
    if results.comparison and results.parts:
        yield from (Outcome(c.status, c.title, c.detail) for c in results.comparison.cells if c.is_judged)
        for change in results.comparison.changes:
            if change.status in ("inconclusive", "not run"):  # A change that failed is counted in its cell.
                yield Outcome(change.status, change.title, change.detail)
        return
    for build in results.builds:
        if build.status == "failed" or build.status == "not run":
            yield Outcome(build.status, build.name, build.detail)
    served = {validation.model for validation in results.validations if validation.status != "not run"}
    for conversion in results.conversions:
        if conversion.model not in served and any(metric.is_likely_missed for metric in conversion.metrics):
            yield Outcome("inconclusive", conversion.model, "its simulation probably misses the budget")
    for validation in results.validations:
        details = [check.detail for check in validation.checks if check.status == validation.status]
        details += [
            f"its {metric.name} is {metric.status}" for metric in validation.metrics if metric.status != "passed"
        ]
        yield Outcome(validation.status, validation.model, validation.detail or next(iter(details), ""))
    yield from (Outcome(part.status, part.model, part.detail) for part in results.gates or results.expectations)
    yield from (Outcome(part.status, part.model) for part in results.measurements if part.status == "failed")
    yield from (Outcome("passed", results.command) for proof in results.evidence if proof.status == "passed")


def _exit_code(results: Results, judged: list[Outcome]) -> int:
    """Decide the exit code. The record's own is kept, but a failed check outranks another model's bad input."""
    if results.exit_code != INTERRUPTED and any(outcome.status == "failed" for outcome in judged):
        return Failed.exit_code
    if results.exit_code:
        return results.exit_code
    if any(finding.severity == "error" for finding in results.findings):
        return Failed.exit_code
    if not _has_run(results):
        return Unavailable.exit_code
    if results.caveats or any(outcome.status != "passed" for outcome in judged):
        return UNPROVEN
    return 0


def _has_run(results: Results) -> bool:
    if results.is_dry_run or results.is_up_to_date:
        return True
    if results.comparison and results.parts:
        cells = [cell for cell in results.comparison.cells if cell.is_judged or results.command != "upgrade"]
        return any(cell.status != "not run" for cell in cells)
    if results.command in _SERVING:
        return bool(results.measurements) or any(part.status != "not run" for part in results.validations)
    return not results.builds or any(build.status != "not run" for build in results.builds)


def _reasons(outcomes: list[Outcome]) -> str:
    """Return the end of a sentence that lists each reason, after the subjects that it holds for."""
    subjects: dict[str, dict[str, None]] = {}
    for outcome in outcomes:
        subjects.setdefault(outcome.message.rstrip(".") or outcome.status, {})[outcome.subject] = None
    reasons = "; ".join(f"{listed(list(names))} ({reason})" for reason, names in subjects.items())
    return f": {reasons}." if reasons else "."


def _counts(results: Results, outcomes: tuple[Outcome, ...]) -> str:
    if results.comparison and results.parts:
        return results.comparison.verdict
    counts = Counter(outcome.status for outcome in outcomes)
    if len(outcomes) == 1 or counts.keys() <= {"passed"}:
        return ""
    return f"Of {len(outcomes)} results, {', '.join(f'{n} {status}' for status, n in sorted(counts.items()))}."


def _pipelines(results: Results) -> str:
    validations = [validation for record in (results, *results.parts) for validation in record.validations]
    names = {validation.pipeline for validation in validations if validation.pipeline}
    return f"The reference was the framework's own pipeline: {listed(sorted(names))}." if names else ""


def _samples(results: Results) -> str:
    served = [part for record in (results, *results.parts) for part in (*record.validations, *record.measurements)]
    origins = [(part.model, part.sample_origin) for part in served]
    origins += [(live.model, proof.sample_origin) for live in results.live for proof in live.evidence]
    origins += [(proof.model or "", proof.sample_origin) for proof in results.evidence]
    real = {model for model, origin in origins if origin == "real"}
    generated = sorted({model for model, origin in origins if origin == "generated"} - real)
    # The record does not tell the user's samples from the shipped ones, which only a service with a pipeline can have.
    has_service = any(part.pipeline for record in (results, *results.parts) for part in record.validations)
    note = " A service that was given no data is judged on a few that tritongen ships." if has_service else ""
    if real and generated:
        return f"The samples were generated for {listed(generated)}, and real for the rest.{note}"
    if real:
        return f"The samples were real.{note}"
    return "The samples were generated." if generated else ""
