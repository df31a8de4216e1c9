"""The parts of `upgrade`: trying one side, and comparing the two."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

from tritongen import progress
from tritongen.building.build import BuiltRepository, build_order, build_repository
from tritongen.comparison.changes import Thresholds
from tritongen.comparison.joining import compared_records
from tritongen.engines.difference import difference
from tritongen.errors import BadInput, Failed
from tritongen.findings import Finding
from tritongen.inference.under_test import ModelUnderTest
from tritongen.options import Options
from tritongen.proving.baselines import Side, race_each
from tritongen.proving.prove import prove
from tritongen.proving.tester import server_options_of
from tritongen.records.results import Gate, Results, Speedup
from tritongen.repository.listing import list_models
from tritongen.repository.results_folder import save
from tritongen.runners.placement import runs_on_nodes
from tritongen.server.choice import choose_server
from tritongen.server.kinds import ServerOptions
from tritongen.spec.options import ParsedOptions
from tritongen.spec.schema import Settings
from tritongen.targets.backends import UNKNOWN, backend
from tritongen.upgrading.existing_plans import SidePlans
from tritongen.upgrading.sides import UpgradeSide
from tritongen.verdict.decision import conclude, verdict_of
from tritongen.verdict.outcome import Outcome

_WORDS = {0: "passed every check", Failed.exit_code: "is not safe"}
_EMBEDDED = (
    "Both sides ran on the CPU, on one embedded Triton, with {}. That covers which models load and what ONNX Runtime "
    "computes; it covers neither the releases' Triton and its native backends, nor CUDA, nor TensorRT."
)


@dataclasses.dataclass(frozen=True)
class TriedSide:
    side: UpgradeSide
    built: BuiltRepository
    server: ServerOptions
    results: Results


def try_side(
    side: UpgradeSide,
    plans: SidePlans,
    options: Options,
    output: Path,
    folder: Path,
    *,
    record: Path | None = None,
    against: Path | None = None,
) -> TriedSide:
    """Build and prove one side. The old side's answers go to `record`, and the new side's are judged `against` them."""
    repository = output.with_name(f"{output.name}-{re.sub(r'[^A-Za-z0-9._-]+', '-', side.label)}")
    parsed = ParsedOptions.of(options | side.options | {"results": folder}, repository)
    # Set, even to None, so that the spec's own target holds for neither side.
    target = {key: getattr(parsed.repo_settings, key) for key in ("triton", "image")}
    parsed = dataclasses.replace(parsed, repo_settings=parsed.repo_settings.updated(**target))
    with progress.step(f"Trying {side.label}"):
        built = build_repository(build_order(plans.spec, parsed, refusals_fail_builds=True, settled=plans.builds))
        serves_onnx = any(backend(build.backend).serves == "onnx" for build in built.results.builds)
        runtime = side.release.onnxruntime if serves_onnx else None
        serves_plans = any(backend(build.backend).serves == "plans" for build in built.results.builds)
        if "builder" in side.options and serves_onnx and not runtime and not serves_plans:
            message = "This Python has no onnxruntime, and no plans are built, so nothing of it would be tried."
            raise BadInput("option-invalid", side.label, message, "Pass --backend tensorrt or --backend tensorrt_rtx.")
        server = dataclasses.replace(server_options_of(parsed, built.repo_settings), onnxruntime=runtime)
        results = built.results
        if not built.repo_settings.dry_run:
            results = prove(built, parsed, server, capacity=False, record=record, against=against)
    results = results.updated(label=side.label, gates=(*results.gates, *_lint_gates(built.results)))
    # The side's record of its progress is completed, and the comparison later holds a copy of it.
    return TriedSide(side, built, server, save(results, folder) if results.path else results)


def _lint_gates(built: Results) -> Iterator[Gate]:
    """Yield a failed gate for each model that the Triton release would refuse, even if it loaded here."""
    for model in built.models:
        errors = [finding for finding in built.findings if (finding.subject, finding.severity) == (model.name, "error")]
        if errors:
            backend_name = next((build.backend for build in built.builds if build.model == model.name), UNKNOWN.name)
            detail = f"{errors[0].message} {errors[0].remedy}".strip()
            yield Gate(model=model.name, backend=backend_name, name="lint", status="failed", detail=detail)


def compare_sides(old: TriedSide, new: TriedSide, limits: Thresholds, known: list[Finding], *, strict: bool) -> Results:
    findings = list(known)
    speedups = tuple(_races(old, new, limits.min_speedup, findings))
    parts = [old.results, new.results.updated(speedups=(*new.results.speedups, *speedups))]
    compared = compared_records([parts], old.side.label, limits, is_upgrade=True)
    rivals = {
        (explanation.model, explanation.arch): explanation
        for explanation in old.results.explanations
        if explanation.layers
    }
    differences = [
        difference(explanation, rival.updated(name=f"{rival.name}, {old.side.label}"))
        for explanation in new.results.explanations
        if explanation.layers and (rival := rivals.get((explanation.model, explanation.arch)))
    ]
    notes, doubts = _coverage(old, new)
    findings += [*notes, *(finding for doubt in doubts for finding in doubt.findings()), *compared.findings]
    caveats = (*(doubt.as_caveat() for doubt in doubts), *old.built.results.caveats, *new.built.results.caveats)
    results = compared.updated(command="upgrade", differences=tuple(differences), caveats=caveats)
    results, comparison = with_faults(results, findings, old, new), compared.comparison
    assert comparison
    word = _WORDS.get(verdict_of(results).exit_code, "is not proven, though nothing failed")
    sentence = f"{old.side.label} to {new.side.label} {word}. {comparison.verdict}"
    return conclude(results.updated(comparison=comparison.updated(verdict=sentence)), strict=strict)


def with_faults(results: Results, findings: list[Finding], *sides: TriedSide) -> Results:
    """Add the findings, and the bad input that kept a side from trying some of its models."""
    troubled = [side.results for side in sides if side.results.exit_code == BadInput.exit_code]
    faults = [finding for side_results in troubled for finding in side_results.findings if finding.severity == "error"]
    return results.updated(findings=(*findings, *faults), exit_code=BadInput.exit_code if troubled else 0)


def _races(old: TriedSide, new: TriedSide, least: float, findings: list[Finding]) -> Iterator[Speedup]:
    """Measure the two sides' speeds again, in turns, since their own runs were minutes apart."""
    kinds = [
        {
            measured.model: measured.server and measured.server.kind
            for measured in side.results.measurements
            if measured.status != "failed"
        }
        for side in (old, new)
    ]
    if runs_on_nodes(new.built.repo_settings):
        return
    names = [name for name, kind in kinds[1].items() if kinds[0].get(name) == kind]
    for name, speedup in race_each([(_to_race(new, name), _to_race(old, name)) for name in names], least):
        if isinstance(speedup, Speedup):
            yield speedup.updated(baseline_release=old.side.label)
        else:
            message = f"The two sides cannot be up at once, so their own runs are compared: {speedup.finding.message}"
            findings.append(Finding("race-failed", "warning", name, message))


def _to_race(tried: TriedSide, name: str) -> Side:
    (model,) = list_models(tried.built.repository, [name])
    variants = (prepared.variant for prepared in tried.built.prepared_models if prepared.variant.name == name)
    python = next((variant.settings.builder.python for variant in variants), None)
    subject = ModelUnderTest(model.as_served(), Settings())
    shared_memory = subject.settings.bench.shared_memory
    options = dataclasses.replace(tried.server, builder_python=python, shared_memory=shared_memory)
    return Side(tried.built.repository, subject, choose_server(options, [model]))


def _coverage(old: TriedSide, new: TriedSide) -> tuple[list[Finding], list[Outcome]]:
    """Return what the comparison does not cover, and what keeps it from proving anything."""
    notes, doubts = [], []
    served = [[validation for validation in side.results.validations if validation.server] for side in (old, new)]
    details = [{validation.server.detail for validation in side if validation.server} for side in served]
    if all(served) and all(e.device == "cpu" and e.server and e.server.kind == "embedded" for s in served for e in s):
        message = _EMBEDDED.format(" and ".join(sorted(runtimes)[0] for runtimes in details))
        remedy = "For those, run this with Docker and a GPU."
        notes.append(Finding("upgrade-coverage", "warning", "upgrade", message, remedy))
    servers = [validation.server for side in served for validation in side if validation.server]
    for substitution in dict.fromkeys(sentence for server in servers for sentence in server.substitutions):
        remedy = "Install that version, or run this with Docker."
        doubts.append(Outcome("inconclusive", "upgrade", substitution, "runtime-substituted", remedy))
    if all(served) and details[0] == details[1]:
        message = f"Both sides ran on the very same runtime, {', '.join(details[0])}, so no difference could show."
        remedy = "Check --from, --to, --server and --backend."
        doubts.append(Outcome("inconclusive", "upgrade", message, "sides-identical", remedy))
    return notes, doubts
