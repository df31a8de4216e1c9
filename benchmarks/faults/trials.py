"""Makes the cases of one model, right and faulty, and measures what each truly costs. Nothing here judges."""

import inspect
import shutil
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import onnx
from conversions import SERVED, Conversion, build, converted
from injector import PRECISIONS, Graph, NotApplicable
from running import answerer, rename, with_names
from storage import digest, filled, remembered, stored, write

from tritongen.files.digests import file_digest

BUDGET = 0.01
RIGHT = "right"
_CLEARLY = 0.005
"""A harmful fault loses this much more than the right conversion."""
_MILD_DROP, _WEAKEST, _BISECTIONS, _STRONG_FACTOR = 0.015, 1 / 64, 5, 3


@dataclass(frozen=True)
class Case:
    conversion: Conversion
    kind: str
    """The fault's name, or `RIGHT`."""
    level: str
    repository: Path
    """The good build. The case's graph is served in the place of its model file."""
    graph: Callable[[], onnx.ModelProto]
    answers: Path | None
    """Where a large model's replies are kept."""
    strength: float | None = None
    drop: float = 0.0
    """How far the score is below that of the FP32 model."""
    is_harmful: bool = False

    @property
    def group(self):
        if self.kind == RIGHT:
            return "over budget" if self.is_harmful else RIGHT
        return "harmful" if self.is_harmful else "harmless"

    def answerer(self):
        """The function from a request to the case's reply. The graph is loaded only if a reply is not on disk."""
        load = cache(lambda: answerer(self.graph()))
        return remembered(lambda feed: load()(feed), self.answers) if self.answers else load()


class Trials:
    def __init__(self, task, cache_folder):
        self.task, self._root, self._requests = task, cache_folder, task.requests()
        self._right_replies = {}
        arrays = [zlib.crc32(array.tobytes()) for array in [*task.samples.values(), *task.calibration.values()]]
        self.folder = cache_folder / "tasks" / f"{task.name}-{digest(file_digest(task.model), arrays, task.shapes)}"

    def random(self, *purpose):
        return np.random.RandomState(zlib.crc32(repr((self.task.name, purpose)).encode()))

    @cached_property
    def score(self):
        """The FP32 model's."""
        return self.task.score_of(self._replies("fp32"))

    def repository(self, conversion):
        samples = filled(self.folder / "samples", lambda folder: np.savez(folder / "data.npz", **self.task.samples))
        folder = self.folder / "builds" / f"{conversion.precision}-{digest(*conversion)}"
        return filled(folder, partial(build, self.task, conversion, samples / "data.npz")) / "repository"

    def forget_builds(self):
        for trials in (self, self.renamed[0]):
            shutil.rmtree(trials.folder / "builds", ignore_errors=True)

    def right(self, conversion):
        case, folder = self._unscored(conversion)
        drop = self._drop(case, folder)
        return replace(case, drop=drop, is_harmful=drop > BUDGET)

    def faulty(self, kind, fault, precision):
        """The cases of one fault: mild and strong, only one of them, or none if it does not apply."""
        if precision not in fault.precisions:
            return []
        levels = self._levels(kind, fault, precision if fault.after_conversion else "fp32")
        levels = list(levels.items())[: 1 if self.task.is_slow else 2]
        return [self.planted(kind, fault, precision, *level) for level in levels]

    def planted(self, kind, fault, precision, level, strength):
        right = self.right(Conversion(precision))
        key = digest(file_digest(right.repository / SERVED), kind, inspect.getsource(fault.plant), strength)
        folder, make = self.folder / "cases" / key, partial(self._faulty_graph, kind, fault, precision, strength)
        graph = make if self.task.is_large else partial(_kept_graph, folder / "model.onnx", make)
        answers = folder / "answers" if self.task.is_large else None
        case = Case(right.conversion, kind, level, right.repository, graph, answers, strength)
        drop = self._drop(case, folder)
        return replace(case, drop=drop, is_harmful=drop > max(BUDGET, right.drop + _CLEARLY))

    def in_rotation(self, faults, precision):
        """The faulty cases of a slow model. Each precision has other kinds, and harmless ones do not count."""
        kinds = sorted(self.random("rotation").permutation(list(faults)).tolist(), key=self._is_not_favoured)
        wanted = self.task.faults_a_precision
        turn = ("int8", "fp8", "fp16", "fp32").index(precision)
        for kind in kinds[turn :: len(PRECISIONS)]:
            for case in self.faulty(kind, faults[kind], precision) if wanted else ():
                wanted -= case.is_harmful
                yield case

    @cached_property
    def renamed(self):
        """The trials of the same model with other names for its inputs and outputs, and those names."""
        task, folder = self.task, self.folder / "renamed"

        def save():
            names = rename(model := onnx.load(task.model))
            write(folder / "model.onnx", model.SerializeToString())
            return names

        names = stored(folder / "names.json", save)
        by_input = {field: with_names(names, getattr(task, field)) for field in ("samples", "calibration", "shapes")}
        return Trials(replace(task, model=folder / "model.onnx", **by_input), self._root), names

    def _is_not_favoured(self, kind):
        return kind not in self.task.favoured

    def _unscored(self, conversion):
        repository = self.repository(conversion)
        folder = self.folder / "cases" / digest(file_digest(repository / SERVED))
        graph, answers = partial(onnx.load, repository / SERVED), folder / "answers" if self.task.is_large else None
        return Case(conversion, RIGHT, conversion.title, repository, graph, answers), folder

    def _replies(self, precision):
        if precision not in self._right_replies:
            answer = self._unscored(Conversion(precision))[0].answerer()
            self._right_replies[precision] = list(map(answer, self._requests))
        return self._right_replies[precision]

    def _drop(self, case, folder):
        def measure():
            return self.score - self.task.score_of(list(map(case.answerer(), self._requests)))

        return float(np.nan_to_num(stored(folder / "drop.json", measure), nan=1.0))

    def _faulty_graph(self, kind, fault, precision, strength):
        path = self.repository(Conversion(precision)) / SERVED if fault.after_conversion else self.task.model
        graph = Graph(onnx.load(path), self.task.requests(self.task.calibration)[0])
        fault.plant(graph, strength, self.random(kind))
        return graph.model if fault.after_conversion else converted(self.task, graph.model, precision)

    def _levels(self, kind, fault, precision):
        def search():
            with suppress(NotApplicable):
                return self._search_levels(kind, fault, precision)
            return {}

        key = digest(kind, inspect.getsource(fault.plant), precision, _MILD_DROP, _BISECTIONS, _STRONG_FACTOR)
        return stored(self.folder / "levels" / key, search)

    def _search_levels(self, kind, fault, precision):
        """Finds the strength that costs just over the budget, by bisection. A slow model runs only some samples."""
        right = self._replies(precision)
        count = len(right) // (10 if self.task.is_large else 4 if self.task.is_slow else 1)
        before = self.task.score_of(right)

        def is_enough(strength):
            answer = answerer(self._faulty_graph(kind, fault, precision, strength))
            replies = [*map(answer, self._requests[:count]), *right[count:]]
            return not (before - self.task.score_of(replies)) * len(right) / count < _MILD_DROP

        if not is_enough(1.0):
            return {} if self.task.is_slow else {"strong": 1.0}
        if not fault.graded:
            return {"strong": 1.0}
        low, high = _WEAKEST, 1.0
        for _ in range(_BISECTIONS - self.task.is_large):
            middle = (low * high) ** 0.5
            low, high = (low, middle) if is_enough(middle) else (middle, high)
        return {"mild": high, "strong": min(1.0, _STRONG_FACTOR * high)} if high < 1 else {"strong": 1.0}


def _kept_graph(path, make):
    if not path.exists():
        write(path, make().SerializeToString())
    return onnx.load(path)
