"""The cached Python environment of the embedded server: which Python and which ONNX Runtime it gets.

It is apart from tritongen's own because Triton's Python stub needs NumPy 1.x: under NumPy 2 models load,
and every output comes back empty.
"""

import os
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tritongen.errors import Unavailable
from tritongen.runtimes.environments import Environment, can_be_met, environment
from tritongen.runtimes.installer import WHEELS_VARIABLE, InstallFailed, Unsatisfiable
from tritongen.runtimes.pythons import Interpreter, find_python, require_python
from tritongen.runtimes.wheels import NUMPY_1, own_onnxruntime, pythons_with_wheel
from tritongen.targets.releases import numbers

TRITON_WHEEL = "nvidia-pytriton==0.7.0"
PYTHONS = ("3.12", "3.11", "3.10", "3.9", "3.8")
"""The Python versions with both a stub in the Triton wheel and a NumPy 1.x wheel."""
_DEFAULT_PYTHONS = PYTHONS[:3]
"""The older ones have only an old ONNX Runtime, so they are used only for a release that needs them."""


@dataclass(frozen=True)
class Needs:
    python: str | None = None
    """The version to use if it can be had."""
    onnxruntime: str | None = None
    """The version to use if it can be had."""
    tensorrt_python: Interpreter | None = None
    """A Python that has the TensorRT of the plans. It hosts the stub, whatever `python` says."""
    packages: Sequence[str] = ()
    """What the backends import besides ONNX Runtime."""
    requirements: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The packages that each Python model needs, by the model's name."""


@dataclass(frozen=True)
class ServerEnvironment:
    environment: Environment
    python_obstacle: str
    """Why it lacks the Python that was asked for, if it does."""
    onnxruntime_obstacle: str


def server_python(*, may_download: bool = True) -> Interpreter:
    """Find a Python for the server. Triton's stub embeds Python, so it must have a shared library."""
    _check_platform()
    if python := find_python(_DEFAULT_PYTHONS, needs_library=True, may_download=may_download):
        return python
    raise Unavailable(
        "embedded-no-python",
        "Triton",
        "The embedded server needs Python 3.10, 3.11 or 3.12 with its shared library, and none was found.",
        "Install one, as with `apt install libpython3.11` or `uv python install 3.12`.",
    )


def server_environment(needs: Needs) -> ServerEnvironment:
    """Return the best environment that can be set up. The Python that was asked for counts before the ONNX Runtime."""
    _check_platform()
    python_obstacle = ""
    if needs.python and needs.tensorrt_python:
        python_obstacle = "the server runs on the Python that has the plans' TensorRT"
    elif needs.python:
        try:
            return _on_asked_python(needs.python, needs)
        except InstallFailed as error:
            python_obstacle = error.reason
    installed, onnxruntime_obstacle = _with_asked_onnxruntime(needs.tensorrt_python, needs)
    return ServerEnvironment(installed or _last_resort(needs), python_obstacle, onnxruntime_obstacle)


def _check_platform() -> None:
    libc = platform.libc_ver()
    if platform.machine() not in ("x86_64", "aarch64") or libc[0] != "glibc" or numbers(libc[1]) < (2, 35):
        message = "The embedded server needs x86-64 or ARM64 Linux with glibc 2.35 or later."
        raise Unavailable("embedded-unsupported", "Triton", message, "Use --server docker, a binary or a URL.")


def _on_asked_python(version: str, needs: Needs) -> ServerEnvironment:
    if version not in PYTHONS:
        raise InstallFailed(f"the embedded server runs only on Python {PYTHONS[-1]} to {PYTHONS[0]}")
    python = require_python([version], needs_library=True)
    installed, obstacle = _with_asked_onnxruntime(python, needs)
    return ServerEnvironment(
        installed or _set_up(python, _default_onnxruntime(), needs, has_fallback=True), "", obstacle
    )


def _with_asked_onnxruntime(python: Interpreter | None, needs: Needs) -> tuple[Environment | None, str]:
    """Return the environment, or else the obstacle. Without `python`, any that has a wheel is taken."""
    if needs.onnxruntime is None:
        return None, ""
    versions = pythons_with_wheel(needs.onnxruntime)
    if python and python.version not in versions:
        return None, f"it has no wheel for the server's Python {python.version}"
    try:
        python = python or require_python(versions, needs_library=True)
        return _set_up(python, f"onnxruntime=={needs.onnxruntime}", needs, has_fallback=True), ""
    except InstallFailed as error:
        return None, error.reason


def _last_resort(needs: Needs) -> Environment:
    python = needs.tensorrt_python or server_python()
    try:
        return _set_up(python, _default_onnxruntime(), needs, has_fallback=False)
    except Unsatisfiable as error:
        raise _requirements_error(python, needs, error) or error from None


def _default_onnxruntime() -> str:
    """Return the requirement for tritongen's own ONNX Runtime, or an earlier one.

    The server's Python may be older than tritongen's, and have no wheel of the very same version.
    """
    return f"onnxruntime<={own_onnxruntime()}"


def _set_up(python: Interpreter, onnxruntime: str, needs: Needs, *, has_fallback: bool) -> Environment:
    packages = [NUMPY_1, onnxruntime, *needs.packages, *_all_requirements(needs)]
    if needs.python and numbers(python.version) >= (3, 12):
        packages.append("setuptools")  # Triton's images have it, and it gives Python models `distutils` back.
    return environment(
        "the embedded Triton",
        python,
        packages,
        _finish,
        without_dependencies=[TRITON_WHEEL],  # Only its server is used, not its Python.
        # The server writes no bytecode. That of NumPy and ONNX Runtime is written when `_finish` imports them.
        compiles=bool(needs.packages or needs.requirements),
        has_fallback=has_fallback,
    )


def _finish(installed: Environment) -> None:
    installed.check_import("onnxruntime")
    for program in ("bin/tritonserver", f"python_backend_stubs/{installed.python.version}/triton_python_backend_stub"):
        path = installed.packages / "pytriton/tritonserver" / program
        if not os.access(path, os.X_OK):
            path.chmod(0o755)


def _all_requirements(needs: Needs) -> list[str]:
    return sorted({package for packages in needs.requirements.values() for package in packages})


def _requirements_error(python: Interpreter, needs: Needs, error: Unsatisfiable) -> Unavailable | None:
    """Return the error that names the models at fault. None if the server's own packages are what is missing."""
    without_numpy = [_default_onnxruntime(), *needs.packages]
    server_packages = [NUMPY_1, *without_numpy]
    if not needs.requirements or not can_be_met(python, server_packages):
        return None
    at_fault = {
        name: wanted
        for name, wanted in needs.requirements.items()
        if not can_be_met(python, [*server_packages, *wanted])
    }
    if not at_fault:
        at_fault = dict(needs.requirements)
        cause = "conflict with each other"
        remedy = "Make them agree, since one server has one environment. Or choose one model with --name."
    elif all(can_be_met(python, [*without_numpy, *wanted]) for wanted in at_fault.values()):
        cause = "need NumPy 2, under which the embedded Triton's Python backend returns empty tensors"
        remedy = (
            "Allow NumPy 1 in `requirements`, or use --server docker with an image whose Python backend has NumPy 2."
        )
    else:
        cause = f"cannot be met on Python {python.version}"
        remedy = "Correct the names and versions in `requirements`."
        if os.environ.get(WHEELS_VARIABLE):
            remedy += f" Their wheels must be in the folder that {WHEELS_VARIABLE} names."
    listed = " and of ".join(f"{name} ({', '.join(wanted)})" for name, wanted in at_fault.items())
    message = f"The `requirements` of {listed} {cause}. The installer said: {error.reason}."
    return Unavailable("requirements-unmet", ", ".join(at_fault), message, remedy)
