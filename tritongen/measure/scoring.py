"""How far served outputs are from the reference. Rows are judged one by one, so a wrong row cannot hide."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from tritongen.data.arrays import Array, Feed, is_float
from tritongen.records.base import Precision, Shape
from tritongen.records.checks import Tolerance
from tritongen.records.results import OutputScore
from tritongen.spec.matrix import layered

# From the tightest to the loosest. GPUs compute FP32 matrix products in TF32, with FP16's 10-bit mantissa.
DEFAULT_LIMITS = {
    "fp32": Tolerance(max_error=1e-4, min_cosine=0.999999, min_agreement=1.0),
    "tf32": Tolerance(max_error=0.02, min_cosine=0.9998, min_agreement=0.99),
    "fp16": Tolerance(max_error=0.05, min_cosine=0.999, min_agreement=0.98),
    "bf16": Tolerance(max_error=0.15, min_cosine=0.99, min_agreement=0.95),
    "fp8": Tolerance(max_error=0.35, min_cosine=0.95, min_agreement=0.9),
    "int8": Tolerance(max_error=0.35, min_cosine=0.95, min_agreement=0.9),
}
_SMALL_ROW = 0.1
"""A row smaller than this share of the typical row is judged on that scale; near zero, any error is huge."""


def limits_for(served: Precision, source: Precision, on_gpu: bool, given: Tolerance) -> Tolerance:
    if source in ("int8", "fp8") and not on_gpu:
        source = "fp16"  # The reference quantizes alike; only a rounding here and there can differ.
    order = list(DEFAULT_LIMITS)
    loosest = max(served, source, "tf32" if on_gpu else "fp32", key=order.index)
    limits = DEFAULT_LIMITS[loosest]
    if given.max_error is not None and given.min_cosine is None:  # Or the default would undo the user's limit.
        implied = float(np.sqrt(1 - given.max_error**2)) if given.max_error < 1 else -1.0
        limits = limits.model_copy(update={"min_cosine": min(limits.min_cosine or 1, implied)})
    return layered(Tolerance, limits, Tolerance(**given.model_dump(exclude_none=True)))


class Scorer:
    """Takes replies as they come, and keeps four numbers for each row."""

    def __init__(
        self, limits: Tolerance, outputs: list[str], by_row: bool, random_shapes: Mapping[str, Shape] | None = None
    ) -> None:
        """`random_shapes` is what a random model declares: its dynamic axes may differ from run to run."""
        self._random_shapes = random_shapes or {}
        self._limits, self._outputs, self._by_row = limits, outputs, by_row
        self._rows: dict[str, list[Array]] = defaultdict(list)
        self._equal: dict[str, list[int]] = defaultdict(lambda: [0, 0])
        self._faults: dict[str, str] = {}

    def add(self, found: Feed, expected: Feed, feed: Feed | None = None) -> None:
        """Positions that an attention mask in `feed` hides are left out: nobody reads them, and they are unstable."""
        for name in self._outputs:
            a, b = found.get(name), expected.get(name)
            if (
                a is not None
                and b is not None
                and a.shape == b.shape
                and (mask := padding_mask(feed or {}, b)) is not None
            ):
                a, b = (np.where(mask | np.isnan(each), each, 0).astype(each.dtype) for each in (a, b))
            if fault := self._add(name, a, b):
                self._faults.setdefault(name, fault)

    def scores(self) -> tuple[OutputScore, ...]:
        return tuple(map(self._score, self._outputs))

    @property
    def mean_error(self) -> float:
        """Over all rows and outputs: smoother than the worst row, and so better to steer a search by."""
        rows = [np.concatenate(each, axis=1) for each in self._rows.values()]
        unequal = sum(1 - equal / total for equal, total in self._equal.values() if total)
        errors = sum(float((each[0] / np.maximum(each[2], 1e-12)).mean()) for each in rows)
        return np.inf if self._faults else errors + unequal

    def _add(self, name: str, found: Array | None, expected: Array | None) -> str | None:
        if found is None or expected is None:
            return f"missing from the {'reply' if found is None else 'source model'}"
        declared = self._random_shapes.get(name, ())
        if found.shape != expected.shape and found.ndim == expected.ndim == len(declared):
            sizes = zip(declared, found.shape, expected.shape, strict=True)
            shared = tuple(slice(min(a, b) if size < 0 else None) for size, a, b in sizes)
            found, expected = found[shared], expected[shared]
        if found.shape != expected.shape:
            return f"shape {list(found.shape)}, expected {list(expected.shape)}"
        if not is_float(expected):
            self._equal[name][0] += int(np.count_nonzero(_comparable(found) == _comparable(expected)))
            self._equal[name][1] += expected.size
            return None
        if not expected.size:
            return None
        rows = len(expected) if self._by_row and expected.ndim else 1
        a, b = found.astype(np.float64).reshape(rows, -1), expected.astype(np.float64).reshape(rows, -1)
        finite = np.isfinite(b)
        if not np.isfinite(a[finite]).all() or not np.array_equal(a[~finite], b[~finite], equal_nan=True):
            return "NaN or infinity in other places than the reference"
        if np.isnan(b).all():
            return "only NaN, in the reference too"
        a, b = np.where(finite, a, 0), np.where(finite, b, 0)
        norms = [np.linalg.norm(each, axis=1) for each in (a - b, a, b)]
        self._rows[name].append(np.stack([*norms, (a * b).sum(axis=1)]))
        return None

    def _score(self, name: str) -> OutputScore:
        limits = self._limits
        if name in self._faults:
            return OutputScore(output=name, passed=False, fault=self._faults[name])
        if name not in self._rows:
            equal, total = self._equal[name]
            share = equal / total if total else 1.0
            # Among few values, one near-tie that fell the other way would be too large a share.
            is_one_tie = total - equal == 1 and total >= 8 and limits.min_agreement != 1
            passed = share >= (limits.min_agreement or 0) or is_one_tie
            return OutputScore(output=name, passed=passed, agreement=share, min_agreement=limits.min_agreement)
        distance, found, expected, product = np.concatenate(self._rows[name], axis=1)
        floor = max(_SMALL_ROW * float(np.median(expected)), 1e-6 * float(expected.max()), 1e-12)
        error = float((distance / np.maximum(expected, floor)).max())
        judged = expected >= floor
        cosine = float((product[judged] / np.maximum(found * expected, 1e-300)[judged]).min(initial=1.0))
        return OutputScore(
            output=name,
            passed=error <= (limits.max_error or 0) and cosine >= (limits.min_cosine or 0) - 1e-12,
            error=error,
            max_error=limits.max_error,
            cosine=cosine,
            min_cosine=limits.min_cosine,
        )


def padding_mask(feed: Feed, output: Array) -> Array | None:
    """True where a position of a [rows, sequence, features] output is in use."""
    masks = (mask for name, mask in feed.items() if "attention_mask" in name.lower() or name.lower() == "input_mask")
    fitting = (mask for mask in masks if output.ndim == 3 and is_float(output) and mask.shape == output.shape[:2])
    return next((mask[..., None] != 0 for mask in fitting), None)


def describe(score: OutputScore) -> str:
    if score.fault:
        return f"'{score.output}': {score.fault}"
    if score.error is None:
        return f"'{score.output}': {score.agreement:.2%} equal (least {score.min_agreement:.0%})"
    error = f"error {score.error:.2g} (limit {score.max_error:.2g})"
    return f"'{score.output}': {error}, cosine {score.cosine:.6f} (least {score.min_cosine:.6g})"


def _comparable(array: Array) -> Array:
    if array.dtype != object:
        return array
    return np.array([item.encode() if isinstance(item, str) else item for item in array.flat], object)
