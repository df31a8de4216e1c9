"""Folders and file names."""

import os
import re
from pathlib import Path

from tritongen.files.text import is_lfs_pointer
from tritongen.linting.model import LintedModel
from tritongen.repository.versions import chosen_versions, version_of
from tritongen.targets.backends import BACKENDS

_MODEL_FILES = {suffix for traits in BACKENDS if traits.serves != "code" for suffix in traits.suffixes}


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir())


def looks_like_model(folder: Path) -> bool:
    return (folder / "config.pbtxt").is_file() or any(path.name.isdecimal() for path in subfolders(folder))


def check_stray(model: LintedModel) -> bool:
    """Report a folder that is no model at all, and return whether this is such a folder."""
    files = [path for path in model.folder.iterdir() if path.suffix in (*_MODEL_FILES, ".pbtxt")]
    if looks_like_model(model.folder) or files:
        return False
    message = "This is not a model, but Triton takes every folder in the root for one, and then fails to start."
    remedy = "Move it out of the repository."
    if any(map(looks_like_model, subfolders(model.folder))):
        remedy = "Its models must sit directly in the root."
    model.report("stray-folder", message, remedy, file=model.folder)
    return True


def check_versions(model: LintedModel) -> None:
    existing = set()
    for path in subfolders(model.folder):
        if (version := version_of(path.name)) is not None:
            existing.add(version)
        elif re.fullmatch(r"(v|version)?[ _-]?[\d.]+|latest", path.name, re.IGNORECASE):
            message = f"Triton skips the folder '{path.name}'."
            model.report(
                "version-ignored", message, "Name versions 1, 2, 3, with no prefix or leading zero.", file=path
            )
    policy = model.config.version_policy
    chosen = chosen_versions(model.config, existing)
    if policy.HasField("specific") and existing:
        for version in sorted(set(policy.specific.versions) - existing):
            message = f"The version policy names version {version}, which has no folder."
            model.report("version-missing", message, "Add it, or drop it.", ("version_policy",), certain=not chosen)
    model.versions = chosen
    if not existing:
        loose = [path.name for path in model.folder.iterdir() if path.suffix in (*_MODEL_FILES, ".py")]
        remedy = f"Move {loose[0]} into a folder named 1." if loose else "Add a folder named 1."
        if model.is_ensemble:
            remedy = "An ensemble needs one too. Git keeps no empty folder, so put a .keep file in it."
        message = "The model has no version folder."
        model.report("version-missing", message, remedy, file=model.folder, about=model.place("versions"))
    elif not chosen and not model.has_error("version-missing"):
        model.report("version-missing", "The version policy selects no version.", "Select one.", ("version_policy",))
    _check_config_name(model)


def _check_config_name(model: LintedModel) -> None:
    if not model.config_path.is_file():
        folders = [model.folder, *(model.folder / str(version) for version in model.versions)]
        files = (path for folder in folders if folder.is_dir() for path in sorted(folder.iterdir()))
        for path in files:
            if re.search(r"\.pbtxt|^config\.(txt|pb\w*)$", path.name, re.IGNORECASE):
                remedy = f"Move it to {model.config_path}."
                model.report("config-misnamed", "Triton does not read this file.", remedy, file=path)


def model_file(model: LintedModel, version: int, name: str, at: tuple[str | int, ...] = ()) -> Path | None:
    """Return the path of the model's file. If it is missing or a Git LFS pointer, report that and return None."""
    folder = model.folder / str(version)
    path = folder / name
    if model.traits.serves == "onnx" and path.is_dir():
        folder, path = path, path / "model.onnx"
    is_saved_model = model.config.platform == "tensorflow_savedmodel" and path.is_dir()
    if is_saved_model and not (path / "saved_model.pbtxt").is_file():
        folder, path = path, path / "saved_model.pb"
    elif is_saved_model or (model.traits.opens_model_file and path.is_dir()):
        return path
    if not path.is_file():
        suffixes = model.traits.suffixes
        others = sorted(p.name for p in folder.iterdir() if p.suffix.lower() in suffixes) if folder.is_dir() else []
        remedy = (
            f"Rename {others[0]}, or name it in `default_model_filename`." if others and not at else "Put it there."
        )
        message = f"Triton would open {os.path.relpath(path, model.folder)}, which is missing."
        model.report("model-file-missing", message, remedy, at, about=model.file_place(path))
        return None
    if is_lfs_pointer(path):
        report_lfs_pointer(model, path, "the model")
        return None
    return path


def report_lfs_pointer(model: LintedModel, path: Path, content: str) -> None:
    message = f"This is a Git LFS pointer, not {content}."
    model.report("git-lfs-pointer", message, "Run `git lfs pull`.", file=path, about=model.file_place(path))
