"""Joins the folders that several hosts built for one model. The result does not depend on their order."""

from collections.abc import Sequence
from pathlib import Path

from tritongen.errors import Failed
from tritongen.records.model import ModelRecord, OnnxRecord, PlanRecord, plans_of
from tritongen.repository.config import served_tensors
from tritongen.repository.contents import Contents
from tritongen.repository.references import moved
from tritongen.repository.store import CONFIG, altered_files
from tritongen.targets.arch import capability

FolderPart = tuple[Path, ModelRecord]
_REBUILD = "Build every part from the same spec, with the same TensorRT."


def verify(folder: Path, record: ModelRecord) -> None:
    """Raise unless the folder has the name and the files that its record lists."""
    altered = altered_files(folder, record)
    altered += [
        plan.file for plan in plans_of(record) if record.files.get(f"{record.version}/{plan.file}") != plan.digest
    ]
    altered += [name for name in record.files if not (folder / name).resolve().is_relative_to(folder.resolve())]
    if altered:
        message = f"{', '.join(dict.fromkeys(altered))}: missing, or not what the record's digest says."
        raise Failed("digest-mismatch", folder, message, "Copy that repository again, or build it again.")
    if record.name != folder.name:
        message = f"The folder was built as '{record.name}'."
        raise Failed("merge-conflict", folder, message, "Rename it back, or build with --name.")


def differences(first: ModelRecord, second: ModelRecord) -> list[str]:
    """Return the fields that keep two folders from being merged."""
    first_fields, second_fields = _shared(first), _shared(second)
    return [key for key in first_fields | second_fields if first_fields.get(key) != second_fields.get(key)]


def merged_versions(parts: Sequence[Sequence[FolderPart]], target: Path) -> tuple[list[ModelRecord], Contents]:
    """Merge every version. `parts` has, for each folder, its versions from the lowest to the highest."""
    for other in parts:
        if len(other) != len(parts[0]):
            message = f"{parts[0][0][0]} and {other[0][0]} differ in: versions."
            raise Failed("merge-conflict", target.name, message, _REBUILD)
    joined = [merged(version, target) for version in zip(*parts, strict=True)]
    return [record for record, _ in joined], {name: path for _, files in joined for name, path in files.items()}


def merged(parts: Sequence[FolderPart], target: Path) -> tuple[ModelRecord, Contents]:
    folder, first = parts[0]
    for other_folder, other in parts[1:]:
        if differing := differences(first, other):
            message = f"{folder} and {other_folder} differ in: {', '.join(differing)}."
            raise Failed("merge-conflict", first.name, message, _REBUILD)
    contents: Contents = {name: folder / name for name in _common_files(first)}
    if first.is_taken_over and CONFIG in first.files:  # Of hand-written configs that say the same, the digest chooses.
        contents[CONFIG] = (
            min((record.files.get(CONFIG, "~"), part_folder) for part_folder, record in parts)[1] / CONFIG
        )
    chosen: dict[str, tuple[PlanRecord, Path]] = {}
    # TensorRT may build the same job into different bytes; either plan will do, so the digest decides.
    offered = [(plan, part_folder, record) for part_folder, record in parts for plan in plans_of(record)]
    for plan, part_folder, record in sorted(offered, key=_plan_digests):
        kept, kept_from = chosen.setdefault(plan.arch, (plan, part_folder))
        if kept.key != plan.key:
            descriptions = [
                f"{path} ({rival.precision}, built on {rival.gpu or 'no GPU'})"
                for rival, path in ((kept, kept_from), (plan, part_folder))
            ]
            message = f"There are two different plans for {plan.arch}: {' and '.join(sorted(descriptions))}."
            raise Failed(
                "merge-conflict", first.name, message, "Triton takes one for each architecture; leave one out."
            )
        if kept is plan:
            contents |= {name: part_folder / name for name in record.plan_files(plan)}
    places = {
        key: min((moved(record.references[key], part_folder, target) for part_folder, record in parts), key=repr)
        for key in first.references
    }
    record = first.updated(**places)
    if len({part.spec_digest for _, part in parts}) > 1:
        record = record.updated(spec_digest=None)
    if isinstance(record, OnnxRecord):
        record = record.updated(plans=tuple(chosen[arch][0] for arch in sorted(chosen, key=capability)))
    served_tensors(record)  # Raises if the plans disagree about a tensor.
    return record, contents


def _plan_digests(offer: tuple[PlanRecord, Path, ModelRecord]) -> list[str]:
    plan, _, record = offer
    return [record.files[name] for name in record.plan_files(plan)]


def _common_files(record: ModelRecord) -> dict[str, str]:
    excluded = {CONFIG, *(name for plan in plans_of(record) for name in record.plan_files(plan))}
    return {name: digest for name, digest in record.files.items() if name not in excluded}


def _shared(record: ModelRecord) -> dict[str, object]:
    """Return the fields that all the parts of a merge must agree on."""
    fields = record.model_dump(exclude={"plans", "files", "spec_digest"})
    fields |= {key: reference.digest for key, reference in record.references.items()}
    notes = {"findings", "batching", "batching_fault", "batches_wrongly", "squeeze", "squeeze_harm", "crossed_state"}
    notes |= {"training_mode", "size_limits"}
    fields["interface"] = record.interface.model_dump(exclude={*notes, "pinned_inputs", "shape_tensors"})
    fields["metrics"] = [metric.model_dump(exclude={"function"}) | {"name": metric.label} for metric in record.metrics]
    fields["build settings"] = fields.pop("recipe")
    tensorrt = sorted({plan.toolchain.version for plan in plans_of(record)})
    return fields | {"TensorRT version": tensorrt, "files": _common_files(record)}
