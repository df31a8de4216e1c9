"""`precision: auto`: times the precisions against each other, proves the fastest, and pins it on the model."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, TypeVar

from tritongen import progress
from tritongen.auto_precision.contest import Candidate, Contest, Outcome, outcome_of
from tritongen.auto_precision.engine_race import race_engines
from tritongen.building.build import BuildOrder, BuiltRepository, build_alone
from tritongen.diagnosis.repair import repair_failed_plans
from tritongen.errors import BadInput, TritongenError
from tritongen.files.cache import scratch_folder
from tritongen.findings import Finding
from tritongen.precisions import FASTEST_FIRST, PRECISIONS, is_quantized
from tritongen.preparing.models import PreparedModel, prepare_model
from tritongen.proving.prove import try_out
from tritongen.proving.tester import server_options_of
from tritongen.records.base import Precision
from tritongen.records.checks import Expect
from tritongen.records.choices import KeptNodes, Loss, PrecisionChoice
from tritongen.records.results import Results
from tritongen.repository.config import usual_rows
from tritongen.runners.placement import runs_on_nodes
from tritongen.spec.matrix import Simulates, Variant
from tritongen.spec.options import ParsedOptions
from tritongen.spec.schema import RepositorySettings
from tritongen.targets.gpus import local_gpus

Place = str | None
"""An architecture. None for ONNX Runtime, which serves one graph everywhere."""
Need = TypeVar("Need")


def with_precisions_chosen(order: BuildOrder, options: ParsedOptions) -> BuildOrder:
    """Give each variant with `precision: auto` its precisions. A model whose search fails is left out."""
    for name, group in groupby(order.variants, lambda variant: variant.name):
        versions = list(group)
        if not versions[0].is_auto:
            continue
        try:
            pinned, choices = _Search(versions, order.repo_settings, options).run()
        except TritongenError as error:
            order = order.without(versions[0].model, error)
            continue
        replacements = iter(pinned)
        order = dataclasses.replace(
            order,
            variants=[next(replacements) if variant.name == name else variant for variant in order.variants],
            choices=[*order.choices, *choices],
            findings=[*order.findings, *(_notes(choices, pinned) if choices else ())],
        )
    return order


def _notes(choices: Sequence[PrecisionChoice], versions: Sequence[Variant]) -> Iterator[Finding]:
    """Yield the findings on one model's choices: how to pin them, and which no GPU measured."""
    name = versions[0].name
    pins = [*_pins(choices), *_kept_pins(choices, versions)]
    message = f"To keep this choice without a search, replace `precision: auto` by {' and '.join(pins)}."
    yield Finding("precision-chosen", "info", name, message)
    if unmeasured := [choice.arch or "ONNX Runtime" for choice in choices if not choice.device]:
        message = f"No GPU measured it, so for {', '.join(unmeasured)}, simulated accuracy alone chose the precision."
        remedy = "A lower precision can be slower, or wrong on one GPU. Run it there before you deploy it."
        yield Finding("precision-unmeasured", "warning", name, message, remedy)


def _pins(choices: Sequence[PrecisionChoice]) -> list[str]:
    """Return the keys that pin the choices in the model's entry in the spec."""
    by_arch = ", ".join(f"{choice.arch}: {choice.precision}" for choice in choices)
    keys = [f"arch_precision: {{{by_arch}}}" if choices[0].arch else f"precision: {choices[0].precision}"]
    if any(choice.is_repaired for choice in choices):
        keys.append("quantization: {repair: true}")
    if choices[0].sparsity:
        keys.append("builder: {sparsity: true}")
    return [f"`{key}`" for key in keys]


def _kept_pins(choices: Sequence[PrecisionChoice], versions: Sequence[Variant]) -> Iterator[str]:
    repaired = {kept.version for choice in choices for kept in choice.kept}
    for variant in versions:
        if variant.settings.version not in repaired:
            continue
        by_arch = ", ".join(f"{arch}: {json.dumps(nodes)}" for arch, nodes in variant.settings.arch_keep.items())
        yield f"`arch_keep: {{{by_arch}}}`" + (f" on version {variant.settings.version}" if variant.versions else "")


class _Search:
    """The search for one model's precisions. A precision must hold for all the model's versions."""

    def __init__(self, versions: Sequence[Variant], repo_settings: RepositorySettings, options: ParsedOptions) -> None:
        if repo_settings.server_kind == "url":
            message = (
                "`precision: auto` serves each precision from a scratch repository, which that server cannot read."
            )
            remedy = "Let tritongen start the server, or name a precision."
            raise BadInput("option-invalid", "--server", message, remedy)
        self._repo_settings, self._options = repo_settings, options
        self._server_options = server_options_of(options, repo_settings)
        assert repo_settings.output
        self._source: PreparedModel = prepare_model(versions[-1], repo_settings, repo_settings.output)
        self._interface = self._source.record.interface
        self._name = versions[0].name
        self._versions = [self._with_repair_and_sparsity(variant) for variant in versions]

    def run(self) -> tuple[list[Variant], list[PrecisionChoice]]:
        stated_precisions = self._versions[0].settings.arch_precision
        archs = [build.arch for build in self._source.plan_builds if build.arch not in stated_precisions]
        places: Sequence[Place] = archs if self._source.plan_builds else [None]
        contests = {place: self._contest(place) for place in places}
        while True:
            if race := _first_need({place: contest.to_race for place, contest in contests.items()}):
                candidates, race_places = race
                self._race(candidates, {place: contests[place] for place in race_places})
            elif trial := _first_need({place: contest.to_validate for place, contest in contests.items()}):
                candidate, trial_places = trial
                assert candidate
                self._validate(candidate, {place: contests[place] for place in trial_places})
            else:
                break
        choices = [contest.choice(self._name, place) for place, contest in contests.items()]
        winners = [contests[choice.arch].candidates[choice.precision] for choice in choices]
        # The final build must find the very graphs that were proven, and simulate those that were not.
        is_proven_as_converted = not stated_precisions and all(winner.simulates == "none" for winner in winners)
        simulates: Simulates = "none" if is_proven_as_converted else "all"
        pinned = [
            dataclasses.replace(self._pinned(variant, choices), simulates=simulates) for variant in self._versions
        ]
        # A plan that another machine must build gets its choice there.
        built = [choice for choice in choices if contests[choice.arch].outcomes[choice.precision].is_built]
        return pinned, list(map(self._as_reported, built))

    def _contest(self, place: Place) -> Contest:
        has_gpu = runs_on_nodes(self._repo_settings) or any(place in (None, gpu.arch) for gpu in local_gpus())
        is_timed = has_gpu and not self._repo_settings.dry_run
        simulates: Simulates = "none" if is_timed and place else "all"
        contest = Contest({precision: Candidate(precision, simulates) for precision in FASTEST_FIRST}, is_timed)
        for precision in FASTEST_FIRST:
            if reason := self._obstacle(precision):
                loss = Loss(precision=precision, reason="unavailable", detail=reason)
                contest.outcomes[precision] = Outcome(loss, is_built=False)
        return contest

    def _with_repair_and_sparsity(self, variant: Variant) -> Variant:
        """Turn on repair, and sparse kernels for pruned weights, unless the spec has decided on those."""
        quantization, builder = variant.settings.quantization, variant.settings.builder
        if "repair" not in quantization.model_fields_set:
            quantization = quantization.updated(repair=True)
        if "sparsity" not in builder.model_fields_set and self._interface.pruned_layers and self._source.plan_builds:
            builder = builder.updated(sparsity=True)
        return _in_precision(variant, variant.precision, quantization=quantization, builder=builder)

    def _obstacle(self, precision: Precision) -> str | None:
        if precision != "fp32" and self._interface.precision != "fp32":
            return f"The graph already computes in {self._interface.precision}."
        if PRECISIONS[precision].is_emulated_by_onnxruntime and not self._source.plan_builds:
            return f"ONNX Runtime only emulates {precision}."
        if is_quantized(precision) and not all(variant.settings.calibration for variant in self._versions):
            return "It needs samples to calibrate with; give them with --calibration."
        return None

    def _race(self, candidates: Sequence[Candidate], contests: Mapping[Place, Contest]) -> None:
        """Build the candidates into one repository, and time their engines."""
        names = {candidate.precision: f"{self._name}_{candidate.precision}" for candidate in candidates}
        variants = [
            dataclasses.replace(variant, name=names[candidate.precision])
            for candidate in candidates
            for variant in self._variants(candidate, list(contests))
        ]
        with self._scratch_build(variants) as built:
            races = race_engines(built, names, self._server_options)
        for place, contest in contests.items():
            race = next((race for race in races if place in (None, race.arch)), None)
            if race is None and not contest.device:  # The server runs them on a CPU, or cannot run them.
                contest.is_timed = False
                contest.candidates = {precision: Candidate(precision, "all") for precision in FASTEST_FIRST}
                continue
            contest.raced, contest.timings = set(candidates), dict(race.timings) if race else {}
            contest.device = race.device if race else contest.device
            for precision in names:
                if precision not in contest.timings and precision not in contest.outcomes:
                    self._explain_untimed(precision, _results_of_model(built.results, names[precision]), place, contest)

    def _explain_untimed(self, precision: Precision, built: Results, place: Place, contest: Contest) -> None:
        """Find why a precision has no time, from its build or a validation. If neither fails, it still contends."""
        if any(build.status == "failed" and place in (None, build.arch) for build in built.builds):
            contest.outcomes[precision] = outcome_of(precision, built, place)
        else:
            self._validate(contest.candidates[precision], {place: contest})

    def _validate(self, candidate: Candidate, contests: Mapping[Place, Contest]) -> None:
        """Give the candidate its outcome, or replace it by its repair, which has to win anew."""
        precision = candidate.precision
        with (
            progress.step(f"Trying {self._name} in {precision}"),
            self._scratch_build(self._variants(candidate, list(contests))) as built,
        ):
            trial = built.results
            if trial.models and not self._repo_settings.dry_run:
                trial = try_out(built, self._options, self._server_options)
        for place, contest in contests.items():
            outcome = outcome_of(precision, trial, place).after_keeping(candidate.kept)
            has_doubtful_answers = outcome.device and outcome.loss and outcome.loss.reason != "unavailable"
            result: Outcome | Candidate = outcome
            if place and has_doubtful_answers and not candidate.kept and self._may_repair(precision):
                result = self._repaired(candidate, place, trial)
            if isinstance(result, Candidate):
                contest.candidates[precision] = result
            else:
                contest.outcomes[precision] = result

    def _may_repair(self, precision: Precision) -> bool:
        return precision != "fp32" and any(variant.settings.quantization.repair for variant in self._versions)

    def _repaired(self, candidate: Candidate, arch: str, trial: Results) -> Candidate | Outcome:
        """Search in simulation first, and then on real plans. Return the repaired candidate, or else its loss."""
        precision, simulated = candidate.precision, Candidate(candidate.precision, "all")
        with self._scratch_build(self._variants(simulated, [arch])) as built:
            outcome = outcome_of(precision, built.results, arch)
            if not built.results.models:
                return outcome
            if outcome.is_repaired and candidate != simulated:
                return simulated
            validations = [validation for validation in trial.validations if validation.arch == arch]
            repairs = repair_failed_plans(built, validations, self._server_options)
        if repairs and all(repair.nodes for repair in repairs):
            kept = tuple(KeptNodes(version=repair.version, nodes=repair.nodes) for repair in repairs)
            return Candidate(precision, "all", kept)
        return outcome_of(precision, trial, arch, [repair.finding for repair in repairs])

    def _variants(self, candidate: Candidate, places: Sequence[Place]) -> list[Variant]:
        """Return each version in this precision, set to be measured with one full batch at a time."""
        rows = 1 if self._interface.sequencing else usual_rows(self._source.record)
        archs = tuple(filter(None, places))
        variants = []
        for variant in self._versions:
            bench = variant.settings.bench.updated(batch_size=rows, rates=(), capacity=False, target_rate=None)
            bench = bench.updated(min_throughput=None, max_p99_ms=None, baseline=None, min_speedup=None)  # No gates.
            measuring = {"bench": bench, "concurrency": (1,), "expect": Expect(), "arch_precision": {}}
            tried = dataclasses.replace(variant, simulates=candidate.simulates)
            for arch in archs:
                tried = _keeping(tried, arch, candidate.kept)
            variants.append(_in_precision(tried, candidate.precision, arch=archs or variant.settings.arch, **measuring))
        return variants

    @contextmanager
    def _scratch_build(self, variants: Sequence[Variant]) -> Iterator[BuiltRepository]:
        """Build the variants into a scratch repository. Conversions and plans are cached, so each is made once."""
        with scratch_folder() as scratch:
            repo_settings = self._repo_settings.updated(output=scratch / "repository", results=scratch / "results")
            yield build_alone(variants, repo_settings)

    def _pinned(self, variant: Variant, choices: Sequence[PrecisionChoice]) -> Variant:
        """Pin the choices. Each plan is an exception to FP32, so that hosts which chose differently can be merged."""
        by_arch = {choice.arch: choice.precision for choice in choices}
        exceptions = variant.settings.arch_precision | {arch: precision for arch, precision in by_arch.items() if arch}
        for choice in choices:
            if choice.arch:
                variant = _keeping(variant, choice.arch, choice.kept)
        return _in_precision(variant, by_arch.get(None, "fp32"), arch_precision=exceptions)

    def _as_reported(self, choice: PrecisionChoice) -> PrecisionChoice:
        """Complete a choice for the record. FP32 stands for no conversion, so it becomes the source's own precision."""
        sparsity = self._versions[0].settings.builder.sparsity and choice.arch is not None
        precision = self._interface.precision if choice.precision == "fp32" else choice.precision
        lost = tuple(loss for loss in choice.lost if loss.precision != precision)
        return choice.updated(precision=precision, lost=lost, sparsity=sparsity)


def _first_need(needs: Mapping[Place, Need]) -> tuple[Need, list[Place]] | None:
    """Return the first thing that is needed, with all the places that need the same, which then share its builds."""
    first = next(filter(None, needs.values()), None)
    return (first, [place for place, need in needs.items() if need == first]) if first else None


def _results_of_model(built: Results, name: str) -> Results:
    """Return what a build of several models says about one."""
    return built.updated(
        builds=tuple(build for build in built.builds if build.model == name),
        conversions=tuple(conversion for conversion in built.conversions if conversion.model == name),
        findings=tuple(finding for finding in built.findings if finding.subject == name),
    )


def _keeping(variant: Variant, arch: str, kept: Sequence[KeptNodes]) -> Variant:
    """Add the nodes that a repair kept for this version to the variant's `arch_keep`."""
    stated = variant.settings.arch_keep
    nodes = [node for repair in kept if repair.version == variant.settings.version for node in repair.nodes]
    return variant.with_settings(arch_keep=stated | {arch: (*stated.get(arch, ()), *nodes)}) if nodes else variant


def _in_precision(variant: Variant, precision: Precision, **keys: Any) -> Variant:
    return dataclasses.replace(variant.with_settings(precision=(precision,), **keys), precision=precision)
