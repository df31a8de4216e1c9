"""Times the engines of a model's precisions, which lie side by side in one repository."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial

from tritongen import progress
from tritongen.auto_precision.contest import Timing, is_settled
from tritongen.auto_precision.engine_times import Timer, engine_timer, time_in_turns
from tritongen.building.build import BuiltRepository
from tritongen.errors import Failed
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.loading import attach, load
from tritongen.inference.under_test import ModelUnderTest
from tritongen.proving.on_nodes import prove_on_nodes
from tritongen.records.base import Precision
from tritongen.records.results import Measurement
from tritongen.repository.listing import list_models
from tritongen.runners.placement import runs_on_nodes
from tritongen.server.choice import choose_server
from tritongen.server.client import Client
from tritongen.server.endpoint import Endpoint
from tritongen.server.kinds import ServerOptions
from tritongen.spec.schema import Settings


@dataclass(frozen=True)
class Race:
    arch: str | None
    device: str
    timings: Mapping[Precision, Timing]
    """A precision that did not load, or did not answer, has no timing."""


def race_engines(built: BuiltRepository, names: Mapping[Precision, str], options: ServerOptions) -> list[Race]:
    """Return a race for each GPU that ran the models. `names` has the model of each precision."""
    written = {model.name for model in built.results.models}
    names = {precision: name for precision, name in names.items() if name in written}
    if not names:
        return []
    if runs_on_nodes(built.repo_settings):
        return _from_measurements(prove_on_nodes(built, built.results).measurements, names)
    stored = {model.name: model.as_served() for model in list_models(built.repository, list(names.values()))}
    options = replace(options, builder_python=built.prepared_models[0].variant.settings.builder.python)
    server = choose_server(options, list(stored.values()))
    subjects = {precision: ModelUnderTest(stored[name], Settings()) for precision, name in names.items()}
    subjects = {precision: subject for precision, subject in subjects.items() if not server.obstacle(subject.stored)}
    if not subjects:
        return []
    with server.start(built.repository, [subject.stored for subject in subjects.values()]) as endpoint:
        together = _race(endpoint, subjects)
    if together is None:
        return []
    if len(together.timings) == len(subjects):
        return [together]
    # The engines may not fit on the GPU together, or one may have killed the server.
    alone = []
    for precision, subject in subjects.items():
        with server.start(built.repository, [subject.stored]) as endpoint:
            alone.append(_race(endpoint, {precision: subject}))
    timings = {precision: timing for race in alone if race for precision, timing in race.timings.items()}
    if timings.keys() == together.timings.keys():
        return [together]
    return [replace(together, timings={precision: timing.alone() for precision, timing in timings.items()})]


def _race(endpoint: Endpoint, subjects: Mapping[Precision, ModelUnderTest]) -> Race | None:
    """Time the models in turns on one server. Return None if the server runs them on a CPU."""
    with ThreadPoolExecutor(len(subjects)) as pool:
        is_loaded = dict(zip(subjects, pool.map(partial(_load, endpoint), subjects.values()), strict=True))
    with ExitStack() as stack:
        clients = {protocol: stack.enter_context(Client(endpoint, protocol)) for protocol in endpoint.protocols}
        models: dict[Precision, LoadedModel] = {}
        for precision in filter(is_loaded.get, subjects):
            with suppress(Failed):
                models[precision] = attach(endpoint, subjects[precision], clients, None)
        if not models:
            gpu = endpoint.gpus[0] if endpoint.gpus else None
            return Race(gpu.arch, gpu.name, {}) if gpu else None
        first = next(iter(models.values()))
        if first.evidence.device in (None, "cpu"):
            return None
        with progress.step(f"Timing {', '.join(models)} in turns"):
            times = time_in_turns(
                {precision: partial(_or_none, engine_timer(loaded)) for precision, loaded in models.items()},
                lambda so_far: is_settled(_timings(so_far)),
                first.subject.settings.bench.max_seconds,
            )
    return Race(first.evidence.arch, str(first.evidence.device), _timings(times))


def _load(endpoint: Endpoint, subject: ModelUnderTest) -> bool:
    with suppress(Failed), Client(endpoint) as client:
        load(client, subject.name, subject.version)
        return True
    return False


def _or_none(timer: Timer) -> float | None:
    with suppress(Failed):
        return timer()
    return None


def _timings(times: Mapping[Precision, Sequence[float]]) -> dict[Precision, Timing]:
    return {precision: Timing(ms) for precision, ms in times.items()}


def _from_measurements(measurements: Sequence[Measurement], names: Mapping[Precision, str]) -> list[Race]:
    """Make races from jobs that each measured one precision. A compute time gets its throughput's uncertainty."""
    precisions = {name: precision for precision, name in names.items()}
    timings: dict[tuple[str | None, str], dict[Precision, Timing]] = {}
    devices: dict[str | None, str] = {}
    for measured in measurements:
        if measured.device and measured.device != "cpu" and measured.server_ms and measured.server_ms.compute:
            low, high = measured.throughput_interval
            timing = Timing([measured.server_ms.compute / measured.batch_size], (high - low) / (high + low))
            place = measured.arch, devices.setdefault(measured.arch, measured.device)
            timings.setdefault(place, {})[precisions[measured.model]] = timing
    return [Race(arch, device, by_precision) for (arch, device), by_precision in timings.items()]
