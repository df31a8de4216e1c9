"""`upgrade`: both sides built, served, measured and compared, with one verdict."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Unpack

from tritongen import progress
from tritongen.comparison.known_changes import known_changes
from tritongen.engines.difference import difference
from tritongen.errors import BadInput, Failed
from tritongen.findings import Finding
from tritongen.measure.subject import Subject
from tritongen.records.results import Results, Speedup, has_open_differences
from tritongen.repository.listing import list_models
from tritongen.server.choice import ServerOptions, choose_server
from tritongen.spec.load import load_spec
from tritongen.spec.matrix import expand, job_of
from tritongen.spec.schema import Settings
from tritongen.verbs.building import Built, build_repository
from tritongen.verbs.comparing import compared_records, thresholds
from tritongen.verbs.on_nodes import runs_on_nodes, tools_image
from tritongen.verbs.options import Given, Options, Sources, StrPath, source_list
from tritongen.verbs.racing import Side, race
from tritongen.verbs.running import prove, publish_results
from tritongen.verbs.serving import server_options
from tritongen.verbs.sides import UpgradeSide, side_of
from tritongen.verbs.verdict import conclude, results_folder, save

_EMBEDDED = (
    "Both sides ran on the CPU, on one embedded Triton, with {}. That covers which models load and what ONNX Runtime "
    "computes; it covers neither the releases' Triton and its native backends, nor CUDA, nor TensorRT."
)


@dataclasses.dataclass(frozen=True)
class _Tried:
    side: UpgradeSide
    built: Built
    server: ServerOptions
    results: Results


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
    """Build, serve, measure and compare two sides. Each gets a repository of its own, `OUTPUT-SIDE`."""
    given, spec = Given.of(options, output), load_spec(source_list(source))
    variants = expand(spec, given.settings, options.get("name"))
    job = job_of(spec, given.job, variants)
    assert job.output
    folder, limits = results_folder(job.output, job.results), thresholds(max_regression, min_speedup)
    sides = [side_of("--from", from_, options), side_of("--to", to, options)]
    if from_ == to:
        raise BadInput("option-invalid", "--to", "Both sides are the same.", "Name the side to upgrade to.")
    if sides[0].label == sides[1].label:
        sides = [
            dataclasses.replace(s, label=f"{s.label}-{word}") for s, word in zip(sides, ("old", "new"), strict=True)
        ]
    if runs_on_nodes(job) and not job.dry_run and "{release}" not in (job.tools_image or tools_image(job)):
        message = "Each side needs the image of its own release."
        raise BadInput("option-invalid", "--tools-image", message, "Put {release} in its tag.")
    fleet = [arch for variant in variants for arch in variant.settings.arch]
    findings = list(known_changes(sides[0].release, sides[1].release, fleet))
    for finding in findings:
        progress.log.info("Known to change: %s", finding.message)
    old, new = (_try(side, source, options, job.output, folder) for side in sides)
    if job.dry_run:
        builds = (*old.results.builds, *new.results.builds)
        return Results(
            command="upgrade",
            findings=tuple(findings),
            builds=builds,
            manifests=(*old.results.manifests, *new.results.manifests),
        )
    speedups = tuple(_races(old, new, limits.min_speedup, findings))
    parts = [old.results, new.results.updated(speedups=(*new.results.speedups, *speedups))]
    compared = compared_records([parts], old.side.label, limits, strict=False)
    rivals = {(each.model, each.arch): each for each in old.results.explanations if each.layers}
    differences = [
        difference(each, rival.model_copy(update={"name": f"{rival.name}, {old.side.label}"}))
        for each in new.results.explanations
        if each.layers and (rival := rivals.get((each.model, each.arch)))
    ]
    findings += [*_coverage(old, new), *(each for each in compared.findings if each.code != "nothing-ran")]
    results = compared.updated(command="upgrade", findings=tuple(findings), differences=tuple(differences))
    ran = any(each.status != "not run" for each in new.results.validations)
    results = conclude(results, strict=job.strict, ran=ran)
    return publish_results(_with_verdict(results, old.side.label, new.side.label), folder)


def _try(side: UpgradeSide, source: Sources, options: Options, output: Path, folder: Path) -> _Tried:
    repository = output.with_name(f"{output.name}-{re.sub(r'[^A-Za-z0-9._-]+', '-', side.label)}")
    given = Given.of(options | side.options | {"results": folder}, repository)
    # Set, even to None, so that the spec's own target holds for neither side.
    target = {key: getattr(given.job, key) for key in ("triton", "image")}
    given = dataclasses.replace(given, job=given.job.model_copy(update=target))
    with progress.step(f"Trying {side.label}"):
        built = build_repository(source, given, refusals_fail_cells=True)
        runtime = side.release.onnxruntime if any(d.record.backend == "onnxruntime" for d in built.drafts) else None
        if "builder" in side.options and not runtime and all(not each.cells for each in built.drafts) and built.drafts:
            message = "This Python has no onnxruntime, and no plans are built, so nothing of it would be tried."
            raise BadInput("option-invalid", side.label, message, "Pass --backend tensorrt or --backend tensorrt_rtx.")
        server = dataclasses.replace(server_options(given, built.job), onnxruntime=runtime)
        results = built.results if built.job.dry_run else prove(built, given, server)
    results = results.updated(label=side.label)
    # The side's record of its progress is completed, and the comparison later holds a copy of it.
    return _Tried(side, built, server, save(results, folder, Path(results.path)) if results.path else results)


def _races(old: _Tried, new: _Tried, least: float, findings: list[Finding]) -> Iterator[Speedup]:
    """The two runs were minutes apart, so their speeds are taken again, in turns."""
    kinds = [
        {each.model: each.server and each.server.kind for each in side.results.measurements if each.status != "failed"}
        for side in (old, new)
    ]
    is_fleet = runs_on_nodes(new.built.job)
    for name in (name for name, kind in kinds[1].items() if kinds[0].get(name) == kind and not is_fleet):
        sides = []
        for tried in (new, old):
            (model,) = list_models(tried.built.repository, [name])
            python = next(
                (d.variant.settings.builder.python for d in tried.built.drafts if d.variant.name == name), None
            )
            subject = Subject(model, Settings())
            options = dataclasses.replace(
                tried.server,
                server=choose_server(tried.server, [model]),
                builder_python=python,
                shares_memory=subject.settings.bench.shared_memory != "none",
            )
            sides.append(Side(tried.built.repository, subject, options))
        try:
            found = race(str(sides[0].options.server), sides[0], sides[1], least)
            yield found.model_copy(update={"baseline_release": old.side.label})
        except Failed as error:
            message = f"The two sides cannot be up at once, so their own runs are compared: {error.finding.message}"
            findings.append(Finding("race-failed", "warning", name, message))


def _coverage(old: _Tried, new: _Tried) -> Iterator[Finding]:
    served = [[each for each in side.results.validations if each.server] for side in (old, new)]
    details = [{each.server.detail for each in side if each.server} for side in served]
    if all(served) and all(e.device == "cpu" and e.server and e.server.kind == "embedded" for s in served for e in s):
        message = _EMBEDDED.format(" and ".join(sorted(each)[0] for each in details))
        yield Finding("upgrade-coverage", "warning", "upgrade", message, "For those, run this with Docker and a GPU.")
    if all(served) and details[0] == details[1]:
        message = f"Both sides ran on the very same runtime, {', '.join(details[0])}, so no difference could show."
        yield Finding("sides-identical", "warning", "upgrade", message, "Check --from, --to, --server and --backend.")


def _with_verdict(results: Results, old: str, new: str) -> Results:
    comparison = results.comparison
    assert comparison
    statuses = {cell.status for cell in comparison.cells if cell.release == new}
    is_broken, is_open = "failed" in statuses, statuses - {"passed"} or has_open_differences(results)
    word = "is not safe" if is_broken else "is not proven, though nothing failed" if is_open else "passed every check"
    return results.updated(
        comparison=comparison.model_copy(update={"verdict": f"{old} to {new} {word}. {comparison.verdict}"})
    )
