"""Repairs accuracy on real plans, for a model that passed in simulation and then failed on its GPU."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from tritongen.building.build import BuiltRepository
from tritongen.errors import Failed
from tritongen.findings import Finding
from tritongen.preparing.models import PreparedModel
from tritongen.records.results import Validation
from tritongen.runners.placement import runs_on_nodes
from tritongen.server.kinds import ServerOptions


@dataclasses.dataclass(frozen=True)
class PlanRepair:
    """The result of the search, for one version on one architecture."""

    version: int
    arch: str
    finding: Finding
    nodes: tuple[str, ...] = ()
    """The nodes to keep. Empty unless they also met the budget on samples that the search did not use."""


def repair_failed_plans(
    built: BuiltRepository, validations: Sequence[Validation], options: ServerOptions
) -> list[PlanRepair]:
    """Search for a repair of each failed plan. That takes minutes, so only for the models that ask for it."""
    return [
        _repair(model, arch, options, is_on_nodes=runs_on_nodes(built.repo_settings))
        for model, arch, _ in failed_plans(built, validations)
        if model.variant.settings.quantization.repair and _has_nodes_to_choose(model, arch)
    ]


def failed_plans(
    built: BuiltRepository, validations: Sequence[Validation]
) -> Iterator[tuple[PreparedModel, str, Validation]]:
    """Yield the model, the architecture and the validation of each plan of this build that answered and failed."""
    for model, validation in itertools.product(built.prepared_models, validations):
        is_same_model = validation.model == model.variant.name and validation.version in (None, model.record.version)
        if is_same_model and validation.status == "failed" and validation.checks:
            yield from ((model, plan.arch, validation) for plan in model.plan_builds if plan.arch == validation.arch)


def _has_nodes_to_choose(model: PreparedModel, arch: str) -> bool:
    graph = model.plan_build_for(arch).graph
    return bool(graph.conversion) and not graph.calibration


def _repair(model: PreparedModel, arch: str, options: ServerOptions, *, is_on_nodes: bool) -> PlanRepair:
    def outcome(message: str, remedy: str, nodes: tuple[str, ...] = ()) -> PlanRepair:
        finding = Finding("accuracy-repair", "warning", model.variant.name, message, remedy)
        return PlanRepair(model.record.version, arch, finding, nodes)

    if model.record.interface.sequencing:
        message = "The search on real plans is not implemented for a stateful model."
        return outcome(message, "Use a higher precision here.")
    if is_on_nodes:
        message = "The search on real plans is not implemented for Kubernetes or a remote Docker host."
        return outcome(message, f"Run it on a machine with that GPU, with --only-arch {arch}.")
    from tritongen.diagnosis.repair_trials import search_on_plans

    options = dataclasses.replace(options, builder_python=model.variant.settings.builder.python)
    try:
        search = search_on_plans(model, arch, options)
    except Failed as error:
        return outcome(f"The search on real plans stopped: {error.finding.message}", error.finding.remedy)
    return outcome(search.message, search.remedy(), search.confirmed)
