"""What `tune` does with each model: search for the best config, validate it, and write it back."""

import dataclasses
import json
from collections import Counter
from contextlib import ExitStack
from typing import Any, NoReturn

from tritongen import pbtxt
from tritongen.errors import Failed, ServerDown
from tritongen.files.atomic import write_file
from tritongen.findings import Finding
from tritongen.inference.loading import bound_to_files
from tritongen.inference.under_test import ModelUnderTest
from tritongen.linting.outline import outline
from tritongen.proving.journal import Journal
from tritongen.proving.tester import ServerLost
from tritongen.records.results import Trial, Tuning, Validation
from tritongen.repository.listing import StoredModel, list_models
from tritongen.repository.store import CONFIG, altered_files, locked
from tritongen.server.endpoint import Endpoint
from tritongen.tuning import search
from tritongen.tuning.tuner import Tuner
from tritongen.validation.verdict import validate_model
from tritongen.verdict.outcome import Outcome

MOST_CRASHES = 5
"""The search for one model's config ends after this many crashes."""
_CRASH_REMEDY = "Check the server's memory, and that `tritongen bench` passes with the config as it is."


@dataclasses.dataclass
class TuningTask:
    """Tunes each model. It keeps the trials, so that a search resumes after the server has crashed."""

    apply: bool
    trials: dict[str, tuple[Trial, ...]] = dataclasses.field(default_factory=dict)
    crashes: Counter[str] = dataclasses.field(default_factory=Counter)

    def __call__(self, endpoint: Endpoint, subject: ModelUnderTest, journal: Journal) -> None:
        tuner = None
        is_shared = endpoint.info.kind == "url"
        with ExitStack() as stack:
            try:
                tuner = Tuner(endpoint, subject, stack, self.trials.get(subject.name, ()))
                best, current = tuner.search()
                judged = None if best.crashed else validate_model(tuner.loaded_with(best.setting))
            except ServerDown as error:
                self._after_crash(subject, tuner, error, is_shared)
            finally:
                if tuner and is_shared:
                    _restore(tuner, subject, journal)
        journal.findings += [_crash_finding(subject, trial) for trial in tuner.all_trials if trial.crashed]
        if judged is None:
            tuner.journal.unlink(missing_ok=True)
            message = f"No config that was tried is safe to use. {best.failure}"
            raise ServerDown("server-died", subject.name, message, _CRASH_REMEDY)
        validation, findings = judged
        journal.findings += findings
        _conclude(tuner, subject, journal, best, current, validation, self.apply)

    def _after_crash(self, subject: ModelUnderTest, tuner: Tuner | None, error: Failed, is_shared: bool) -> NoReturn:
        culprit, cause = "its own config", error.finding.message
        if tuner:
            tuner.record_crash(cause)
            self.trials[subject.name] = tuner.all_trials
            culprit = str(tuner.trials[-1].setting)
        self.crashes[subject.name] += 1
        if is_shared:
            message = f"The search ended, because others may use this server and it failed with {culprit}. {cause}"
            remedy = "Check the server, and tune on one that tritongen starts."
            raise ServerDown(error.finding.code, subject.name, message, remedy) from error
        if self.crashes[subject.name] >= MOST_CRASHES:
            message = f"The search ended after {MOST_CRASHES} crashes, the last with {culprit}. {cause}"
            raise ServerDown(error.finding.code, subject.name, message, _CRASH_REMEDY) from error
        raise ServerLost from error


def _crash_finding(subject: ModelUnderTest, trial: Trial) -> Finding:
    message = f"The search left out {trial.setting}, with which the server crashed. {trial.failure}"
    return Finding("server-died", "warning", subject.name, message, "Do not serve it with that config.")


def _restore(tuner: Tuner, subject: ModelUnderTest, journal: Journal) -> None:
    try:
        tuner.restore()
    except Failed as error:
        message = f"The server did not get its config back. {error.finding.message}"
        remedy = "Unload the model there, and load it again."
        journal.findings.append(Finding("load-failed", "error", subject.name, message, remedy))


def _conclude(
    tuner: Tuner,
    subject: ModelUnderTest,
    journal: Journal,
    best: Trial,
    current: Trial,
    validation: Validation,
    apply: bool,
) -> None:
    """Record the search, and with `apply`, write the best config back if it is within the budget and did not fail."""
    fields = tuner.fields(best.setting)
    is_within = search.excess(best, tuner.budget) <= 1
    if tuner.why_no_graphs:
        message = f"CUDA graphs were not tried: {tuner.why_no_graphs}."
        journal.findings.append(Finding("cuda-graphs-unused", "info", subject.name, message))
    is_applied = bool(apply and fields and is_within and validation.status != "failed")
    if not is_within:
        message = f"No config is within the budget; the nearest, {best.setting}, has a p99 of {best.p99_ms:.4g} ms."
        journal.findings.append(
            Finding("budget-unreachable", "error", subject.name, best.failure or message, "Raise the budget.")
        )
    elif fields and is_applied:
        _write_back(subject.stored, fields)
        # What was validated is now the repository's config, so the validation is evidence for it.
        (written,) = list_models(journal.repository, [subject.name])
        validation = bound_to_files(validation, dataclasses.replace(subject, stored=written))
    journal.validations.append(validation)
    if is_within and tuner.budget.max_memory_mb and best.memory_mb is None:
        message = "This server's memory cannot be seen from here, so that budget was not checked."
        journal.add_caveat(Outcome("not run", subject.name, message, "memory-unknown", "Tune on the server's machine."))
    if is_within and fields:
        remedy = "Write it back with --apply."
        if is_applied:
            remedy = f"In a spec: config: {json.dumps(_for_spec(fields, subject))}"
        if current.failure:
            message = f"The best is {best.setting}. The config as it was failed under load."
        else:
            gain = best.throughput / max(current.throughput, 1e-9)
            message = f"The best is {best.setting}: {gain:.2f} times the throughput of the config as it was."
        journal.findings.append(Finding("tuned", "info", subject.name, message, remedy))
    trials = tuner.all_trials
    journal.tunings.append(
        Tuning(
            model=subject.name,
            trials=trials,
            front=tuple(search.front(trials)),
            best=best,
            current=current,
            config=fields or {},
            applied=is_applied,
        )
    )
    tuner.journal.unlink(missing_ok=True)


def _for_spec(fields: dict[str, Any], subject: ModelUnderTest) -> dict[str, Any]:
    """Return the fields to put in a spec, whose `state` and `controls` write the rest of the sequence batcher."""
    sequencing, batcher = subject.sequencing, fields.get("sequence_batching")
    if batcher and sequencing and not sequencing.is_configured:
        return fields | {"sequence_batching": {"oldest": batcher["oldest"]}}
    return fields


def _write_back(model: StoredModel, fields: dict[str, Any]) -> None:
    folder, record = model.folder, model.record
    with locked(folder.parent) as store:
        if record and not altered_files(folder, record):
            contents = {name: folder / name for name in record.files if name != CONFIG}
            store.install(record.updated(tuned=record.tuned | fields), dict(contents))
            return
        # The config was written by hand, so only these fields are replaced.
        before = (folder / CONFIG).read_bytes() if (folder / CONFIG).exists() else b""
        text = before.decode(errors="surrogateescape")
        for start, end in sorted(outline(text).spans(fields), reverse=True):
            text = text[:start] + text[end:].lstrip(" ,;").removeprefix("\n")
        if before:
            write_file(folder / f"{CONFIG}.before-tuning", before)
        text = f"{text.rstrip()}\n\n# Found by tritongen tune.\n{pbtxt.to_text(pbtxt.from_mapping(fields))}"
        write_file(folder / CONFIG, text.encode(errors="surrogateescape"))
