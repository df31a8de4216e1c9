"""The values that tensors take on real samples. Samples are streamed; memory does not grow with their number."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
from onnx import TensorProto

from tritongen.data.arrays import Array, Feed, shapes_of
from tritongen.errors import BadInput
from tritongen.files.digests import code_digest, digest_of
from tritongen.files.verified import verified_folder
from tritongen.precision import probes
from tritongen.precision.editable_graph import EditableGraph
from tritongen.records.base import Shape

_BINS = 2048
_LEVELS = 128
_PEAKS_FILE = "peaks.json"


@dataclass
class Observed:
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


def peaks(bench: EditableGraph, samples: Iterable[Feed]) -> dict[str, float]:
    """The largest magnitude of every FP32 tensor. It is 0 for one that is always empty, or that no sample reaches."""
    found: dict[str, float] = {}
    for outputs in probes.magnitudes(bench, samples):
        found = {name: max(found.get(name, 0.0), float(peak)) for name, peak in outputs.items()}
    weights = (name for name, tensor in bench.weights.items() if tensor.data_type == TensorProto.FLOAT)
    return found | {
        name: float(max(bench.array(name).max(initial=0), -bench.array(name).min(initial=0))) for name in weights
    }


def stored_peaks(bench: EditableGraph, samples: Iterable[Feed], digest: str) -> dict[str, float]:
    """Like `peaks`, measured once for all precisions. `digest` is of the source model and the samples."""

    def fill(folder: Path) -> None:
        (folder / _PEAKS_FILE).write_text(json.dumps(peaks(bench, samples)))

    # A precision that needs a higher opset can have other tensors.
    floats = sorted(name for name, kind in bench.types().items() if kind == TensorProto.FLOAT)
    key = digest_of([digest, floats, code_digest("precision", "graph", "data")])
    return dict(json.loads((verified_folder("conversions", key, fill) / _PEAKS_FILE).read_bytes()))


def observe(bench: EditableGraph, names: Sequence[str], samples: Iterable[Feed]) -> dict[str, Observed]:
    found: dict[str, Observed] = {}
    turns = defaultdict[str, Iterator[int]](count)
    for outputs in probes.values(bench, names, samples):
        for name, array in ((name, array) for name, array in outputs.items() if array.size):
            rows = array.reshape(-1, array.shape[-1] if array.ndim else 1)
            channels = np.abs(rows).max(axis=0)
            if not np.isfinite(channels).all():
                message = f"On these samples the tensor '{name}' is NaN or infinite, so it has no range."
                raise BadInput("calibration-invalid", bench.subject, message, "Check the samples, or keep that node.")
            seen = found.setdefault(name, Observed(channels, channels, array.shape, np.zeros(len(channels))))
            if seen.channels.shape != channels.shape:
                seen.channels, seen.halved, channels = (
                    a.max(keepdims=True) for a in (seen.channels, seen.halved, channels)
                )
            else:
                seen.energy, seen.rows = seen.energy + np.einsum("rc,rc->c", rows, rows), seen.rows + len(rows)
            seen.channels, seen.shape = np.maximum(seen.channels, channels), max(seen.shape, array.shape, key=np.prod)
            # Counted for each tensor, since a branch may be taken by every other sample.
            if next(turns[name]) % 2 == 0:
                seen.halved = np.maximum(seen.halved, channels)
    for seen in found.values():
        seen.channels, seen.halved = rounded_up(seen.channels), rounded_up(seen.halved)
    return found


def observe_shapes(bench: EditableGraph, names: Sequence[str], samples: Iterable[Feed]) -> dict[str, Shape]:
    return {
        name: shape for outputs in probes.values(bench, names, samples) for name, shape in shapes_of(outputs).items()
    }


def set_limits(
    bench: EditableGraph,
    found: dict[str, Observed],
    divisors: dict[str, Array],
    samples: Iterable[Feed],
    method: str,
    percentile: float,
) -> None:
    """Sets each tensor's limit, after its division by `divisors`. Percentile and entropy take a second pass."""
    for name, seen in found.items():
        seen.limit = float((seen.channels / divisors.get(name, 1)).max())
    if method == "max":
        return
    counts = {name: np.zeros(_BINS) for name, seen in found.items() if seen.limit > 0}
    for outputs in probes.values(bench, list(counts), samples):
        for name in (name for name in counts if outputs[name].size):
            bins = np.abs(outputs[name] / divisors.get(name, np.float32(1))).ravel() * (_BINS / found[name].limit)
            counts[name] += np.bincount(np.minimum(bins.astype(np.int32), _BINS - 1), minlength=_BINS)
    for name, histogram in counts.items():
        kept = _least_divergent(histogram) if method == "entropy" else _covering(histogram, percentile)
        found[name].limit *= kept / _BINS


def rounded_up(values: Array) -> Array:
    """Rounds to 8 bits, so that CPUs whose sums differ in the last bit arrive at the same scales."""
    mantissa, exponent = np.frexp(values)
    return np.asarray(np.ldexp(np.ceil(mantissa * 256) / 256, exponent), np.float32)


def _covering(histogram: Array, percentile: float) -> int:
    return min(_BINS, int(np.searchsorted(np.cumsum(histogram), histogram.sum() * percentile / 100)) + 1)


def _least_divergent(histogram: Array) -> int:
    """The number of bins whose quantized distribution is nearest, by KL divergence, to the clipped one."""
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
