"""Finds, for each plan that answered wrongly, the node at fault, a small graph that shows it, and a cure."""

import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from tritongen import progress
from tritongen.building.build import BuiltRepository
from tritongen.diagnosis.cases import Case, cases_for
from tritongen.diagnosis.cures import changes_for
from tritongen.diagnosis.describing import with_search_results
from tritongen.diagnosis.repair import failed_plans
from tritongen.diagnosis.search import Search
from tritongen.errors import TritongenError
from tritongen.files.cache import scratch_folder
from tritongen.plans.builds import PlanBuild
from tritongen.plans.schedule import build_plans, forget_plan
from tritongen.plans.trials import OutOfBudget, Trials
from tritongen.preparing.models import PreparedModel
from tritongen.records.faults import Fault
from tritongen.records.results import Validation
from tritongen.repository.results_folder import results_folder
from tritongen.runners.placement import runs_on_nodes
from tritongen.spec.options import ParsedOptions
from tritongen.validation.failures import read_failure

MAX_BUILDS = 48
_SECONDS = 600
_NOT_SHOWN = (
    "Run by itself, without the server, it computes its graph as simulated on {count} inputs. Look at the conversion, "
    "at the config, or at requests that run together."
)


def locate_faults(built: BuiltRepository, validations: Sequence[Validation], parsed: ParsedOptions) -> list[Fault]:
    """Search each plan with wrong outputs.

    One that only misses its budget computes correctly, and is left to repair.
    """
    faults = []
    for model, arch, validation in failed_plans(built, validations):
        if any(not score.passed for check in validation.checks for score in check.outputs):
            fault = Fault(model=model.variant.name, version=model.record.version, arch=arch)
            if obstacle := _obstacle(built, model, arch):
                faults.append(fault.updated(stopped=obstacle))
            else:
                results = results_folder(built.repository, built.repo_settings.results)
                faults.append(_locate(fault, model, validation, parsed, results))
    return faults


def _obstacle(built: BuiltRepository, model: PreparedModel, arch: str) -> str | None:
    plan_build = model.plan_build_for(arch)
    if runs_on_nodes(built.repo_settings) or not plan_build.gpu:
        return f"The search needs the GPU in this machine. Run it on one with that GPU, with --only-arch {arch}."
    if plan_build.interface.sequencing:
        return "The search is not implemented for a stateful model."
    if plan_build.interface.obstacle or not plan_build.interface.deterministic:
        return "The search needs a graph that ONNX Runtime runs, with the same answers each time."
    return None


def _locate(fault: Fault, model: PreparedModel, validation: Validation, parsed: ParsedOptions, results: Path) -> Fault:
    plan_build = model.plan_build_for(fault.arch)
    seconds = parsed.options.get("locate_timeout") or _SECONDS
    limit = f"The search stopped at its limit of {MAX_BUILDS} builds or {seconds:g} s; --locate-timeout sets the time."
    with progress.step(f"Finding where {plan_build.name} goes wrong", "builds") as update, scratch_folder() as scratch:
        trials = Trials(MAX_BUILDS, seconds, update)
        search = None
        try:
            search, cases = Search(plan_build, trials), _cases(plan_build, validation)
            (cached,) = build_plans([plan_build], None, dry_run=True)
            plan = cached.files.get(f"model.{fault.arch}.plan")
            if not (cached.plan and isinstance(plan, Path) and cases):
                return fault.updated(stopped="The cache no longer has the plan, or its request.")
            changes = partial(changes_for, model, fault.arch, search.cutter, scratch)
            search.run(plan, [tensor.name for tensor in cached.plan.inputs], cases, changes)
            if search.located.rebuilt and not search.located.rebuilt.is_wrong:
                forget_plan(plan_build)
            stopped = limit if search.located.is_cut_short else None
            if search.located.smallest is None:
                stopped = _NOT_SHOWN.format(count=len(cases))
        except OutOfBudget:
            stopped = limit
        except TritongenError as error:
            stopped = f"The search stopped: {error.finding.message}"
        except Exception as error:  # The run's verdict and its record matter more than this search.
            progress.log.debug("The search failed", exc_info=True)
            stopped = f"The search stopped: {type(error).__name__}: {error}"
    fault = fault.updated(stopped=stopped, builds=trials.builds, seconds=trials.elapsed)
    return (
        with_search_results(fault, search.located, search.cutter, results, parsed.path("keep_samples"))
        if search
        else fault
    )


def _cases(plan_build: PlanBuild, validation: Validation) -> list[Case]:
    for check in validation.checks:
        if check.replay and any(not score.passed for score in check.outputs):
            words = shlex.split(check.replay)
            note, failure = read_failure(Path(words[words.index("--replay") + 1]))
            if failure:
                return cases_for(plan_build, failure.feed, is_private=bool(note.samples))
    return cases_for(plan_build, None, is_private=False)
