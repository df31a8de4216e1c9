"""`upgrade`: both sides built, served, measured and compared, with one verdict."""

import dataclasses
from pathlib import Path
from typing import Unpack

from tritongen import progress
from tritongen.building.selecting import spec_models
from tritongen.comparison.joining import thresholds, with_regressions_saved
from tritongen.errors import BadInput
from tritongen.files.cache import scratch_folder
from tritongen.findings import Finding
from tritongen.options import Options, Sources, StrPath, source_list
from tritongen.pretrained.services import load_with_services
from tritongen.proving.on_nodes import tools_image
from tritongen.proving.prove import save_with_report
from tritongen.recording.folder import check_unused
from tritongen.records.results import Results
from tritongen.repository.results_folder import results_folder
from tritongen.runners.placement import runs_on_nodes
from tritongen.spec.load import is_repository
from tritongen.spec.matrix import repository_settings
from tritongen.spec.options import ParsedOptions
from tritongen.takeover.preparing import survey_of
from tritongen.takeover.spec_writing import spec_of_repository
from tritongen.targets.backends import backend
from tritongen.upgrading.existing_plans import plans_for, with_references
from tritongen.upgrading.known_changes import known_changes
from tritongen.upgrading.sides import UpgradeSide, side_of
from tritongen.upgrading.trial import compare_sides, try_side, with_faults
from tritongen.verdict.decision import conclude


def upgrade(
    source: Sources = (),
    output: StrPath | None = None,
    *,
    from_: str,
    to: str,
    max_regression: float | None = None,
    min_speedup: float | None = None,
    **options: Unpack[Options],
) -> Results:
    """Build, serve, measure and compare two sides, and their answers. Each gets a repository of its own, `OUTPUT-SIDE`.

    The source may also be a Triton repository, which is only read.
    """
    parsed = ParsedOptions.for_command("upgrade", options, output)
    sources = source_list(source)
    findings: list[Finding] = []
    if len(sources) == 1 and is_repository(sources[0]):
        spec, findings = spec_of_repository(Path(sources[0]))
    else:
        spec = load_with_services(sources, parsed.settings, options.get("name"))
    spec = with_references(spec, options.get("onnx") or {})
    models, asked = spec_models(spec, parsed.settings, options.get("name"))
    repo_settings = repository_settings(spec, parsed.repo_settings, list(models.variants))
    selected = models.only(asked)
    spec, variants = selected.spec, selected.variants
    assert repo_settings.output
    folder = results_folder(repo_settings.output, repo_settings.results)
    limits = thresholds(max_regression, min_speedup)
    builds_plans = bool(variants) and all(
        backend(variant.settings.backend or "").serves == "plans" for variant in variants
    )
    old_side, new_side = _sides(from_, to, options, builds_plans=builds_plans)
    if (
        runs_on_nodes(repo_settings)
        and not repo_settings.dry_run
        and "{release}" not in (repo_settings.tools_image or tools_image(repo_settings))
    ):
        message = "Each side needs the image of its own release."
        raise BadInput("option-invalid", "--tools-image", message, "Put {release} in its tag.")
    fleet = [arch for variant in variants for arch in variant.settings.arch]
    old_plans, new_plans = plans_for(spec, old_side, None), plans_for(spec, new_side, old_side)
    surveys = map(survey_of, spec.existing_models.values())
    backends = {survey.at(version).backend for survey in surveys for version in survey.versions}
    for finding in known_changes(old_side.release, new_side.release, [*fleet, *new_plans.archs], backends):
        progress.log.info("Known to change: %s", finding.message)
        findings.append(finding)
    findings += [*old_plans.findings, *new_plans.findings]
    with scratch_folder() as scratch:
        recording = parsed.path("record") or scratch / "recording"
        check_unused(recording, *(Path(source) for source in sources if is_repository(source)))
        old = try_side(old_side, old_plans, options, repo_settings.output, folder, record=recording)
        against = recording if recording.is_dir() and any(recording.iterdir()) else None
        new = try_side(new_side, new_plans, options, repo_settings.output, folder, against=against)
    if repo_settings.dry_run:
        builds = (*old.results.builds, *new.results.builds)
        refused = [build for build in new.results.builds if build.status == "failed"]
        findings += [Finding("cell-failed", "error", build.name, build.detail) for build in refused]
        manifests = (*old.results.manifests, *new.results.manifests)
        shown = Results(command="upgrade", is_dry_run=True, builds=builds, manifests=manifests)
        return conclude(with_faults(shown, findings, old, new), strict=repo_settings.strict)
    compared = compare_sides(old, new, limits, findings, strict=repo_settings.strict)
    compared = with_regressions_saved(compared, [new.results], results_folder(new.built.repository, None))
    return save_with_report(compared, folder)


def _sides(from_: str, to: str, options: Options, *, builds_plans: bool) -> list[UpgradeSide]:
    """Return the old side and the new one, with labels that differ."""
    old = side_of("--from", from_, options, builds_plans=builds_plans)
    new = side_of("--to", to, options, builds_plans=builds_plans)
    if from_ == to:
        raise BadInput("option-invalid", "--to", "Both sides are the same.", "Name the side to upgrade to.")
    if old.label == new.label:
        return [dataclasses.replace(old, label=f"{old.label}-old"), dataclasses.replace(new, label=f"{new.label}-new")]
    return [old, new]
