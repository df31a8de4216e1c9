"""Decides what goes into each folder of the repository, with all its versions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import groupby
from pathlib import Path

from tritongen.data.samples import TextPreprocess
from tritongen.errors import BadInput, NeedsCalibration, NoGpu, TargetRefuses, TritongenError
from tritongen.findings import Finding
from tritongen.graph.probe_request import SizesRejected
from tritongen.preparing.models import PreparedModel, prepare_model, prepare_what_builds
from tritongen.preparing.pipelines import Folder
from tritongen.preparing.versions import sharing_one_config
from tritongen.records.model import ModelRecord
from tritongen.records.results import Build
from tritongen.spec.matrix import Variant
from tritongen.spec.schema import RepositorySettings, Settings, Spec
from tritongen.targets.backends import UNKNOWN


@dataclass(frozen=True)
class FolderDraft:
    """One model's folder: the versions that are built, and those that are copied from an existing repository."""

    name: str
    prepared: Sequence[PreparedModel]
    carried: Sequence[Folder] = ()

    @property
    def record(self) -> ModelRecord:
        """The record of the highest version."""
        records = [*(model.record for model in self.prepared), *(record for record, _ in self.carried)]
        return max(records, key=lambda record: record.version)

    @property
    def steps(self) -> set[str]:
        """The models that an existing ensemble names."""
        steps = (self.record.config.get("ensemble_scheduling") or {}).get("step") or ()
        return {step.get("model_name") for step in steps}


def model_drafts(
    variants: Sequence[Variant], repo_settings: RepositorySettings, repository: Path, refused: list[Build] | None
) -> Iterator[FolderDraft]:
    """Yield a draft for each Triton model. If the target refuses one version, the whole model is left out."""
    for name, group in groupby(variants, lambda variant: variant.name):
        versions = list(group)
        prepared = [model for variant in versions for model in _prepared(variant, repo_settings, repository, refused)]
        if len(prepared) == len(versions):
            yield FolderDraft(name, sharing_one_config(prepared))


def _prepared(
    variant: Variant, repo_settings: RepositorySettings, repository: Path, refused: list[Build] | None
) -> list[PreparedModel]:
    try:
        if refused is None:
            return [prepare_model(variant, repo_settings, repository)]
        return prepare_what_builds(variant, repo_settings, repository, refused)
    except SizesRejected as error:
        finding = error.finding
        if isinstance(variant.settings.preprocess, TextPreprocess):
            remedy = "Set the `max_length` of its `tokenize` step, and any `shapes`, to what the model takes."
            raise BadInput(finding.code, finding.subject, finding.message, remedy) from error
        raise


def existing_drafts(
    spec: Spec,
    overrides: Settings,
    repo_settings: RepositorySettings,
    outputs: tuple[Path, Path],
    builds: list[Build],
    findings: list[Finding],
    errors: dict[str, TritongenError],
    refusals_fail_builds: bool,
) -> list[FolderDraft]:
    """Draft the folders of the spec's existing models. Add to `builds`, `findings` and `errors`.

    `outputs` are the repository and the folder for results.
    """
    if not spec.existing_models:
        return []
    from tritongen.takeover.preparing import check_apart, take_over, unbuilt

    check_apart(spec, *outputs)
    drafts = []
    settled = {build.model for build in builds}
    for name in spec.existing_models:
        if name in settled:
            continue
        try:
            taken = take_over(name, spec, overrides, repo_settings, outputs[0])
        except TritongenError as error:
            if not (refusals_fail_builds and isinstance(error, TargetRefuses | NeedsCalibration | NoGpu)):
                errors[name] = error
                backend, detail = UNKNOWN.name, error.finding.message
                builds.append(
                    Build(name=name, model=name, backend=backend, precision="fp32", status="not run", detail=detail)
                )
                continue
            is_refused = isinstance(error, TargetRefuses)
            detail = f"{error.finding.message} {error.finding.remedy}"
            builds += unbuilt(
                name, spec.existing_models[name], repo_settings.triton, "failed" if is_refused else "not run", detail
            )
            continue
        findings += taken.findings
        if taken.rebuilt or taken.carried:
            drafts.append(FolderDraft(name, taken.rebuilt, taken.carried))
    return drafts


def steps_first(drafts: Sequence[FolderDraft]) -> list[FolderDraft]:
    """Sort the drafts so that each ensemble comes after its steps."""
    by_name = {draft.name: draft for draft in drafts}
    try:
        order = TopologicalSorter({draft.name: draft.steps & by_name.keys() for draft in drafts}).static_order()
        return [by_name[name] for name in order]
    except CycleError:  # `lint` reports it.
        return list(drafts)
