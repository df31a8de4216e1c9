"""Decides which settings the search avoids, once some have crashed the server."""

from collections.abc import Sequence

from tritongen.records.results import Setting, Trial


def crash_against(setting: Setting, trials: Sequence[Trial]) -> Trial | None:
    """Return the crash that rules a setting out, if there is one.

    A crash rules out its config under any load. A number of instances, or the use of CUDA graphs, is also ruled out
    once it has crashed twice and has never worked.
    """
    crashed = [trial for trial in trials if trial.crashed]
    for trial in crashed:
        if trial.setting.updated(concurrency=setting.concurrency) == setting:
            return trial
    if not setting.instances or len(crashed) < 2:
        return None
    for key in ("instances", "cuda_graphs"):
        alike = [trial for trial in trials if getattr(trial.setting, key) == getattr(setting, key)]
        if sum(trial.crashed for trial in alike) > 1 and all(trial.failure for trial in alike):
            return next(trial for trial in alike if trial.crashed)
    return None
