"""`precision: auto`: builds and serves each precision in a scratch repository, and pins the winners on the model."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from tritongen import progress
from tritongen.drafting.models import PreparedModel, prepare_model
from tritongen.errors import BadInput
from tritongen.files.cache import scratch_folder
from tritongen.findings import Finding
from tritongen.records.base import Precision
from tritongen.records.checks import Expect
from tritongen.records.choices import KeptNodes, Loss, PrecisionChoice
from tritongen.records.results import Results
from tritongen.repository.config import usual_rows
from tritongen.spec.matrix import Variant
from tritongen.spec.schema import RepositorySettings
from tritongen.tuning.precisions import LOWEST_FIRST, Outcome, choose, is_decided, outcome_of
from tritongen.workflows.building import build_alone
from tritongen.workflows.options import ParsedOptions
from tritongen.workflows.plan_repair import PlanRepair, repair_failed_plans
from tritongen.workflows.proving import try_out
from tritongen.workflows.testing import server_options_of

_NO_GATES = dict.fromkeys(["min_throughput", "max_p99_ms", "baseline", "min_speedup", "target_rate"])


def choose_precisions(
    variants: Sequence[Variant], repo_settings: RepositorySettings, given: ParsedOptions
) -> tuple[list[Variant], list[PrecisionChoice], list[Finding]]:
    if repo_settings.server_kind == "url":
        message = "`precision: auto` serves each precision from a scratch repository, which that server cannot read."
        raise BadInput("option-invalid", "--server", message, "Let tritongen start the server, or name a precision.")
    pinned, choices, notes = list[Variant](), list[PrecisionChoice](), list[Finding]()
    for _, group in groupby(variants, lambda variant: variant.name):
        versions = list(group)
        if versions[0].is_auto:
            versions, own = _Search(versions, repo_settings, given).run()
            choices += own
            notes += _notes(own, versions) if own else []
        pinned += versions
    return pinned, choices, notes


def _notes(choices: Sequence[PrecisionChoice], versions: Sequence[Variant]) -> Iterator[Finding]:
    """For the choices of one model, and its versions as they were pinned."""
    name, pins = versions[0].name, [*_pins(choices), *_kept_pins(choices, versions)]
    message = f"To keep this choice without a search, replace `precision: auto` by {' and '.join(pins)}."
    yield Finding("precision-chosen", "info", name, message)
    if unmeasured := [choice.arch or "ONNX Runtime" for choice in choices if not choice.device]:
        message = f"No GPU measured it, so for {', '.join(unmeasured)}, simulated accuracy alone chose the precision."
        remedy = "A lower precision can be slower, or wrong on one GPU. Run it there before you deploy it."
        yield Finding("precision-unmeasured", "warning", name, message, remedy)


def _pins(choices: Sequence[PrecisionChoice]) -> list[str]:
    """The keys for the model's entry in the spec."""
    by_arch = ", ".join(f"{choice.arch}: {choice.precision}" for choice in choices)
    keys = [f"arch_precision: {{{by_arch}}}" if choices[0].arch else f"precision: {choices[0].precision}"]
    keys += ["quantization: {repair: true}"] * any(choice.is_repaired for choice in choices)
    keys += ["builder: {sparsity: true}"] * choices[0].sparsity
    return [f"`{key}`" for key in keys]


def _kept_pins(choices: Sequence[PrecisionChoice], versions: Sequence[Variant]) -> Iterator[str]:
    repaired = {kept.version for choice in choices for kept in choice.kept}
    for variant in (variant for variant in versions if variant.settings.version in repaired):
        by_arch = ", ".join(f"{arch}: {json.dumps(nodes)}" for arch, nodes in variant.settings.arch_keep.items())
        yield f"`arch_keep: {{{by_arch}}}`" + (f" on version {variant.settings.version}" if variant.versions else "")


class _Search:
    """For one model. A precision must hold for all its versions."""

    def __init__(self, versions: Sequence[Variant], repo_settings: RepositorySettings, given: ParsedOptions) -> None:
        self._repo_settings, self._given = repo_settings, given
        assert repo_settings.output
        self._source: PreparedModel = prepare_model(versions[-1], repo_settings, repo_settings.output)
        self._interface, self._name = self._source.record.interface, versions[0].name
        self._versions = [self._with_remedies(variant) for variant in versions]

    def run(self) -> tuple[list[Variant], list[PrecisionChoice]]:
        stated = self._versions[0].settings.arch_precision
        archs = [build.arch for build in self._source.plan_builds if build.arch not in stated]
        places: Sequence[str | None] = archs if self._source.plan_builds else [None]
        outcomes: dict[str | None, dict[Precision, Outcome]] = {place: {} for place in places}
        for precision in LOWEST_FIRST:
            waiting = [place for place, own in outcomes.items() if _needs_trial(precision, own)]
            if reason := self._obstacle(precision):
                lost = Outcome(Loss(precision=precision, reason="unavailable", detail=reason), is_built=False)
                found = dict.fromkeys(waiting, lost)
            elif waiting:
                trial, repairs = self._trial(precision, tuple(filter(None, waiting)))
                found = {place: self._outcome(precision, place, trial, repairs) for place in waiting}
            for place in waiting:
                outcomes[place][precision] = found[place]
        choices = [choose(self._name, place, own) for place, own in outcomes.items()]
        # A plan that another machine must build gets its choice there.
        built = [choice for choice in choices if outcomes[choice.arch][choice.precision].is_built]
        return [self._pinned(variant, choices) for variant in self._versions], list(map(self._described, built))

    def _with_remedies(self, variant: Variant) -> Variant:
        """Repair, and sparse kernels for pruned weights, unless the spec has decided on those."""
        quantization, builder = variant.settings.quantization, variant.settings.builder
        if "repair" not in quantization.model_fields_set:
            quantization = quantization.model_copy(update={"repair": True})
        if "sparsity" not in builder.model_fields_set and self._interface.pruned_layers and self._source.plan_builds:
            builder = builder.model_copy(update={"sparsity": True})
        return _changed(variant, variant.precision, quantization=quantization, builder=builder)

    def _obstacle(self, precision: Precision) -> str | None:
        if precision != "fp32" and self._interface.precision != "fp32":
            return f"The graph already computes in {self._interface.precision}."
        if precision in ("bf16", "fp8") and not self._source.plan_builds:
            return f"ONNX Runtime only emulates {precision}."
        if precision in ("int8", "fp8") and not all(variant.settings.calibration for variant in self._versions):
            return "It needs samples to calibrate with; give them with --calibration."
        return None

    def _outcome(
        self, precision: Precision, arch: str | None, trial: Results, repairs: Sequence[PlanRepair]
    ) -> Outcome:
        """A plan that a search repaired is tried again, on all the samples, and competes at the speed that is left."""
        own = [repair for repair in repairs if repair.arch == arch]
        if arch and own and all(repair.nodes for repair in own):
            kept = tuple(KeptNodes(version=repair.version, nodes=repair.nodes) for repair in own)
            again, _ = self._trial(precision, (arch,), kept)
            return outcome_of(precision, again, arch).after_keeping(kept)
        return outcome_of(precision, trial, arch, [repair.finding for repair in own])

    def _trial(
        self, precision: Precision, archs: tuple[str, ...], kept: Sequence[KeptNodes] = ()
    ) -> tuple[Results, list[PlanRepair]]:
        """One full batch at a time, so that Triton's compute time is the engine's own.

        With `kept`, it is the trial of a repair for one architecture, and no other repair is searched for.
        """
        rows = 1 if self._interface.sequencing else usual_rows(self._source.record)
        variants = []
        for variant in self._versions:
            bench = variant.settings.bench.model_copy(
                update=_NO_GATES | {"batch_size": rows, "rates": (), "capacity": False}
            )
            measuring = {"bench": bench, "concurrency": (1,), "expect": Expect(), "arch_precision": {}}
            tried = _keeping(variant, archs[0], kept) if kept else variant
            variants.append(_changed(tried, precision, arch=archs or variant.settings.arch, **measuring))
        with scratch_folder() as scratch, progress.step(f"Trying {self._name} in {precision}"):
            places = {"output": scratch / "repository", "results": scratch / "results"}
            built = build_alone(variants, self._repo_settings.model_copy(update=places))
            if built.repo_settings.dry_run or not built.results.models:
                return built.results, []
            options = server_options_of(self._given, built.repo_settings)
            results = try_out(built, self._given, options)
            return results, [] if kept else repair_failed_plans(built, results.validations, options)

    def _pinned(self, variant: Variant, choices: Sequence[PrecisionChoice]) -> Variant:
        """Plans are all exceptions to FP32, so that hosts which chose differently can still be merged."""
        by_arch = {choice.arch: choice.precision for choice in choices}
        exceptions = variant.settings.arch_precision | {arch: own for arch, own in by_arch.items() if arch}
        for choice in choices:
            variant = _keeping(variant, choice.arch, choice.kept) if choice.arch else variant
        return _changed(variant, by_arch.get(None, "fp32"), arch_precision=exceptions)

    def _described(self, choice: PrecisionChoice) -> PrecisionChoice:
        sparsity = self._versions[0].settings.builder.sparsity and choice.arch is not None
        precision = self._interface.precision if choice.precision == "fp32" else choice.precision
        lost = tuple(loss for loss in choice.lost if loss.precision != precision)
        return choice.model_copy(update={"precision": precision, "lost": lost, "sparsity": sparsity})


def _needs_trial(precision: Precision, outcomes: dict[Precision, Outcome]) -> bool:
    """BF16 is no faster than FP16, so it is only for a model that FP16 spoils."""
    return not is_decided(outcomes) and (precision != "bf16" or outcomes["fp16"].loss is not None)


def _keeping(variant: Variant, arch: str, kept: Sequence[KeptNodes]) -> Variant:
    stated = variant.settings.arch_keep
    found = [node for own in kept if own.version == variant.settings.version for node in own.nodes]
    return variant.with_settings(arch_keep=stated | {arch: (*stated.get(arch, ()), *found)}) if found else variant


def _changed(variant: Variant, precision: Precision, **keys: Any) -> Variant:
    return dataclasses.replace(variant.with_settings(precision=(precision,), **keys), precision=precision)
