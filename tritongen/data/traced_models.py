"""Gives each model of a repository the requests that a trace holds under its own name."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from tritongen.data.readers import trace_files
from tritongen.data.trace_format import traced_requests
from tritongen.progress import log
from tritongen.spec.schema import Checks

S = TypeVar("S", bound=Checks)


def with_own_samples(settings: S, names: Sequence[str], models: Collection[str]) -> S:
    """Point `data` and `calibration` at this model's requests, where they name traces.

    `names` are those that the model may have had in a trace, and `models` those of the whole repository.
    """
    others = set(models) - set(names)
    for key in ("data", "calibration"):
        path = getattr(settings, key, None)
        samples = _samples_of_model(path, names, others)
        if samples is None and path:  # As if it had not been given, so that what the spec or the record says holds.
            settings = settings.updated(**{key: None})
            settings.model_fields_set.discard(key)
        elif samples != path:
            settings = settings.updated(**{key: samples})
    return settings


def _samples_of_model(path: Path | None, names: Sequence[str], others: Collection[str]) -> Path | None:
    """Return `TRACES:NAME` if the path holds traces of a model with one of these names, the first that it has.

    Return None if it holds only what the `others` were sent. Any other path stays as it is.
    """
    traced = traced_models(path) if path else {}
    if path is None or not traced:
        return path
    traced_name = next((name for name in names if name in traced), None)
    if traced_name and (traced[traced_name] or not others):
        return path.absolute().with_name(f"{path.absolute().name}:{traced_name}")
    if not traced_name and traced.keys().isdisjoint(others):
        return path
    lack = "no values of the inputs of" if traced_name else "no request to"
    log.warning("%s has %s '%s', so that model is tried without it.", path, lack, names[0])
    return None


def traced_models(path: Path) -> dict[str, bool]:
    """Return the models that the traces name, each with whether the values of its inputs are there."""
    return _survey(tuple((file, file.stat().st_size, file.stat().st_mtime_ns) for file in trace_files(path)))


@lru_cache(maxsize=8)
def _survey(states: tuple[tuple[Path, int, int], ...]) -> dict[str, bool]:
    models: dict[str, bool] = {}
    for file, *_ in states:
        for request in traced_requests(file):
            if request.model:
                models[request.model] = models.get(request.model, False) or request.has_input_values
    return models
