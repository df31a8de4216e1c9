"""Runs the search on a live server, which reloads the model for each config."""

import json
import statistics
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tritongen import pbtxt, progress
from tritongen.benchmarking.bench import measure
from tritongen.benchmarking.workload import Workload, prepare
from tritongen.errors import Failed
from tritongen.files.atomic import write_file
from tritongen.files.digests import digest_of
from tritongen.inference.loaded import LoadedModel, bring_up
from tritongen.inference.under_test import ModelUnderTest
from tritongen.records.results import Setting, Trial, TuningJournal
from tritongen.server.endpoint import Endpoint
from tritongen.tuning import search

_TRIAL_SECONDS = 0.9
_FINALISTS = (5, 3, 2)
"""How many of the best are measured again, round by round."""
_LEAST_MEASUREMENTS, _MOST_MEASUREMENTS = 12, 80


class Tuner:
    """Reloads the model only when its config changes, and saves each trial so that a search can resume."""

    def __init__(self, endpoint: Endpoint, subject: ModelUnderTest, stack: ExitStack) -> None:
        self._endpoint, self._subject, self._stack = endpoint, subject, stack
        self._loaded: tuple[dict[str, Any] | None, Workload] | None = None
        self._met: set[int] = set()
        self.budget = budget = subject.settings.bench
        self._quick = (
            budget
            if "max_seconds" in budget.model_fields_set
            else budget.model_copy(update={"max_seconds": _TRIAL_SECONDS})
        )
        live = self._workload(None).live
        # Write back the file's own fields, without those that the server's autocomplete adds.
        self.written, self._served = subject.stored.config, live.wire.config
        if self._served.HasField("dynamic_batching"):
            self.written.dynamic_batching.SetInParent()
        self.space = search.space_of(
            self._served, budget.batch_size, subject.stored.has_plans, subject.given_settings.concurrency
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
        found = next((trial for trial in self._earlier if trial.setting == setting), None)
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
        """Returns the best trial, and the unchanged config's best. Finalists are measured again, in turns."""
        self._workload(None).meet_batch_sizes(max(self.space["concurrency"]))
        quarter = len(search.all_settings(self.space)) // 4 - sum(_FINALISTS) - len(_FINALISTS) - 4
        most = min(max(_LEAST_MEASUREMENTS, quarter), _MOST_MEASUREMENTS)
        found = search.climb(self.space, self.trial, self.budget, most * 2 // 3)
        found = search.explore(self.space, found, self.trial, self.budget, most)
        unchanged: search.Space = {key: [getattr(Setting(concurrency=1), key)] for key in self.space}
        unchanged["concurrency"] = self.space["concurrency"]
        own = search.climb(
            unchanged, lambda setting: self.trial(Setting(concurrency=setting.concurrency)), self.budget, 4
        )
        current = max(own, key=self._merit)
        again: dict[Setting, list[Trial]] = {trial.setting: [] for trial in [*found, current]}
        for count in _FINALISTS:
            for trial in [*found[:count], current]:
                again[trial.setting].append(self.trial(trial.setting))
            found = sorted((_pooled(again[trial.setting]) for trial in found[:count]), key=self._merit, reverse=True)
        current = _pooled(again[current.setting])
        return max([current, found[0]], key=self._merit), current

    def live_with(self, setting: Setting) -> LoadedModel:
        return self._workload(self.fields(setting)).live

    def fields(self, setting: Setting) -> dict[str, Any] | None:
        return search.config_fields(self.written, setting) if setting.instances else None

    def _merit(self, trial: Trial) -> float:
        return search.merit(trial, self.budget)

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
            workload = self._stack.enter_context(prepare(live, self._quick))
            self._loaded = fields, replace(workload, met=self._met)  # Kernels outlast a reload.
        return self._loaded[1]


def _pooled(trials: list[Trial]) -> Trial:
    medians = {key: statistics.median(getattr(trial, key) for trial in trials) for key in ("throughput", "p99_ms")}
    return next((trial for trial in trials if trial.failure), trials[0].model_copy(update=medians))
