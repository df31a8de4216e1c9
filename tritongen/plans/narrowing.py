"""Finds the node at which a build fails, by building parts of the graph with the same runner, builder and options."""

import dataclasses
import math
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tritongen import progress
from tritongen.errors import TritongenError
from tritongen.files.cache import scratch_folder
from tritongen.graph.cutting import Cut, Cutter, NodePath
from tritongen.graph.nodes import bodies_of, first_output, label
from tritongen.graph.source import MODEL_FILE
from tritongen.plans import trtexec
from tritongen.plans.builds import PlanBuild
from tritongen.plans.causes import signature
from tritongen.records.interface import ShapeRange
from tritongen.runners.jobs import LOG, Job, execute

MAX_BUILDS = 24
MAX_SECONDS = 300
_DEPTHS = (0, 2, 8, math.inf)
_NEIGHBOURS = 3


@dataclass
class Narrowed:
    """What has been learnt so far."""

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


class _OutOfBudget(Exception):
    pass


def narrow(plan_build: PlanBuild, job: Job, response: dict[str, Any]) -> Narrowed:
    with progress.step(f"Cutting {plan_build.name} down to the node that fails", "builds") as update:
        search = _Search(plan_build, job, response, update)
        with suppress(_OutOfBudget, TritongenError, OSError):  # The build's own error matters more than these.
            search.run()
            search.found.is_complete = True
    return search.found


class _Search:
    def __init__(self, plan_build: PlanBuild, job: Job, response: dict[str, Any], update: progress.Update) -> None:
        self._plan_build, self._job, self._response, self._update = plan_build, job, response, update
        self._deadline = time.monotonic() + min(MAX_SECONDS, job.timeout)
        profiles = [
            {name: ShapeRange(**sizes) for name, sizes in profile.items() if name not in job.request["shape_tensors"]}
            for profile in job.request["profiles"]
        ]
        self._cutter = Cutter(plan_build.graph.model.path, profiles)
        self._outcomes: dict[int, bool | None] = {}
        self.found = Narrowed(self._cutter)

    def run(self) -> None:
        found, nodes = self.found, self._cutter.nodes
        found.place = named = self._named_by_the_parser()
        if named and not bodies_of(nodes[named]) and self._shrink(named):
            return
        mentioned = None if named else self._mentioned()
        if mentioned and self._fails(self._cutter.around(mentioned, 0)):
            found.place = mentioned
        elif self._fails(self._cutter.trivial()):
            found.fails_on_any_graph, found.place, found.cut = True, None, None
        elif place := self._bisect([place for place, node in nodes.items() if node.op_type != "Constant"]):
            found.place = place
            self._shrink(place)
            # A node may be refused only once something reads it, as a Cast to UINT8 is.
            if (
                named
                and len(named) == 1
                and found.cut
                and nodes[named] in found.cut.model.graph.node
                and len(place) == 1
            ):
                found.place = named

    def _named_by_the_parser(self) -> NodePath | None:
        """The log names the outermost node by its output. The API, from TensorRT 10, also names one in a body."""
        log, nodes = self._job.folder / LOG, self._cutter.nodes
        text = log.read_text(errors="replace") if log.exists() else ""
        logged = re.search(r'While parsing node number \d+ \[(\w+) -> "(.*)"\]', text)
        by_label = [place for place, node in nodes.items() if label(node) == self._response.get("node")]
        by_output = (p for p, node in nodes.items() if logged and (node.op_type, first_output(node)) == logged.groups())
        return by_label[0] if len(by_label) == 1 else next(by_output, None)

    def _mentioned(self) -> NodePath | None:
        """A layer is named after its node, often with a number added."""
        error, nodes = self._response["error"], self._cutter.nodes
        places = [
            place
            for place, node in nodes.items()
            if node.name and node.name in error and not bodies_of(node)
            if re.search(rf"(?<![\w/.]){re.escape(node.name)}(?:_\d+)?(?![\w/])", error)
        ]
        return max(places, key=lambda place: len(nodes[place].name), default=None)

    def _bisect(self, places: Sequence[NodePath]) -> NodePath | None:
        """The first node with which the graph fails as the whole did. None if not even all of them do."""
        low, high = 0, len(places) - 1
        while low < high:
            self.found.suspects = places[low], places[high]
            # A cut can fail for a reason of its own, such as an output that TensorRT cannot give.
            for middle in range((low + high) // 2, high)[:_NEIGHBOURS]:
                if (fails := self._fails(self._cutter.up_to(places[middle]))) is not None:
                    break
            low, high = (low, middle) if fails else (middle + 1, high)
        is_confirmed = self.found.cut is not None or (places and self._fails(self._cutter.up_to(places[high])))
        self.found.suspects = None
        return places[high] if is_confirmed else None

    def _shrink(self, place: NodePath) -> bool:
        return any(self._fails(self._cutter.around(place, depth)) for depth in _DEPTHS)

    def _fails(self, cut: Cut) -> bool | None:
        """True if it fails as the whole graph did, False if it builds, and None if it fails in another way."""
        key = hash(cut.model.SerializeToString())
        if key not in self._outcomes:
            error = self._build(cut).get("error")
            self._outcomes[key] = (signature(error) == signature(self._response["error"]) or None) if error else False
        if self._outcomes[key]:
            self.found.cut = cut
        return self._outcomes[key]

    def _build(self, cut: Cut) -> dict[str, Any]:
        if self.found.builds >= MAX_BUILDS:
            raise _OutOfBudget
        self._check_time()
        with scratch_folder() as folder:
            (folder / "model").mkdir()
            cut.save(folder / "model" / MODEL_FILE)
            job = dataclasses.replace(
                self._job,
                name=f"{self._job.name}-cut",
                folder=folder / "job",
                request=self._request(cut),
                model=folder / "model",
                files=self._plan_build.files,
                timeout=self._deadline - time.monotonic(),
            )
            response = execute(self._plan_build.environment.runner, job)
        self.found.builds += 1
        self._update(self.found.builds, None)
        self._check_time()  # A build that was stopped says nothing about its graph.
        return response

    def _check_time(self) -> None:
        if time.monotonic() >= self._deadline or self._job.cancelled.is_set():
            raise _OutOfBudget

    def _request(self, cut: Cut) -> dict[str, Any]:
        whole, environment = self._job.request, self._plan_build.environment
        inputs = [value.name for value in cut.model.graph.input]
        profiles = [
            {name: sizes for name, sizes in own.items() if name in inputs}
            | {name: sizes.model_dump() for name, sizes in added.items()}
            for own, added in zip(whole["profiles"], cut.profiles, strict=True)
        ]
        request = {**whole, "profiles": profiles, "timing_cache": False}
        if "command" in request:
            request["command"] = trtexec.command(environment.program, environment.toolchain.version, request, inputs)
        return request
