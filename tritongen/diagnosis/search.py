"""Finds the first node whose result is wrong in a plan, by building prefixes of its graph and running them.

A marked output keeps TensorRT from fusing a node with the next, and so can hide a fault. A prefix has outputs only at
its end, and everything before that is fused as in the whole graph.
"""

import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from onnx.helper import tensor_dtype_to_np_dtype

from tritongen import progress
from tritongen.diagnosis.cases import Case
from tritongen.diagnosis.judging import CutJudge
from tritongen.errors import TritongenError
from tritongen.files.cache import scratch_folder
from tritongen.graph.cutting import Cut, NodePath
from tritongen.graph.session import RunError
from tritongen.plans.answering import plan_answers
from tritongen.plans.builds import PlanBuild
from tritongen.plans.trials import OutOfBudget, Trials, cutter_for, narrowing_ranges
from tritongen.records.results import OutputScore

_MOST_AT_ONCE = 8
_DEPTHS = (0, 1, 2, 3, 5, 8)
"""Q and DQ count as a step each, so a quantized layer with its activation function takes five."""


@dataclass(frozen=True)
class Outcome:
    """The result of building and running the plan of one graph."""

    cut: Cut
    wrong: Sequence[tuple[Case, OutputScore]] = ()
    """The inputs on which it departs from the simulation, generated ones first."""
    error: str | None = None
    """Why it could not be built, run or judged."""

    @property
    def is_wrong(self) -> bool | None:
        return None if self.error else bool(self.wrong)


@dataclass
class Located:
    """What the search has learnt so far."""

    smallest: Outcome | None = None
    """The outcome of the smallest graph that is wrong."""
    suspects: Sequence[NodePath] = ()
    """The nodes after the last prefix that is right, up to the first one that is wrong."""
    place: NodePath | None = None
    """The last of the suspects, once the search can get no nearer."""
    is_certain: bool = False
    """Whether the prefix just before that node was right. If it could not be judged, the fault may be in it."""
    rebuilt: Outcome | None = None
    changed: dict[str, Outcome] = field(default_factory=dict)
    """The outcome of each change to the spec."""
    is_cut_short: bool = False


Changes = Callable[[Sequence[NodePath]], dict[str, Callable[[], PlanBuild]]]
"""A function from the nodes at fault to the changes to try, each with the function that makes its build."""


class Search:
    def __init__(self, plan_build: PlanBuild, trials: Trials) -> None:
        self._plan_build = plan_build
        self._trials = trials
        self.cutter = cutter_for(plan_build)
        self._width = max(2, min(_MOST_AT_ONCE, len(os.sched_getaffinity(0)) // 2))
        self._judging = threading.Lock()  # An inner tensor can take gigabytes to judge.
        self.located = Located()

    def run(self, plan: Path, bindings: Sequence[str], cases: Sequence[Case], changes: Changes) -> None:
        """Search for the fault in `plan`. Nothing is built unless that plan is wrong on one of the cases."""
        with scratch_folder() as folder:
            whole = self._judged(self._plan_build, self.cutter.whole(), plan, bindings, cases, folder)
        if not whole.wrong:
            return
        self.located.smallest = whole
        # Keep the first generated case and the first real one that show the fault.
        firsts = {case.is_private: case for case, _ in reversed(whole.wrong)}
        showing = [firsts[private] for private in sorted(firsts)]
        with ThreadPoolExecutor(self._width) as pool:
            try:
                self._find_node(pool, showing)
                self._shrink_and_cure(pool, showing, changes)
            finally:
                self._trials.cancelled.set()

    def _find_node(self, pool: ThreadPoolExecutor, cases: Sequence[Case]) -> None:
        located, cutter = self.located, self.cutter
        ends = cutter.ends()
        outcomes: dict[int, Outcome] = {}

        def are_wrong(indices: list[int]) -> list[bool | None]:
            cuts = [cutter.leading_to(ends[: index + 1]) for index in indices]
            outcomes.update(zip(indices, pool.map(partial(self._try, cases=cases), cuts), strict=True))
            return [outcomes[index].is_wrong for index in indices]

        for low, high in narrowing_ranges(len(ends), are_wrong, self._width):
            located.suspects = cutter.between(ends[:low], ends[: high + 1])
            located.smallest = outcomes.get(high, located.smallest)
            is_narrowest = all(index in outcomes for index in range(low, high))
            if is_narrowest and not located.is_cut_short:
                located.place, located.is_certain = ends[high], low == high
            elif self._trials.is_half_spent:  # The rest is for the cures.
                located.is_cut_short = True
                return
            progress.log.info("Nodes that may be at fault: %d", len(located.suspects))

    def _shrink_and_cure(self, pool: ThreadPoolExecutor, cases: Sequence[Case], changes: Changes) -> None:
        located = self.located
        self._trials.check_time()
        changed = {
            change: pool.submit(self._try_change, make, cases)
            for change, make in changes(located.suspects if located.place else ()).items()
        }
        rebuilt = pool.submit(self._try, self.cutter.whole(), cases)
        smaller = [pool.submit(self._try, cut, cut_cases) for cut, cut_cases in self._smaller_graphs(cases)]
        located.changed = {change: future.result() for change, future in changed.items()}
        located.rebuilt = rebuilt.result()
        outcomes = [future.result() for future in smaller]
        located.smallest = next((outcome for outcome in outcomes if outcome.wrong), located.smallest)

    def _smaller_graphs(self, cases: Sequence[Case]) -> list[tuple[Cut, list[Case]]]:
        """Return graphs of the node with ever more of what leads to it. Simulated values stand in for the rest."""
        place, smallest = self.located.place, self.located.smallest
        if place is None or smallest is None:
            return []
        by_size = {
            len(cut.model.graph.node): cut
            for cut in (self.cutter.around(place, depth) for depth in (*_DEPTHS, math.inf))
        }
        cuts = [cut for size, cut in sorted(by_size.items()) if size < len(smallest.cut.model.graph.node)]
        inner = sorted({value.name for cut in cuts for value in cut.model.graph.input} - cases[0].feed.keys())
        if inner:
            leading = self.cutter.around(place, math.inf)
            with scratch_folder() as folder, self._judging:
                cut_judge = CutJudge(self._plan_build, leading, folder)
                values = [cut_judge.tensors(inner, _for_cut(case, leading).feed) for case in cases]
            cases = [replace(case, feed=case.feed | inner_feed) for case, inner_feed in zip(cases, values, strict=True)]
        return [(cut, list(cases)) for cut in cuts]

    def _try_change(self, make: Callable[[], PlanBuild], cases: Sequence[Case]) -> Outcome:
        try:
            self._trials.check_time()
            plan_build = make()
        except (OutOfBudget, TritongenError) as error:
            return self._not_judged(self.cutter.whole(), error)
        return self._try(cutter_for(plan_build).whole(), cases, plan_build)

    def _try(self, cut: Cut, cases: Sequence[Case], plan_build: PlanBuild | None = None) -> Outcome:
        plan_build = plan_build or self._plan_build
        try:
            with scratch_folder() as folder:
                job, response = self._trials.build(plan_build, cut, folder)
                if response.get("error"):
                    return Outcome(cut, error=f"It does not build: {' '.join(response['error'].split())[:200]}")
                return self._judged(plan_build, cut, job.folder / "model.plan", response.get("bindings"), cases, folder)
        except (OutOfBudget, TritongenError, RunError) as error:
            return self._not_judged(cut, error)

    def _not_judged(self, cut: Cut, error: Exception) -> Outcome:
        if isinstance(error, OutOfBudget):
            self.located.is_cut_short = True
            return Outcome(cut, error="The search had reached its limit.")
        return Outcome(cut, error=error.finding.message if isinstance(error, TritongenError) else str(error))

    def _judged(
        self,
        plan_build: PlanBuild,
        cut: Cut,
        plan: Path,
        bindings: Sequence[str] | None,
        cases: Sequence[Case],
        folder: Path,
    ) -> Outcome:
        cases = [_for_cut(case, cut) for case in cases]
        feeds = [(case.feed, case.profile) for case in cases]
        answers = plan_answers(self._trials, plan_build, plan, feeds, bindings, folder)
        with self._judging:
            cut_judge = CutJudge(plan_build, cut, folder)
            scores = [cut_judge.score(case.feed, answer) for case, answer in zip(cases, answers, strict=True)]
        return Outcome(cut, [(case, score) for case, score in zip(cases, scores, strict=True) if not score.passed])


def _for_cut(case: Case, cut: Cut) -> Case:
    """Return the case with only the cut's inputs, in the cut's types."""
    feed = {
        value.name: case.feed[value.name].astype(tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type), copy=False)
        for value in cut.model.graph.input
        if value.name in case.feed
    }
    return replace(case, feed=feed)
