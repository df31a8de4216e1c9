"""The values that tensors take on real samples. Samples are streamed; memory does not grow with their number."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tritongen.data.arrays import Array, Feed
from tritongen.errors import BadInput
from tritongen.files.digests import code_digest, digest_of
from tritongen.files.verified import verified_folder
from tritongen.precision import probes
from tritongen.precision.editable_graph import EditableGraph
from tritongen.precision.values import array_of, name_of
from tritongen.records.base import Shape

_BINS = 2048
_LEVELS = 128
_PEAKS_FILE = "peaks.json"


@dataclass
class Observed:
    """The statistics of one tensor over the samples."""

    channels: Array
    """The largest magnitude at each position of the last axis; a single one if that axis varies."""
    halved: Array
    """`channels`, measured on half of the samples. The difference shows how far new samples may exceed it."""
    shape: Shape
    """The largest shape seen."""
    energy: Array
    """The sum of squares at each position, over `rows` rows."""
    rows: int = 0
    limit: float = 0
    """The magnitude that quantization keeps."""


def peaks(graph: EditableGraph, samples: Iterable[Feed]) -> dict[str, float]:
    """Return the largest magnitude of every FP32 tensor. It is 0 for one that is always empty or never reached."""
    largest: dict[str, float] = {}
    weights = [value for value in graph.floats() if value.is_initializer()]
    for outputs in probes.magnitudes(graph, samples):
        largest = {name: max(largest.get(name, 0.0), float(peak)) for name, peak in outputs.items()}
    for weight in weights:
        array = array_of(weight)
        largest[name_of(weight)] = float(max(array.max(initial=0), -array.min(initial=0)))
    return largest


def stored_peaks(graph: EditableGraph, samples: Iterable[Feed], digest: str) -> dict[str, float]:
    """Return `peaks`, measured once for all precisions. `digest` is of the source model and the samples."""

    def fill(folder: Path) -> None:
        (folder / _PEAKS_FILE).write_text(json.dumps(peaks(graph, samples), sort_keys=True))

    # A precision that needs a higher opset can have other tensors.
    floats = sorted(map(name_of, graph.floats()))
    key = digest_of([digest, floats, code_digest("precision", "graph", "data")])
    return dict(json.loads((verified_folder("conversions", key, fill) / _PEAKS_FILE).read_bytes()))


def observe(graph: EditableGraph, names: Sequence[str], samples: Iterable[Feed]) -> dict[str, Observed]:
    observed: dict[str, Observed] = {}
    counts = Counter[str]()
    for outputs in probes.values(graph, names, samples):
        for name, array in outputs.items():
            if not array.size:
                continue
            rows = array.reshape(-1, array.shape[-1] if array.ndim else 1)
            channels = np.abs(rows).max(axis=0)
            if not np.isfinite(channels).all():
                message = f"On these samples the tensor '{name}' is NaN or infinite, so it has no range."
                raise BadInput("calibration-invalid", graph.subject, message, "Check the samples, or keep that node.")
            stats = observed.setdefault(name, Observed(channels, channels, array.shape, np.zeros(len(channels))))
            if stats.channels.shape != channels.shape:
                stats.channels, stats.halved, channels = (
                    a.max(keepdims=True) for a in (stats.channels, stats.halved, channels)
                )
            else:
                stats.energy += np.einsum("rc,rc->c", rows, rows)
                stats.rows += len(rows)
            stats.channels = np.maximum(stats.channels, channels)
            stats.shape = max(stats.shape, array.shape, key=np.prod)
            # Counted for each tensor, since a branch may be taken by every other sample.
            counts[name] += 1
            if counts[name] % 2:
                stats.halved = np.maximum(stats.halved, channels)
    for stats in observed.values():
        stats.channels, stats.halved = rounded_up(stats.channels), rounded_up(stats.halved)
    return observed


def set_limits(
    graph: EditableGraph,
    observed: dict[str, Observed],
    divisors: dict[str, Array],
    samples: Iterable[Feed],
    method: str,
    percentile: float,
) -> None:
    """Set each tensor's limit, after its division by `divisors`. Percentile and entropy take a second pass."""
    for name, stats in observed.items():
        stats.limit = float((stats.channels / divisors.get(name, 1)).max())
    if method == "max":
        return
    counts = {name: np.zeros(_BINS) for name, stats in observed.items() if stats.limit > 0}
    for outputs in probes.values(graph, list(counts), samples):
        for name in counts:
            if not outputs[name].size:
                continue
            bins = np.abs(outputs[name] / divisors.get(name, np.float32(1))).ravel() * (_BINS / observed[name].limit)
            counts[name] += np.bincount(np.minimum(bins.astype(np.int32), _BINS - 1), minlength=_BINS)
    for name, histogram in counts.items():
        kept = _least_divergent(histogram) if method == "entropy" else _covering(histogram, percentile)
        observed[name].limit *= kept / _BINS


def rounded_up(values: Array) -> Array:
    """Round up to 8 bits, so that CPUs whose sums differ in the last bit arrive at the same scales."""
    mantissa, exponent = np.frexp(values)
    return np.asarray(np.ldexp(np.ceil(mantissa * 256) / 256, exponent), np.float32)


def _covering(histogram: Array, percentile: float) -> int:
    return min(_BINS, int(np.searchsorted(np.cumsum(histogram), histogram.sum() * percentile / 100)) + 1)


def _least_divergent(histogram: Array) -> int:
    """Return the number of bins whose quantized distribution is nearest, by KL divergence, to the clipped one."""
    histogram = np.concatenate([histogram[1:2], histogram[1:]])  # Exact zeros, as after ReLU, lose nothing.

    def divergence(bins: int) -> float:
        kept = histogram[:bins]
        clipped = np.concatenate([kept[:-1], [histogram[bins - 1 :].sum()]])
        level = np.arange(bins) * _LEVELS // bins
        spread = np.bincount(level, kept) / np.maximum(np.bincount(level, kept > 0), 1)
        quantized, used = np.where(kept > 0, spread[level], 0), clipped > 0
        p, q = clipped[used] / max(clipped.sum(), 1), np.maximum(quantized[used] / max(quantized.sum(), 1), 1e-12)
        return float((p * np.log(p / q)).sum())

    # Few distinct values make any cut look lossless, so no more than a thousandth may be clipped.
    return min(range(_BINS, max(_LEVELS, _covering(histogram, 99.9)) - 1, -8), key=divergence)
