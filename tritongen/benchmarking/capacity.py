"""Finds the highest throughput of one replica of a model, its bottleneck, and how many replicas a rate needs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from tritongen import progress
from tritongen.benchmarking.bench import failures
from tritongen.benchmarking.bottlenecks import BottleneckSearch, main_bottleneck
from tritongen.benchmarking.remedies import with_remedies
from tritongen.benchmarking.replicas import count_replicas
from tritongen.benchmarking.search import LoadSearch
from tritongen.findings import Finding
from tritongen.inference.loaded import LoadedModel
from tritongen.records.results import Capacity, Measurement, Replicas, Saturation


def find_capacity(loaded: LoadedModel, known: Sequence[Measurement]) -> tuple[Capacity | None, list[Finding]]:
    """Search for the model's highest throughput, starting from the `known` measurements."""
    name = loaded.subject.name
    with ExitStack() as stack:
        search = LoadSearch(loaded, known, stack)
        with progress.step(f"Finding the capacity of {name}"):
            search.explore()
            loads = _confirmed_loads(search)
            tried = tuple(search.probes())
            if failed := next((load for load in loads if load.status == "failed"), None):
                return Capacity(**dict(failed), tried=tried), list(failures(failed))
            if not loads:
                message = "No load was served in full and within `max_p99_ms`, so it has no capacity to report."
                return None, [Finding("capacity-unknown", "warning", name, message, "Raise --max-p99.")]
            bottlenecks = BottleneckSearch(search)
            fastest = max(loads, key=lambda load: load.throughput)
            best = _with_bottlenecks(search, bottlenecks, fastest)
            single = None
            if single_load := next((load for load in loads if load.batch_size == 1), None):
                single = best if single_load is fastest else _with_bottlenecks(search, bottlenecks, single_load)
        replicas = _replicas(search)
    capacity = Capacity(
        **dict(best), single_row=single, is_lower_bound=bool(search.cut_short), replicas=replicas, tried=tried
    )
    return capacity, list(_findings(search, capacity))


def _confirmed_loads(search: LoadSearch) -> list[Measurement]:
    """Measure the best load of batch size 1, and the best of any batch size.

    If requests failed for no stated reason, and do so again at the lightest such load, return only that load.
    """
    if refused := [probe for probe in search.probes() if probe.errors and not _sheds_load(search.loaded)]:
        lightest = search.measurement(min(refused, key=lambda probe: probe.concurrency * probe.batch_size))
        if lightest.status == "failed":
            return [lightest]
    return [load for load in (search.confirmed(1), search.confirmed()) if load]


def _sheds_load(loaded: LoadedModel) -> bool:
    """Tell whether the model is meant to refuse requests when busy. A proxy in front of another's server may be too."""
    policies = []
    for config in (loaded.wire.config, *(member.config for member in loaded.subject.stored.members)):
        policies += [
            config.dynamic_batching.default_queue_policy,
            *config.dynamic_batching.priority_queue_policy.values(),
        ]
    has_queue_limit = any(policy.max_queue_size or policy.default_timeout_microseconds for policy in policies)
    return has_queue_limit or loaded.endpoint.info.kind == "url"


def _with_bottlenecks(search: LoadSearch, bottlenecks: BottleneckSearch, measured: Measurement) -> Saturation:
    if not (stages := bottlenecks.of(measured)):
        return Saturation(**dict(measured))
    bottleneck = main_bottleneck(measured.throughput, stages)
    remedied = with_remedies(search.workload(measured.batch_size), measured.throughput, stages)
    return Saturation(**dict(measured), limited_by=bottleneck.limit, step=bottleneck.step, ladder=remedied)


def _replicas(search: LoadSearch) -> Replicas | None:
    settings = search.settings
    capacity = search.confirmed(settings.batch_size) if settings.target_rate else None
    if not settings.target_rate or not capacity:
        return None
    workload = replace(search.workload(settings.batch_size), settings=settings)
    replicas = count_replicas(workload, settings.target_rate, capacity)
    return replicas.updated(is_upper_bound=replicas.count > 1 and settings.batch_size in search.cut_short)


def _findings(search: LoadSearch, capacity: Capacity) -> Iterator[Finding]:
    name, replicas, target = capacity.model, capacity.replicas, search.settings.target_rate
    if replicas and replicas.open_loop.wrong:
        yield from failures(replicas.open_loop)
    elif target and not (replicas and replicas.is_confirmed):
        tried = f"not even {replicas.open_loop.rate:.4g} requests/s on one" if replicas else "no load of such requests"
        message = f"No number of replicas was confirmed for {target:g} requests/s: {tried} was served in time."
        yield Finding("speed-inconclusive", "warning", name, message, "Raise --max-p99, or use a quieter machine.")
    elif replicas and replicas.is_upper_bound:
        message = f"{replicas.count:,} replicas are enough, but the search ran out of time, so fewer may be too."
        yield Finding("speed-inconclusive", "warning", name, message, "Raise --seconds.")
    if refused := [probe for probe in capacity.tried if probe.errors]:
        load = min(refused, key=lambda probe: probe.concurrency * probe.batch_size)
        message = f"With {load.concurrency} requests in flight, it refused some. Its capacity is that of lighter loads."
        yield Finding("load-refused", "warning", name, message, "Check the limits of its queue, and the server's log.")
