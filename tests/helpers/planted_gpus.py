"""Stands in for the GPUs that would serve real plans, with planted speeds and planted faults."""

from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace as Names

import onnxruntime

from tritongen.auto_precision import search as choosing
from tritongen.auto_precision.contest import Timing
from tritongen.auto_precision.engine_race import Race
from tritongen.diagnosis import repair_trials as plan_search
from tritongen.records.results import Check, Validation


@dataclass
class WrongIn:
    """A plan that is wrong unless it keeps this node in higher precision. `then` is planted for one that does."""

    node: str
    then: float | str


def plant(monkeypatch):
    """By architecture and precision: a batch's milliseconds, the status of a validation that misses, or a WrongIn."""
    planted, searched, build_instead = {}, [], plan_search.build_instead

    def outcome(arch, graph):
        found = planted[arch][graph.precision]
        if isinstance(found, WrongIn):
            return found.then if found.node in graph.conversion.kept else "failed"
        return found

    def try_out(built, *_):
        validations = []
        failed = {build.name for build in built.results.builds if build.status == "failed"}
        for model in built.prepared_models:
            for plan in (plan for plan in model.plan_builds if plan.name not in failed):
                found = outcome(plan.arch, plan.graph)
                place = {"model": model.record.name, "backend": model.record.backend, "version": model.record.version}
                place |= {"arch": plan.arch, "device": "A GPU"}
                check = Check(name="grpc", status=found if isinstance(found, str) else "passed", detail="planted")
                validations.append(Validation(**place, status=check.status, checks=(check,)))
        return built.results.updated(validations=tuple(validations))

    def race_engines(built, names, *_):
        """A plan that answers wrongly is the fastest of all."""
        timings, failed = {}, {build.name for build in built.results.builds if build.status == "failed"}
        for model in built.prepared_models:
            for plan in (plan for plan in model.plan_builds if plan.name not in failed):
                found = outcome(plan.arch, plan.graph)
                batch_ms = 0.1 if isinstance(found, str) else found
                timings.setdefault(plan.arch, {})[plan.graph.precision] = Timing([batch_ms / 8] * 20)
        return [Race(arch, "A GPU", own) for arch, own in timings.items()]

    def build_and_note(prepared, arch, graph, repository):
        build_instead(prepared, arch, graph, repository)
        found = planted[arch][graph.precision]
        is_right = isinstance(found, WrongIn) and found.node in graph.conversion.kept
        searched.append((prepared.source.path, 1 if is_right else -1))

    @contextmanager
    def served(*_):
        """The source model's answers, with the wrong sign if the plan is faulty."""
        source, sign = searched[-1]
        session = onnxruntime.InferenceSession(source)
        names = [output.name for output in session.get_outputs()]
        yield Names(
            wire=Names(reply=lambda reply, expected: reply),
            infer=lambda feed: {name: sign * array for name, array in zip(names, session.run(None, feed), strict=True)},
        )

    monkeypatch.setattr(choosing, "try_out", try_out)
    monkeypatch.setattr(choosing, "race_engines", race_engines)
    monkeypatch.setattr(choosing, "local_gpus", lambda: [Names(arch=arch) for arch in planted])
    monkeypatch.setattr(plan_search, "build_instead", build_and_note)
    monkeypatch.setattr(plan_search, "_served", served)
    return planted
