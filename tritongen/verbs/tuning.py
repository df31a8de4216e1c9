"""`tune`: measure configs by reloading the model on one server, then validate the best and write it back."""

import json
import statistics
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Unpack

from tritongen import pbtxt, progress
from tritongen.errors import BadInput, Failed
from tritongen.files.atomic import write_file
from tritongen.files.digests import digest_of
from tritongen.findings import Finding
from tritongen.linting.outline import outline
from tritongen.measure import tuning
from tritongen.measure.bench import measure
from tritongen.measure.live import Live, bring_up
from tritongen.measure.subject import Subject
from tritongen.measure.validation import validate_model
from tritongen.measure.workload import Workload, prepare
from tritongen.records.results import Results, Setting, Trial, Tuning, TuningJournal
from tritongen.repository.listing import StoredModel, list_models
from tritongen.repository.store import CONFIG, altered_files, locked
from tritongen.server.endpoint import Endpoint
from tritongen.verbs.measuring import Session
from tritongen.verbs.options import Given, Options, StrPath
from tritongen.verbs.serving import server_options

_TRIAL_SECONDS = 0.9
_FINALISTS = (5, 3, 2)
"""How many of the best are measured again, round by round."""
_LEAST_MEASUREMENTS, _MOST_MEASUREMENTS = 12, 80


def tune(repository: StrPath, *, apply: bool = False, **options: Unpack[Options]) -> Results:
    """Search instances, batch size, queue delay and CUDA graphs. The budgets are those of `bench`."""
    given, name = Given.of(options), options.get("name")
    if "://" in (given.job.server or "") and not options.get("load"):
        message = "Tuning reloads the model many times, which disturbs whoever else uses that server."
        raise BadInput("option-invalid", "--server", message, "Allow it with --load.")
    models = list_models(Path(repository), [name] if name else [])
    session = _TuningSession(Path(repository), given, given.job, "tune", server_options(given, given.job))
    session.apply, session.tunings = apply, []
    session.go([model for model in models if model.backend != "ensemble"], given.settings, {})
    return session.finish(Results(command="tune", repository=str(repository), tunings=tuple(session.tunings)))


class Tuner:
    """Keeps one config loaded for as long as only the load changes, and each trial on disk."""

    def __init__(self, endpoint: Endpoint, subject: Subject, stack: ExitStack) -> None:
        self._endpoint, self._subject, self._stack = endpoint, subject, stack
        self._loaded: tuple[dict[str, Any] | None, Workload] | None = None
        self.budget = budget = subject.settings.bench
        self._quick = (
            budget
            if "max_seconds" in budget.model_fields_set
            else budget.model_copy(update={"max_seconds": _TRIAL_SECONDS})
        )
        live = self._workload(None).live
        # The file's own fields, not the server's completion of them, are what is written back.
        self.written, self._served = subject.stored.config, live.wire.config
        if self._served.HasField("dynamic_batching"):
            self.written.dynamic_batching.SetInParent()
        self.space = tuning.space_of(
            self._served, budget.batch_size, subject.stored.has_plans, subject.given.concurrency
        )
        key = digest_of(
            [
                live.evidence.model_dump(exclude={"load_seconds"}),
                pbtxt.to_mapping(self.written),
                self._quick.model_dump(),
            ]
        )
        self.journal = (subject.results or Path()) / f"tuning-{key[:16]}.partial"
        self.trials: list[Trial] = []
        self._earlier = list(TuningJournal.load(self.journal).trials) if self.journal.exists() else []

    def trial(self, setting: Setting) -> Trial:
        found = next((each for each in self._earlier if each.setting == setting), None)
        if found:
            self._earlier.remove(found)
        else:
            with progress.step(f"Trying {self._subject.name} with {setting}"):
                found = self._measure(setting)
        self.trials.append(found)
        with suppress(OSError):
            self.journal.parent.mkdir(parents=True, exist_ok=True)
            write_file(self.journal, TuningJournal(trials=(*self.trials, *self._earlier)).to_json())
        return found

    def search(self) -> tuple[Trial, Trial]:
        """The best, and the config as it is at its own best load. Finalists are measured again, in turns."""
        quarter = len(tuning.all_settings(self.space)) // 4 - sum(_FINALISTS) - len(_FINALISTS) - 4
        most = min(max(_LEAST_MEASUREMENTS, quarter), _MOST_MEASUREMENTS)
        found = tuning.climb(self.space, self.trial, self.budget, most * 2 // 3)
        found = tuning.explore(self.space, found, self.trial, self.budget, most)
        unchanged = {key: [getattr(Setting(concurrency=1), key)] for key in self.space}
        unchanged["concurrency"] = list(self.space["concurrency"])
        own = tuning.climb(
            {**unchanged}, lambda each: self.trial(Setting(concurrency=each.concurrency)), self.budget, 4
        )
        current = max(own, key=self._merit)
        again: dict[Setting, list[Trial]] = {each.setting: [] for each in [*found, current]}
        for count in _FINALISTS:
            for each in [*found[:count], current]:
                again[each.setting].append(self.trial(each.setting))
            found = sorted((_pooled(again[each.setting]) for each in found[:count]), key=self._merit, reverse=True)
        current = _pooled(again[current.setting])
        return max([current, found[0]], key=self._merit), current

    def live_with(self, setting: Setting) -> Live:
        return self._workload(self.fields(setting)).live

    def fields(self, setting: Setting) -> dict[str, Any] | None:
        return tuning.config_fields(self.written, setting) if setting.instances else None

    def _merit(self, trial: Trial) -> float:
        return tuning.merit(trial, self.budget)

    def _measure(self, setting: Setting) -> Trial:
        try:
            taken = measure(self._workload(self.fields(setting)), setting.concurrency)
        except Failed as error:
            if error.finding.code not in ("load-failed", "requests-failed", "request-failed"):
                raise
            return Trial(setting=setting, failure=error.finding.message)
        failure = taken.wrong or (f"{taken.errors} requests failed" if taken.errors else None)
        return Trial(
            setting=setting,
            throughput=taken.throughput,
            p99_ms=taken.latency_ms.p99,
            memory_mb=taken.memory_mb,
            failure=failure,
        )

    def _workload(self, fields: dict[str, Any] | None) -> Workload:
        if self._loaded is None or self._loaded[0] != fields:
            self._loaded = None
            self._stack.close()
            config = json.dumps(pbtxt.to_mapping(self._served) | fields) if fields else None
            live = self._stack.enter_context(bring_up(self._endpoint, self._subject, config, unload=False))
            self._loaded = fields, self._stack.enter_context(prepare(live, self._quick))
        return self._loaded[1]


class _TuningSession(Session):
    apply: bool
    tunings: list[Tuning]

    def _exercise(self, endpoint: Endpoint, subject: Subject) -> None:
        with ExitStack() as stack:
            tuner = Tuner(endpoint, subject, stack)
            try:
                best, current = tuner.search()
                fields, is_within = tuner.fields(best.setting), tuning.excess(best, tuner.budget) <= 1
                validation, findings = validate_model(tuner.live_with(best.setting))
            finally:
                if endpoint.info.kind == "url":  # A server that others use gets its own config back.
                    with suppress(Failed):
                        tuner.live_with(Setting(concurrency=1))
        self.validations.append(validation)
        self.findings += findings
        is_applied = bool(self.apply and fields and is_within and validation.status != "failed")
        if not is_within:
            message = f"No config is within the budget; the nearest, {best.setting}, has a p99 of {best.p99_ms:.4g} ms."
            self.findings.append(
                Finding("budget-unreachable", "error", subject.name, best.failure or message, "Raise the budget.")
            )
        elif fields and is_applied:
            _write_back(subject.stored, fields)
        if is_within and tuner.budget.max_memory_mb and best.memory_mb is None:
            message = "This server's memory cannot be seen from here, so that budget was not checked."
            self.findings.append(
                Finding("memory-unknown", "warning", subject.name, message, "Tune on the server's machine.")
            )
        if is_within and fields:
            remedy = f"In a spec: config: {json.dumps(fields)}" if is_applied else "Write it back with --apply."
            message = (
                f"The best is {best.setting}: {best.throughput / max(current.throughput, 1e-9):.2f} times the "
                "throughput of the config as it was."
            )
            self.findings.append(Finding("tuned", "info", subject.name, message, remedy))
        trials = tuple(tuner.trials)
        self.tunings.append(
            Tuning(
                model=subject.name,
                trials=trials,
                front=tuple(tuning.front(trials)),
                best=best,
                current=current,
                config=fields or {},
                applied=is_applied,
            )
        )
        tuner.journal.unlink(missing_ok=True)


def _pooled(trials: list[Trial]) -> Trial:
    means = {key: statistics.median(getattr(each, key) for each in trials) for key in ("throughput", "p99_ms")}
    return next((each for each in trials if each.failure), trials[0].model_copy(update=means))


def _write_back(model: StoredModel, fields: dict[str, Any]) -> None:
    folder, record = model.folder, model.record
    with locked(folder.parent) as store:
        if record and not altered_files(folder, record):
            contents = {name: folder / name for name in record.files if name != CONFIG}
            store.install(record.model_copy(update={"tuned": record.tuned | fields}), dict(contents))
            return
        # Someone's own config: only these fields are replaced, and the rest stays as they wrote it.
        before = (folder / CONFIG).read_bytes() if (folder / CONFIG).exists() else b""
        text = before.decode(errors="surrogateescape")
        for start, end in sorted(outline(text).spans(fields), reverse=True):
            text = text[:start] + text[end:].lstrip(" ,;").removeprefix("\n")
        if before:
            write_file(folder / f"{CONFIG}.before-tuning", before)
        text = f"{text.rstrip()}\n\n# Found by tritongen tune.\n{pbtxt.to_text(pbtxt.from_mapping(fields))}"
        write_file(folder / CONFIG, text.encode(errors="surrogateescape"))
