"""A Python model against the Python that will run it: its own environment, or that of the release's image."""

import ast
import os
from pathlib import Path

from tritongen.files.text import is_lfs_pointer
from tritongen.linting.layout import report_lfs_pointer
from tritongen.linting.model import LintedModel
from tritongen.records.model import requirements_of
from tritongen.repository.python_environments import PythonEnvironment, read_environment
from tritongen.targets.releases import TritonRelease, modules_dropped, numbers

_ENVIRONMENT, _MODEL_DIRECTORY = "EXECUTION_ENV_PATH", "$$TRITON_MODEL_DIRECTORY"
_STUB = "triton_python_backend_stub"
"""The program that runs a model. It embeds one version of Python, and a model's folder may bring its own."""
_FOLDERS_SINCE, _NUMPY_2_SINCE, _STRICT_ARCHIVES_SINCE = "23.07", "24.11", "26.06"


def check_python(model: LintedModel, scripts: list[Path]) -> None:
    parameters = model.config.parameters
    location = parameters[_ENVIRONMENT].string_value if _ENVIRONMENT in parameters else ""
    if location:
        _check_environment(model, location)
    elif not _has_own_stub(model) and (python := model.release_value("python", "imports")):
        for script in scripts:
            _check_imports(model, script, python)


def _has_own_stub(model: LintedModel) -> bool:
    return (model.folder / _STUB).is_file()


def _check_imports(model: LintedModel, script: Path, python: str) -> None:
    """Report dropped modules that are imported at the top level, where an import is sure to run."""
    try:
        statements = ast.parse(script.read_bytes()).body
    except (SyntaxError, ValueError, RecursionError):  # The image's Python may take what this one does not.
        return
    names: list[str] = []
    for statement in statements:
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            names.append(statement.module)
    local_modules = {path.stem for path in script.parent.iterdir()}
    dropped = modules_dropped(python)
    for name in sorted({name.partition(".")[0] for name in names} & dropped.keys() - local_modules):
        message = f"It imports {name}, which Python dropped in {dropped[name]}. The release has Python {python}."
        # A package among the model's requirements may bring the module back.
        certain = not requirements_of(model.record)
        model.report("python-module-dropped", message, "Replace that import.", file=script, certain=certain)


def _check_environment(model: LintedModel, location: str) -> None:
    at = model.map_entry(("parameters",), _ENVIRONMENT)
    if not location.startswith(_MODEL_DIRECTORY) and "TRITON_MODEL_DIRECTORY" in location:
        message = f"Triton does not expand the variable in '{location}'."
        model.report("python-environment", message, f"Start the path with {_MODEL_DIRECTORY}, with two $.", at)
        return
    if not location.startswith((_MODEL_DIRECTORY, "/")):
        message = f"Triton looks for '{location}' in the server's working directory, not in the model's folder."
        model.report("python-environment", message, f"Write {_MODEL_DIRECTORY}/{location}.", at, certain=False)
        return
    folder = model.folder.absolute()
    path = Path(os.path.normpath(location.replace(_MODEL_DIRECTORY, str(folder), 1).replace("\0", "")))
    if location.startswith("/") or not path.is_relative_to(folder.parent):
        message = f"The environment '{location}' is outside the repository, so it was not checked."
        model.report("python-environment-unchecked", message, "See that the server has it, for its Python.", at)
    elif not path.is_file() and not path.is_dir():
        message = f"The environment {os.path.relpath(path, folder)} is missing."
        # One that models share is not published with any of them, so the destination may have it.
        certain = path.is_relative_to(folder)
        model.report("python-environment", message, f"Put it there, or correct {_ENVIRONMENT}.", at, certain=certain)
    elif path.is_file() and is_lfs_pointer(path):
        report_lfs_pointer(model, path, "the environment")
    elif fault := _environment_fault(model, path):
        model.report("python-environment", *fault, at, about=model.file_place(path))


def _environment_fault(model: LintedModel, path: Path) -> tuple[str, str] | None:
    """Return the message and the remedy for the first thing that would stop the load."""
    environment = read_environment(path)
    triton_release = model.target.release
    if environment is None:
        return f"{path.name} is not a whole .tar.gz or .tar archive.", "Pack it again with conda-pack."
    if not environment.has_activate_script:
        return f"The environment {path.name} has no bin/activate.", "Pack it with conda-pack, with no folder around it."
    if triton_release is None:
        return None
    if path.is_dir() and triton_release.name < _FOLDERS_SINCE:
        return f"Triton takes a folder as the environment only from {_FOLDERS_SINCE} on.", "Pack it with conda-pack."
    if environment.outside_path and triton_release.name >= _STRICT_ARCHIVES_SINCE:
        entry = environment.outside_path
        message = f"{path.name} has the entry '{entry}', which Triton {triton_release.name} does not unpack."
        return message, "Pack it again, with neither '..' nor absolute paths."
    return None if _has_own_stub(model) else _stub_mismatch(model, environment, triton_release)


def _stub_mismatch(
    model: LintedModel, environment: PythonEnvironment, triton_release: TritonRelease
) -> tuple[str, str] | None:
    python = model.release_value("python", "Python environment")
    if python and environment.pythons and python not in environment.pythons:
        packed = max(environment.pythons, key=numbers)
        message = (
            f"The environment is for Python {packed}, but Triton {triton_release.name} runs models in Python {python}."
        )
        return message, f"Build it for Python {python}, or put a {_STUB} for {packed} in the model's folder."
    if environment.numpy and numbers(environment.numpy) >= (2,) and triton_release.name < _NUMPY_2_SINCE:
        message = (
            f"The environment has NumPy {environment.numpy}, with which Triton {triton_release.name} corrupts tensors."
        )
        return message, f"Install numpy<2 in it, or use Triton {_NUMPY_2_SINCE} or later."
    return None
