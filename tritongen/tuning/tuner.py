"""Runs the search on a server, which reloads the model for each config."""

import json
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tritongen import pbtxt, progress
from tritongen.benchmarking.bench import measure
from tritongen.benchmarking.workload import Workload, prepare
from tritongen.errors import Failed, ServerDown
from tritongen.files.atomic import write_file
from tritongen.files.digests import digest_of
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.loading import bring_up, load
from tritongen.inference.under_test import ModelUnderTest
from tritongen.records.results import Setting, Trial, TuningJournal
from tritongen.server.client import Client, RequestFailed
from tritongen.server.endpoint import Endpoint
from tritongen.server.reloading import wait_until_unloaded
from tritongen.tuning import search
from tritongen.tuning.crashes import crash_against
from tritongen.tuning.graphs import why_graphs_cannot_help

_TRIAL_SECONDS = 0.9
_FINALISTS = (5, 3, 2)
"""How many of the best settings are measured again, round by round."""
_LEAST_MEASUREMENTS, _MOST_MEASUREMENTS = 12, 80
_DYING_SECONDS = 5
"""How long a server that no longer answers may take to end."""


class Tuner:
    """Reloads the model only when its config changes, and saves each trial so that a search can resume."""

    def __init__(
        self, endpoint: Endpoint, subject: ModelUnderTest, stack: ExitStack, earlier: Sequence[Trial] = ()
    ) -> None:
        """Resume from the `earlier` trials, from before the server crashed, or else from the saved journal."""
        self._endpoint, self._subject, self._stack = endpoint, subject, stack
        self._loaded: tuple[dict[str, Any] | None, Workload] | None = None
        self._met_shapes: set[object] = set()
        self._in_use = Setting(concurrency=1)
        self.budget = budget = subject.settings.bench
        self._trial_settings = (
            budget if "max_seconds" in budget.model_fields_set else budget.updated(max_seconds=_TRIAL_SECONDS)
        )
        workload = self._load(None, None)
        loaded = workload.loaded
        # Write back the file's own fields, without those that the server's autocomplete adds.
        self.written, self._served = subject.stored.config, loaded.wire.config
        if self._served.HasField("dynamic_batching"):
            self.written.dynamic_batching.SetInParent()
        self.why_no_graphs = why_graphs_cannot_help(workload) if subject.stored.has_plans else None
        self._tries_graphs = subject.stored.has_plans and not self.why_no_graphs
        self.space = search.space_of(
            self._served, budget.batch_size, self._tries_graphs, subject.given_settings.concurrency
        )
        key = digest_of(
            [
                loaded.evidence.model_dump(exclude={"load_seconds"}),
                pbtxt.to_mapping(self.written),
                self._trial_settings.model_dump(),
            ]
        )
        self.journal = (subject.results or Path()) / f"tuning-{key[:16]}.partial"
        self.trials: list[Trial] = []
        self._earlier = list(earlier or (TuningJournal.load(self.journal).trials if self.journal.exists() else ()))

    @property
    def all_trials(self) -> tuple[Trial, ...]:
        """Return the trials so far, with those from before a crash or an interruption that were not asked for again."""
        return (*self.trials, *self._earlier)

    def trial(self, setting: Setting) -> Trial:
        result = next((trial for trial in self._earlier if trial.setting == setting), None)
        if result:
            self._earlier.remove(result)
        elif ruled_out := self._ruled_out(setting):
            return ruled_out
        else:
            with progress.step(f"Trying {self._subject.name} with {setting}"):
                result = self._measure(setting)
        self._record(result)
        return result

    def record_crash(self, message: str) -> None:
        """Blame a crash on the setting that the server had."""
        self._record(Trial(setting=self._in_use, failure=message, crashed=True))

    def search(self) -> tuple[Trial, Trial]:
        """Return the best trial, and the unchanged config's best. Finalists are measured again, in turns."""
        self._workload(self._in_use).meet_batch_sizes(max(self.space["concurrency"]))
        # The search aims at a quarter of the measurements of an exhaustive one, its finals included.
        quarter = len(search.all_settings(self.space)) // 4 - sum(_FINALISTS) - len(_FINALISTS) - 4
        most = min(max(_LEAST_MEASUREMENTS, quarter), _MOST_MEASUREMENTS)
        trials = search.climb(self.space, self.trial, self.budget, most * 2 // 3)
        trials = search.explore(self.space, trials, self.trial, self.budget, most)
        current = self._best_load_of_unchanged_config()
        trials = [trial for trial in trials if not self._ruled_out(trial.setting)]
        repeats: dict[Setting, list[Trial]] = {trial.setting: [] for trial in [*trials, current]}
        for count in _FINALISTS:
            for trial in [*trials[:count], current]:
                repeats[trial.setting].append(self.trial(trial.setting))
            trials = sorted(
                (_median_trial(repeats[trial.setting]) for trial in trials[:count]), key=self._merit, reverse=True
            )
        current = self._ruled_out(current.setting) or _median_trial(repeats[current.setting])
        return max([current, *trials[:1]], key=self._merit), current

    def loaded_with(self, setting: Setting) -> LoadedModel:
        return self._workload(setting).loaded

    def fields(self, setting: Setting) -> dict[str, Any] | None:
        """Return the config fields that a setting changes. A setting without instances is the unchanged config."""
        if not setting.instances:
            return None
        graphs = search.optimization_fields(self.written, self._served, setting) if self._tries_graphs else {}
        return search.config_fields(self.written, setting) | graphs

    def restore(self) -> None:
        """Give a shared server back the config that it had."""
        if self._loaded is None or self._loaded[0] is not None:
            self._stack.close()
            with Client(self._endpoint) as client:
                load(client, self._subject.name, self._subject.version, self._config({}))

    def _best_load_of_unchanged_config(self) -> Trial:
        space: search.Space = {key: [getattr(Setting(concurrency=1), key)] for key in self.space}
        space["concurrency"] = self.space["concurrency"]
        trials = search.climb(space, lambda tried: self.trial(Setting(concurrency=tried.concurrency)), self.budget, 4)
        return max(trials, key=self._merit)

    def _ruled_out(self, setting: Setting) -> Trial | None:
        crash = crash_against(setting, self.all_trials)
        return crash and crash.updated(setting=setting)

    def _record(self, trial: Trial) -> None:
        self.trials.append(trial)
        with suppress(OSError):
            self.journal.parent.mkdir(parents=True, exist_ok=True)
            write_file(self.journal, TuningJournal(trials=self.all_trials).to_json())

    def _merit(self, trial: Trial) -> float:
        return search.merit(trial, self.budget)

    def _measure(self, setting: Setting) -> Trial:
        try:
            measured = measure(self._workload(setting), setting.concurrency)
        except ServerDown:
            raise
        except Failed as error:
            self._require_server()
            return Trial(setting=setting, failure=error.finding.message)
        failure = measured.wrong or (f"{measured.errors} requests failed" if measured.errors else None)
        self._require_server()
        return Trial(
            setting=setting,
            throughput=measured.throughput,
            p99_ms=measured.latency_ms.p99,
            memory_mb=measured.memory_mb,
            failure=failure,
        )

    def _require_server(self) -> None:
        """Raise if the server is down. Requests fail while it is dying, which must not pass for an ordinary failure."""
        try:
            with Client(self._endpoint) as client:
                client.metadata()
        except RequestFailed as error:
            deadline = time.monotonic() + (0 if self._is_shared else _DYING_SECONDS)
            while not (ending := self._endpoint.ending()) and time.monotonic() < deadline:
                time.sleep(0.1)
            message = f"Triton {ending or 'stopped answering.'}"
            raise ServerDown("server-died", self._subject.name, message, "Check its log.") from error

    @property
    def _is_shared(self) -> bool:
        return self._endpoint.info.kind == "url"

    def _workload(self, setting: Setting) -> Workload:
        fields = self.fields(setting)
        if self._loaded and self._loaded[0] == fields:
            self._in_use = setting
            return self._loaded[1]
        self._loaded = None
        self._stack.close()
        if not self._is_shared:
            self._unload()
        self._in_use = setting
        # Asked to load a model that it holds from unchanged files, Triton may keep the config that it was last given.
        return self._load(fields, self._config(fields or {}) if fields or self._is_shared else None)

    def _unload(self) -> None:
        with Client(self._endpoint) as client:
            client.unload(self._subject.name, members=False)
            if self._subject.stored.needs_gpu or self.budget.max_memory_mb:  # Two configs may not fit at once.
                wait_until_unloaded(client, self._subject.name)

    def _config(self, fields: dict[str, Any]) -> str:
        return json.dumps(pbtxt.to_mapping(self._served) | fields)

    def _load(self, fields: dict[str, Any] | None, config: str | None) -> Workload:
        loaded = self._stack.enter_context(bring_up(self._endpoint, self._subject, config, unload=False))
        loaded = replace(loaded, met_shapes=self._met_shapes)  # Kernels outlast a reload.
        self._loaded = fields, self._stack.enter_context(prepare(loaded, self._trial_settings))
        return self._loaded[1]


def _median_trial(trials: list[Trial]) -> Trial:
    """Return the first trial that failed, or else one with the median throughput and p99."""
    throughput = statistics.median(trial.throughput for trial in trials)
    p99_ms = statistics.median(trial.p99_ms for trial in trials)
    return next((trial for trial in trials if trial.failure), trials[0].updated(throughput=throughput, p99_ms=p99_ms))
