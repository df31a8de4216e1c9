"""Runs the rules over a repository, and applies the safe corrections."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tritongen.errors import BadInput
from tritongen.files.atomic import write_file
from tritongen.findings import Finding, listed
from tritongen.linting import layout
from tritongen.linting.agents import check_agents
from tritongen.linting.ensemble_members import check_members
from tritongen.linting.ensemble_wiring import check_wiring
from tritongen.linting.identity import check_backend_in_release, check_identity
from tritongen.linting.model import LintedModel, Target
from tritongen.linting.parameters import check_parameters
from tritongen.linting.plan_rules import check_plans
from tritongen.linting.python_rules import check_python
from tritongen.linting.root_causes import Report, root_causes
from tritongen.linting.scheduling import check_scheduling
from tritongen.linting.side_files import check_side_files
from tritongen.linting.states import check_states
from tritongen.linting.syntax import read_config
from tritongen.linting.tensors import check_tensors
from tritongen.records.results import Caveat
from tritongen.repository.store import read_record
from tritongen.runtimes.release_runtime import reusing_runtimes
from tritongen.targets.backend_parameters import FIL_MODEL_FILES
from tritongen.targets.backends import FIL
from tritongen.targets.releases import PART_TITLES, release
from tritongen.verdict.outcome import Outcome

_IGNORE_COMMENT = re.compile(r"#\s*tritongen:\s*ignore[ =:]+([\w, -]+)")
_OWN_FILES = ("pytorch", "tensorflow_savedmodel", "torch_aoti")
"""Platforms whose handlers decide which file they open."""
_MAX_PASSES = 5


class LintResult(NamedTuple):
    findings: list[Finding]
    checked: int
    """The number of models."""
    not_run: list[Outcome]
    """The checks that needed something of the release that is unknown. `findings` does not repeat them."""

    @property
    def not_run_findings(self) -> list[Finding]:
        return [finding for outcome in self.not_run for finding in outcome.findings()]

    @property
    def caveats(self) -> tuple[Caveat, ...]:
        return tuple(outcome.as_caveat() for outcome in self.not_run)


@reusing_runtimes()
def lint_repository(
    root: Path, target: Target, *, ignore: Collection[str] = (), fix: bool = False, only: Sequence[str] = ()
) -> LintResult:
    """Lint a repository's models. With `only`, check just those models and the models that they contain."""
    findings, folders = _model_folders(root)
    for _ in range(_MAX_PASSES):
        models = _check_models(folders, target, only)
        fixed = [note for model in models for note in _apply_fixes(model, ignore)] if fix else []
        findings += fixed
        if not fixed:
            break
    reports: list[Report] = []
    for model in models:
        ignored = _ignored(model, ignore)
        reports += [report for report in model.reports if report.finding.code not in ignored]
    order = {model.name: index for index, model in enumerate(models)}
    findings += sorted(root_causes(reports), key=lambda f: (order.get(f.subject, 0), f.file or "", f.line or 0))
    shown = [finding for finding in dict.fromkeys(findings) if finding.code not in ignore]
    return LintResult(shown, len(models), _not_run(models))


def _not_run(models: Sequence[LintedModel]) -> list[Outcome]:
    affected: dict[tuple[str, str, str], list[str]] = {}
    for model in models:
        if triton_release := model.target.release:
            for part, checked in sorted(model.unchecked):
                affected.setdefault((triton_release.name, part, checked), []).append(model.name)
    outcomes = []
    for (name, part, checked), names in affected.items():
        message = (
            f"Which {PART_TITLES[part]} Triton {name} has is unknown, so the check of the {checked} of "
            f"{listed(names)} was not run."
        )
        remedy = "Upgrade tritongen, or load the models on that release with `tritongen validate`."
        outcomes.append(Outcome("not run", name, message, "release-unknown", remedy))
    return outcomes


def _model_folders(root: Path) -> tuple[list[Finding], list[Path]]:
    """Return a finding if `root` is one level off, and the model folders to check."""
    if not root.is_dir():
        raise BadInput("repository-missing", root, "There is no such folder.", "Give a Triton model repository.")
    folders = layout.subfolders(root)
    holds_files = any(path.name.isdecimal() and not layout.looks_like_model(path) for path in folders)
    if (root / "config.pbtxt").is_file() or (
        holds_files and all(not layout.looks_like_model(path) for path in folders)
    ):
        right_root = root.absolute().parent
        folders = [root.absolute()]
        message = "This is one model's folder, not a repository."
    elif any(map(layout.looks_like_model, folders)):
        return [], folders
    elif inner := [path for path in folders if any(map(layout.looks_like_model, layout.subfolders(path)))]:
        right_root = inner[0]
        folders = layout.subfolders(inner[0])
        message = "The models are one level further down."
    elif folders:
        return [], folders
    else:
        raise BadInput("repository-empty", root, "It holds no models.", "Each model is a folder: NAME/1/model.onnx.")
    return [Finding("root-misplaced", "error", str(root), message, f"Give Triton {right_root}.", str(root))], folders


def _check_models(folders: Sequence[Path], target: Target, only: Sequence[str]) -> list[LintedModel]:
    by_name = {folder.name: folder for folder in folders}
    models: dict[str, LintedModel] = {}
    wanted = list(only or by_name)
    for name in wanted:
        if name in by_name and name not in models:
            models[name] = model = _check_model(by_name[name], target)
            wanted += [step.model_name for step in model.config.ensemble_scheduling.step]
    for model in models.values():
        if model.is_parsed and model.is_ensemble:
            check_members(model, models)
    return list(models.values())


def _check_model(folder: Path, target: Target) -> LintedModel:
    model = LintedModel(folder, target)
    with suppress(BadInput, OSError):  # Triton does not read it, so its state is no fault of the repository's.
        model.record = read_record(folder)
    if target.release is None and model.record and model.record.triton and not model.record.image:
        model.target = Target(release(model.record.triton), target.archs, target.autocomplete, is_from_record=True)
    try:
        if not layout.check_stray(model):
            read_config(model)
        if model.is_parsed:
            _apply_rules(model)
    except OSError as error:
        path = Path(error.filename or folder)
        model.report("file-unreadable", f"It cannot be read: {error.strerror}.", "Check its permissions.", file=path)
    return model


def _apply_rules(model: LintedModel) -> None:
    config = model.config
    check_identity(model)
    layout.check_versions(model)
    check_backend_in_release(model)
    check_scheduling(model)
    check_states(model)
    check_wiring(model)
    check_parameters(model)
    versions = [version for version in model.versions if _has_default(model, version)]
    if model.traits.serves == "onnx":
        paths = _model_files(model, versions, config.default_model_filename or "model.onnx")
        model.tensors_known = bool(paths or (config.input and config.output))
        for path in paths:
            from tritongen.linting.onnx_rules import check_onnx  # Only ONNX models need ONNX imported.

            check_onnx(model, path)
    elif model.traits.serves == "plans":
        check_plans(model)
    elif model.traits.loads_model_py and not config.runtime and config.platform not in _OWN_FILES:
        name = config.default_model_filename or "model.py"
        if model.traits.serves == "code":
            check_python(model, _model_files(model, versions, name))
        else:
            _model_files(model, [v for v in versions if not (model.folder / str(v) / "model.py").is_file()], name)
    elif model.traits.opens_model_file and (name := _file_to_open(model)):
        _model_files(model, versions, name)
    check_tensors(model)
    check_side_files(model)
    check_agents(model)


def _model_files(model: LintedModel, versions: Sequence[int], name: str) -> list[Path]:
    """Return the files that are there, and report the others."""
    return [path for version in versions if (path := layout.model_file(model, version, name))]


def _file_to_open(model: LintedModel) -> str:
    config = model.config
    if config.default_model_filename or model.traits is not FIL:
        return str(config.default_model_filename)
    model_type = config.parameters["model_type"].string_value if "model_type" in config.parameters else "xgboost"
    return FIL_MODEL_FILES.get(model_type, "")


def _has_default(model: LintedModel, version: int) -> bool:
    """Return whether to check a version's default file. With a file for each architecture, it is optional."""
    config = model.config
    return not config.cc_model_filenames or (model.folder / str(version) / config.default_model_filename).exists()


def _ignored(model: LintedModel, ignore: Collection[str]) -> set[str]:
    return {*ignore, *(code for match in _IGNORE_COMMENT.findall(model.text) for code in re.split(r"[, ]+", match))}


def _apply_fixes(model: LintedModel, ignore: Collection[str]) -> list[Finding]:
    """Write the safe corrections to config.pbtxt, and return a finding for each.

    Only the spans at fault change, so comments, layout and line endings stay.
    """
    text, limit = model.text, len(model.text)
    ignored = _ignored(model, ignore)
    notes = []
    if model.config_path.is_symlink():
        return []
    for edit in sorted(
        {edit for edit in model.edits if edit.code not in ignored}, key=lambda edit: (-edit.start, -edit.end)
    ):
        old = text[edit.start : edit.end]
        if edit.end <= limit and "#" not in old:
            text = text[: edit.start] + edit.text + text[edit.end :]
            limit = edit.start
            change = f"{' '.join(old.split())} is now {edit.text}" if old else "it is now plain UTF-8"
            line = text.count("\n", 0, edit.start) + 1
            notes.append(
                Finding("fixed", "info", model.name, f"{edit.code}: {change}.", "", str(model.config_path), line)
            )
    if notes:
        write_file(model.config_path, text.encode("utf-8", "surrogateescape"))
    return notes[::-1]
