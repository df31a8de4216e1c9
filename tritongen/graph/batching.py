"""Shows by experiment up to which batch size each row's answer is its own.

Triton joins different clients' requests into one batch, so a model whose rows affect each other loads
cleanly and then answers wrongly, only under load. Declared shapes cannot rule that out.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tritongen.data.arrays import Array, Feed, is_float, join, shapes_of
from tritongen.graph.axes import Sizes
from tritongen.graph.search import ProbeRun, Search

_MAGNITUDES = (1.0, 30.0, 0.02, 1.0, 300.0, 0.2, 5.0, 0.002)
_MAX_DISTINCT_ROWS = 61
"""Larger batches repeat rows. A prime, so that no power-of-two stride maps a row onto its own copy."""
_ROUNDING = 1e-5
_HALF_ROUNDING = 2e-3
_AMPLIFIED_ROUNDING = 2e-2
_AMPLIFIED_LOW_PRECISION = 0.25
"""One value that rounds to the next INT8 step can move a deep model's answer this far."""


@dataclass(frozen=True)
class Verdict:
    size: int
    """The largest batch shown to be safe; 0 for none."""
    code: str = ""
    reason: str = ""
    remedy: str = ""
    is_wrong: bool = True
    """False if larger batches could only not be shown to be right."""
    mixes_rows: bool = False


def prove_batching(search: Search, base: Sizes, wanted: int, is_low_precision: bool) -> Verdict:
    probe = _Probe(search, base, max(len(_MAGNITUDES), min(wanted, _MAX_DISTINCT_ROWS)), is_low_precision)
    if fault := probe.fault_alone():
        return fault
    good = 1
    for size in _sizes_to_try(wanted):
        if fault := probe.fault_together(size):
            while size - good > 1:
                middle = (good + size) // 2
                if smaller_fault := probe.fault_together(middle):
                    size, fault = middle, smaller_fault
                else:
                    good = middle
            # Mixing that depends on the values may show only in a large batch, yet be there in a small one.
            safe = good if good > 1 and (not fault.mixes_rows or probe.is_own_at(good)) else 0
            return replace(fault, size=safe)
        good = size
    if wanted > 1 and not probe.answers_differ():
        reason = "every trial row got the same answer, so a row that got another's would go unnoticed"
        return Verdict(
            0, "batching-unproven", reason, "Give samples with different answers through --data.", is_wrong=False
        )
    return Verdict(wanted, is_wrong=False)


def single_row_fault(search: Search, base: Sizes) -> Verdict:
    """Say why a model that works with several rows does not with one."""
    trial = search.attempt(base | dict.fromkeys(search.axes.leading, 1)) if search.values else ProbeRun()
    reason = "the model does not run on a single row" + (f", which fails in {trial.error[:-1]}" if trial.error else "")
    for tensor in search.session.outputs:
        if tensor.name not in trial.misdeclared:
            continue
        shape = list(trial.outputs[tensor.name].shape)
        reason = f"a single row gives output '{tensor.name}' the shape {shape}, not the declared {list(tensor.shape)}"
    return Verdict(0, "batching-fails", reason, "Export it so that it treats one row as it treats several.")


def _sizes_to_try(wanted: int) -> list[int]:
    powers = [1 << exponent for exponent in range(4, wanted.bit_length())]
    return sorted({size for size in (2, 3, 5, 8, *powers, wanted) if 1 < size <= wanted})


class _Probe:
    def __init__(self, search: Search, base: Sizes, count: int, is_low_precision: bool) -> None:
        self._search = search
        self._amplified = _AMPLIFIED_LOW_PRECISION if is_low_precision else _AMPLIFIED_ROUNDING
        self._rounding = _HALF_ROUNDING if is_low_precision else _ROUNDING
        alike = [[s for s in search.samples if shapes_of(s) == shapes_of(sample)] for sample in search.samples]
        # Texts differ in length, and the first may be the only one of its own.
        real = next((group for group in alike if len(group) > 1), search.samples[:1])
        self._rows: list[Feed] = []
        self._alone: list[Feed] = []
        for index in range(count):
            row = real[index % len(real)] if real else search.feed(base, seed=100 + index)
            # A magnitude that the model cannot take, or that overflows, proves nothing.
            for candidate in (self._scaled(row, _MAGNITUDES[index % len(_MAGNITUDES)]), row):
                trial = search.run(candidate)
                if not trial.error and trial.finite:
                    break
            if not trial.error:
                self._rows.append(candidate)
                self._alone.append(trial.outputs)

    def _scaled(self, row: Feed, magnitude: float) -> Feed:
        scaled = dict(row)
        for name, array in row.items():
            rule = self._search.values.get(name)
            if is_float(array) and (rule is None or rule.kind in ("normal", "uniform")):
                scaled[name] = (array.astype(np.float64) * magnitude).clip(-6e4, 6e4).astype(array.dtype)
            elif array.dtype in (np.uint8, np.int8) and magnitude < 1:
                scaled[name] = (array * max(magnitude, 0.05)).astype(array.dtype)
        return scaled

    def fault_alone(self) -> Verdict | None:
        for outputs in self._alone:
            for name, array in outputs.items():
                if array.shape[:1] != (1,):
                    return _not_by_row(name, array, 1)
        return None

    def fault_together(self, size: int, first: int = 0) -> Verdict | None:
        """Try a batch. The smallest is tried with several sets of rows, so that each magnitude meets the others."""
        for start in range(first, first + (4 if size == 2 else 1)):
            picked = [(start + offset) % len(self._rows) for offset in range(size)]
            if fault := self._fault_of(picked):
                return fault
        return None

    def is_own_at(self, size: int) -> bool:
        return not any(self.fault_together(size, first) for first in range(1, len(self._rows)))

    def answers_differ(self) -> bool:
        first = self._alone[0]
        return any(distance(row[name], first[name]) > self._rounding for row in self._alone for name in first)

    def _fault_of(self, picked: Sequence[int]) -> Verdict | None:
        size = len(picked)
        trial = self._search.run(join([self._rows[index] for index in picked]))
        if trial.error:
            remedy = "Export it again with the batch axis dynamic throughout, with no size baked into that node."
            return Verdict(0, "batching-fails", f"a batch of {size} fails in {trial.error[:-1]}", remedy)
        for name, array in trial.outputs.items():
            if array.shape[:1] != (size,):
                return _not_by_row(name, array, size)
            for position, index in enumerate(picked):
                answer = array[position : position + 1]
                difference = distance(answer, self._alone[index][name])
                if difference > self._rounding and not self._is_rounding(name, index, size, position, answer):
                    change = f"by {difference:.2%}" if difference < 1 else "entirely"
                    return Verdict(
                        0,
                        "batching-mixes-rows",
                        f"rows depend on each other: in a batch of {size}, row {position} of output '{name}' "
                        f"differs {change} from that row run alone",
                        "Look for operations across axis 0, dynamic quantization, or a loop unrolled at export.",
                        mixes_rows=True,
                    )
        return None

    def _is_rounding(self, name: str, index: int, size: int, position: int, answer: Array) -> bool:
        """Treat a small difference as rounding if it stays the same when the other rows change."""
        if distance(answer, self._alone[index][name]) > self._amplified:
            return False
        copies = self._search.run(join([self._rows[index]] * size))
        if copies.error:
            return False
        return distance(answer, copies.outputs[name][position : position + 1]) <= self._rounding


def _not_by_row(name: str, array: Array, size: int) -> Verdict:
    reason = f"the first axis of output '{name}' does not count rows: {size} in gave shape {list(array.shape)}"
    return Verdict(0, "batching-output-not-by-row", reason, "To batch, export outputs padded to one row each.")


def distance(actual: Array, expected: Array) -> float:
    """Return the largest difference, relative to the row's own magnitude."""
    if actual.shape != expected.shape:
        return np.inf
    if not is_float(expected):
        return 0.0 if np.array_equal(actual, expected) else np.inf
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True) or not np.isfinite(a[finite]).all():
        return np.inf
    return float(np.abs(a[finite] - b[finite]).max(initial=0) / (np.abs(b[finite]).max(initial=0) + 1e-30))
