"""Finds inputs that a model accepts, and the sizes between which it does, by running it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tritongen.data.arrays import Feed, is_float
from tritongen.data.generate import generate
from tritongen.errors import BadInput
from tritongen.graph.axes import Axes, Sizes, Span, Spans
from tritongen.graph.hints import Hints
from tritongen.graph.session import RunError, Session
from tritongen.records.interface import Values

MAX_TRIAL_ELEMENTS = 1 << 28
_MAX_GUESSED_ELEMENTS = 1 << 23
_COMMON_SIZES = (224, 32, 256, 64, 128, 384, 512, 640, 299, 518, 96, 160, 192, 240, 288, 320, 416, 448, 1024, 16000)
_SMALL_SIZES = (1, 2, 3, 4, 5, 7, 8, 16, 32, 64, 128)


@dataclass(frozen=True)
class ProbeRun:
    error: str | None = None
    outputs: Feed = field(default_factory=dict)
    misdeclared: dict[str, set[int]] = field(default_factory=dict)
    """Outputs that came out in another shape than ONNX Runtime reports, with the axes that differ."""

    @property
    def ok(self) -> bool:
        return not self.error and not self.misdeclared

    @property
    def finite(self) -> bool:
        return not any(np.isnan(a.astype(np.float32)).any() for a in self.outputs.values() if is_float(a))


class Search:
    """Runs a model on trial inputs. `values` holds the rules that worked; it stays empty if only samples run."""

    def __init__(self, axes: Axes, session: Session, hints: Hints, samples: Sequence[Feed]) -> None:
        self.axes, self.session, self.hints, self.samples = axes, session, hints, samples
        self.values: dict[str, Values] = {}
        self.misdeclared: dict[str, set[int]] = {}
        self.dictated = {
            dim: size
            for tensor in axes.inputs
            for axis, size in hints.axis_sizes(tensor).items()
            if isinstance(dim := (tensor.dims or ())[axis], str)
        }

    def feed(self, sizes: Sizes, seed: int = 0) -> Feed:
        shapes = self.axes.shapes(sizes)
        return generate([tensor.tensor for tensor in self.axes.inputs], self.values, shapes, seed)

    def run(self, feed: Feed) -> ProbeRun:
        try:
            outputs = self.session.run(feed)
        except RunError as error:
            return ProbeRun(str(error))
        wrong = {}
        for tensor in self.session.outputs:
            shape = outputs[tensor.name].shape
            if len(shape) != len(tensor.shape):
                wrong[tensor.name] = set(range(len(shape)))
            elif axes := {i for i, size in enumerate(tensor.shape) if size not in (-1, shape[i])}:
                wrong[tensor.name] = axes
        for name, axes in wrong.items():
            self.misdeclared.setdefault(name, set()).update(axes)
        return ProbeRun(None, outputs, wrong)

    def attempt(self, sizes: Sizes, seed: int = 0) -> ProbeRun:
        if self._elements(sizes) > MAX_TRIAL_ELEMENTS:
            message = f"Inputs of shapes {self.axes.shapes(sizes)} pass {MAX_TRIAL_ELEMENTS:,} elements."
            raise BadInput("tensor-too-large", self.axes.subject, message, "Give smaller shapes or batches.")
        return self.run(self.feed(sizes, seed))

    def answer(self, feed: Feed) -> Feed:
        """Return no outputs if it fails. Unlike `run`, this notes nothing about sizes that may never be served."""
        try:
            return self.session.run(feed)
        except RunError:
            return {}

    def is_affordable(self, sizes: Sizes, base: Sizes) -> bool:
        most = max(_MAX_GUESSED_ELEMENTS, 4 * self._elements(base))
        return self._elements(sizes) <= min(most, MAX_TRIAL_ELEMENTS)

    def size_error(self, sizes: Sizes) -> str | None:
        """Say why the model fails at these sizes. An index may be too large for them, so the least are tried too."""
        inputs, shapes = [tensor.tensor for tensor in self.axes.inputs], self.axes.shapes(sizes)
        try:
            self.session.run(self.feed(sizes))
        except RunError as error:
            least = {name: _least_integers(rule) for name, rule in self.values.items()}
            if least == self.values or not self.answer(generate(inputs, least, shapes, seed=0)):
                return str(error)
        return None

    def first_working(self, known: Spans) -> tuple[Sizes, ProbeRun]:
        """Find sizes and values that run, preferably with the declared output shapes and with no NaN."""
        errors: list[str] = []
        fallback: tuple[Sizes, ProbeRun, dict[str, Values]] | None = None
        rules = self.hints.value_rules(self.axes.inputs)
        for sizes in self._candidates(known):
            for self.values in rules:
                trial = self.attempt(sizes)
                if trial.error:
                    errors.append(trial.error)
                    continue
                if fallback is None or (trial.ok and not fallback[1].ok):
                    fallback = sizes, trial, self.values
                if not trial.ok:
                    break
                if trial.finite and self._reliable(sizes):
                    return sizes, trial
            rankless = any(not t.shape and t.name in self.misdeclared for t in self.session.outputs)
            if fallback and (fallback[1].ok or rankless):
                break
        self.values = {}
        if self.samples:
            sizes = {name: span.opt for name, span in self.axes.observed(self.samples[:1]).items()}
            return sizes, self.run(self.samples[0])
        if fallback and fallback[1].finite and not fallback[1].ok:
            self.values = fallback[2]
            return fallback[:2]
        raise self._no_inputs(known, "the outputs are NaN." if fallback else errors[0])

    def _reliable(self, sizes: Sizes) -> bool:
        """A handful of random values can be valid by luck, so small inputs are drawn many times."""
        draws = min(32, 512 // max(1, self._elements(sizes)))
        return all(not (t := self.attempt(sizes, seed)).error and t.finite for seed in range(1, draws + 1))

    def range_around(self, base: Sizes, free: Sequence[str]) -> Spans:
        """Return a small and a large size that work, for axes with no given range. The axes move together."""

        def works(size: int, pick: Callable[[int, int], int]) -> bool:
            trial = self.attempt(base | {name: pick(size, base[name]) for name in free})
            return trial.ok and trial.finite

        if not free or not self.values:
            return {name: Span(base[name], base[name], base[name]) for name in free}
        size = max(base[name] for name in free)
        larger = (4 * size, 2 * size) if size <= 32 and len(free) == 1 else (size + 32,)
        low = next((n for n in _SMALL_SIZES if n < size and works(n, min)), size)
        high = next((n for n in larger if works(n, max)), 0)
        return {name: Span(min(low, base[name]), base[name], max(high, base[name])) for name in free}

    def _candidates(self, known: Spans) -> Iterator[Sizes]:
        leading = self.axes.leading
        fixed = self.dictated | {name: span.opt for name, span in known.items() if name not in leading}
        free = [name for name in self.axes.names if name not in fixed and name not in leading]
        # An image has two free axes. A volume has three, and at an image's size one batch would take gigabytes.
        spatial = max(sum(dim in free for dim in tensor.dims or ()) for tensor in self.axes.inputs) == 2
        declared = [size for tensor in self.session.outputs for size in tensor.shape if size > 0]
        weights = self.hints.weight_sizes()[:40]
        guesses = [224 if spatial else 32, *declared, *_COMMON_SIZES, *range(1, 65), *weights]
        guesses += [2 * size for size in weights]
        first_axes = [tensor.shape[0] for tensor in self.session.outputs if tensor.shape[:1] > (0,)]
        stated_rows = {name: known[name].min for name in leading if name in known}
        # A size of 1 comes last, because it broadcasts, and so runs even where it is wrong.
        first, *others = dict.fromkeys([guesses[0], *fixed.values(), *guesses] if free else [0])
        others = [size for size in others if size > 1]
        for rows in dict.fromkeys([1, *first_axes, 2, 4, 8, 16, 32] if leading else [1]):
            usual = dict.fromkeys(leading, rows) | dict.fromkeys(free, first) | fixed
            yield usual
            if rows == 1 and any(size > 1 for size in stated_rows.values()):
                yield usual | stated_rows
            tries = [usual | dict.fromkeys(free, size) for size in (others if rows == 1 else others[:8])]
            if len(free) > 1:  # A decoder: a mask over old and new tokens, or one new token.
                tries += [usual | {name: size} for size in (2 * first, 1) for name in free]
            tries += [usual | dict.fromkeys(free, 1)] if free else []
            yield from (sizes for sizes in tries if self._elements(sizes) <= _MAX_GUESSED_ELEMENTS)

    def _elements(self, sizes: Sizes) -> int:
        return sum(math.prod(shape) for shape in self.axes.shapes(sizes).values())

    def _no_inputs(self, known: Spans, error: str) -> BadInput:
        open_axes = set(self.axes.names) - set(self.axes.leading) - set(known) - set(self.dictated)
        options = [self.axes.example(name) for name in self.axes.inputs_with(open_axes)]
        names = ", ".join(f"'{tensor.name}'" for tensor in self.axes.inputs)
        data = f"real samples with --data FILE.npz (arrays {names})"
        remedy = f"Check the sizes in --shape, or give {data}." if known else f"Give {data}."
        if options:
            remedy = f"Give the sizes with {' '.join(options)}, or {data}."
        return BadInput("no-valid-input", self.axes.subject, f"No generated input runs: {error}", remedy)


def _least_integers(rule: Values) -> Values:
    return rule.updated(low=0, high=0) if rule.kind == "integers" and not rule.categories else rule
