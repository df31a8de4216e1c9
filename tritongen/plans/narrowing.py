"""Finds the node at which a build fails, by building parts of the graph with the same runner, builder and options."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tritongen import progress
from tritongen.errors import TritongenError
from tritongen.files.cache import scratch_folder
from tritongen.graph.cutting import Cut, Cutter, NodePath
from tritongen.graph.nodes import first_output, label
from tritongen.graph.onnx_file import bodies_of
from tritongen.plans.builds import PlanBuild
from tritongen.plans.causes import signature
from tritongen.plans.trials import OutOfBudget, Trials, cutter_for, narrowing_ranges
from tritongen.runners.jobs import LOG, Job

MAX_BUILDS = 24
MAX_SECONDS = 300
_DEPTHS = (0, 2, 8, math.inf)


@dataclass
class Narrowed:
    """What the search has learnt so far."""

    cutter: Cutter
    place: NodePath | None = None
    """The node at fault."""
    suspects: tuple[NodePath, NodePath] | None = None
    """If the search ended early: the first and the last node that may be at fault."""
    cut: Cut | None = None
    """The smallest graph that has failed in the same way."""
    fails_on_any_graph: bool = False
    is_complete: bool = False
    builds: int = 0


def narrow(plan_build: PlanBuild, job: Job, response: dict[str, Any]) -> Narrowed:
    with progress.step(f"Cutting {plan_build.name} down to the node that fails", "builds") as update:
        search = _Search(plan_build, job, response, update)
        with suppress(OutOfBudget, TritongenError, OSError):  # The build's own error matters more than these.
            search.run()
            search.narrowed.is_complete = True
    return search.narrowed


class _Search:
    def __init__(self, plan_build: PlanBuild, job: Job, response: dict[str, Any], update: progress.Update) -> None:
        self._plan_build, self._job, self._response = plan_build, job, response
        self._trials = Trials(MAX_BUILDS, min(MAX_SECONDS, job.timeout), update, job.cancelled)
        self._cutter = cutter_for(plan_build)
        self._outcomes: dict[int, bool | None] = {}
        self.narrowed = Narrowed(self._cutter)

    def run(self) -> None:
        narrowed, nodes = self.narrowed, self._cutter.nodes
        narrowed.place = named = self._named_by_the_parser()
        if named and not bodies_of(nodes[named]) and self._shrink(named):
            return
        mentioned = None if named else self._mentioned()
        if mentioned and self._fails(self._cutter.around(mentioned, 0)):
            narrowed.place = mentioned
        elif self._fails(self._cutter.trivial()):
            narrowed.fails_on_any_graph = True
            narrowed.place = narrowed.cut = None
        elif place := self._bisect([place for place, node in nodes.items() if node.op_type != "Constant"]):
            narrowed.place = place
            self._shrink(place)
            # A node may be refused only once something reads it, as a Cast to UINT8 is.
            is_top_level = len(named or ()) == len(place) == 1
            if named and is_top_level and narrowed.cut and nodes[named] in narrowed.cut.model.graph.node:
                narrowed.place = named

    def _named_by_the_parser(self) -> NodePath | None:
        """Return the node that the parser names. The log gives the outermost; TensorRT 10's API also one in a body."""
        log, nodes = self._job.folder / LOG, self._cutter.nodes
        text = log.read_text(errors="replace") if log.exists() else ""
        logged = re.search(r'While parsing node number \d+ \[(\w+) -> "(.*)"\]', text)
        by_label = [place for place, node in nodes.items() if label(node) == self._response.get("node")]
        by_output = (
            place for place, node in nodes.items() if logged and (node.op_type, first_output(node)) == logged.groups()
        )
        return by_label[0] if len(by_label) == 1 else next(by_output, None)

    def _mentioned(self) -> NodePath | None:
        """Return the node that the error mentions. A layer is named after its node, often with a number added."""
        error, nodes = self._response["error"], self._cutter.nodes
        places = [
            place
            for place, node in nodes.items()
            if node.name and node.name in error and not bodies_of(node)
            if re.search(rf"(?<![\w/.]){re.escape(node.name)}(?:_\d+)?(?![\w/])", error)
        ]
        return max(places, key=lambda place: len(nodes[place].name), default=None)

    def _bisect(self, places: Sequence[NodePath]) -> NodePath | None:
        """Return the first node with which the graph fails as the whole did, or None if even all of them do not."""
        if not places:
            return None

        def fail(indices: list[int]) -> list[bool | None]:
            # A cut can fail for a reason of its own, such as an output that TensorRT cannot give.
            return [self._fails(self._cutter.up_to(places[index])) for index in indices]

        for low, high in narrowing_ranges(len(places), fail):
            self.narrowed.suspects = places[low], places[high]
        is_confirmed = self.narrowed.cut is not None or self._fails(self._cutter.up_to(places[high]))
        self.narrowed.suspects = None
        return places[high] if is_confirmed else None

    def _shrink(self, place: NodePath) -> bool:
        return any(self._fails(self._cutter.around(place, depth)) for depth in _DEPTHS)

    def _fails(self, cut: Cut) -> bool | None:
        """Return True if the cut fails as the whole graph did, False if it builds, and None if it fails otherwise."""
        key = hash(cut.model.SerializeToString())
        if key not in self._outcomes:
            error = self._build(cut).get("error")
            if not error:
                self._outcomes[key] = False
            else:
                self._outcomes[key] = True if signature(error) == signature(self._response["error"]) else None
        if self._outcomes[key]:
            self.narrowed.cut = cut
        return self._outcomes[key]

    def _build(self, cut: Cut) -> dict[str, Any]:
        with scratch_folder() as folder:
            _, response = self._trials.build(self._plan_build, cut, folder)
        self.narrowed.builds = self._trials.builds
        return response
