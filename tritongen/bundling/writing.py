"""Puts a bundle into its folder, which may hold a user's files too."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from tritongen.errors import BadInput
from tritongen.files.atomic import copy_file
from tritongen.repository.contents import Contents

FILES = ("Dockerfile", "compose.yaml", "kubernetes.yaml", "kserve.yaml", "client.py")
IMAGE_FOLDER = "image"
_MARK = ".tritongen-bundle"


def check_output(output: Path, inputs: Sequence[Path], force: bool) -> None:
    """Refuse an output folder in which the bundle would overwrite the repository or a user's files.

    `inputs` are the repository and its models' folders, which may be links to elsewhere.
    """
    image = output / IMAGE_FOLDER
    for folder in (path.resolve() for path in inputs):
        if output.resolve().is_relative_to(folder) or folder.is_relative_to(image.resolve()):
            message = "Writing the bundle here would change the repository."
            raise BadInput("output-invalid", output, message, "Choose a folder beside the repository.")
    if os.path.lexists(output) and not output.is_dir():
        raise BadInput("output-invalid", output, "This is not a folder.", "Choose a folder for the bundle.")
    others = [output / name for name in FILES if (output / name).is_dir()]
    if os.path.lexists(image) and (image.is_symlink() or not (image / _MARK).is_file()):
        others.append(image)
    if others:
        message = "The bundle needs this name, and tritongen did not write what has it."
        raise BadInput("output-exists", others[0], message, "Move it away, or choose another folder.")
    if not force and (taken := [name for name in (*FILES, IMAGE_FOLDER) if os.path.lexists(output / name)]):
        message = f"It already has {', '.join(taken)}."
        raise BadInput("output-exists", output, message, "Give --force to replace them, or choose another folder.")


def write_bundle(output: Path, texts: Mapping[str, str], contents: Contents) -> None:
    """Stage the bundle and then move it in, so that a full disk or an unreadable model leaves an earlier one intact."""
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tritongen-", dir=output) as name:
        staged = Path(name)
        _fill(staged / IMAGE_FOLDER, contents | {_MARK: b""})
        for file, text in texts.items():
            (staged / file).write_text(text, encoding="utf-8")
        # The Dockerfile goes first and comes last, so that a mix of two bundles cannot be built.
        (output / FILES[0]).unlink(missing_ok=True)
        if (output / IMAGE_FOLDER).exists():
            shutil.move(output / IMAGE_FOLDER, staged / "earlier")
        for file in (IMAGE_FOLDER, *reversed(FILES)):
            (staged / file).replace(output / file)


def _fill(folder: Path, contents: Contents) -> None:
    """Write the image's files.

    The server does not run as their owner, so everyone may read them, whatever the umask.
    """
    for name, content in contents.items():
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            copy_file(content, target)
        else:
            target.write_bytes(content)
        target.chmod(0o755 if isinstance(content, Path) and content.stat().st_mode & 0o100 else 0o644)
    for inner in (path for path in folder.rglob("*") if path.is_dir()):
        inner.chmod(0o755)
