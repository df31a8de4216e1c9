"""Virtual environments that are set up on first use, and kept in the cache."""

import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tritongen import progress
from tritongen.files.cache import cached_folder, scratch_folder
from tritongen.files.digests import digest_of
from tritongen.processes import describe_exit
from tritongen.runtimes.installer import InstallFailed, Unsatisfiable, index_options, run_uv
from tritongen.runtimes.pythons import Interpreter


@dataclass(frozen=True)
class Environment:
    root: Path
    python: Interpreter

    @property
    def executable(self) -> Path:
        return self.root / "bin/python"

    @property
    def packages(self) -> Path:
        return self.root / "lib" / f"python{self.python.version}" / "site-packages"

    def version_of(self, package: str) -> str:
        return next(self.packages.glob(f"{package}-*.dist-info")).stem.partition("-")[2]

    def check_import(self, module: str) -> None:
        """Raise if the module does not import.

        An old wheel may install on a system whose loader refuses its libraries.
        """
        result = subprocess.run([self.executable, "-I", "-c", f"import {module}"], capture_output=True, text=True)
        if result.returncode:
            cause = result.stderr.strip().rpartition("\n")[2] or f"Python {describe_exit(result.returncode)}"
            raise InstallFailed(f"{module} cannot be imported: {cause}")


def environment(
    title: str,
    python: Interpreter,
    requirements: Sequence[str],
    finish: Callable[[Environment], None],
    *,
    without_dependencies: Sequence[str] = (),
    options: Sequence[str] = (),
    compiles: bool = False,
    has_fallback: bool,
) -> Environment:
    """Return a cached environment with these requirements, and set it up on first use.

    `finish` completes or checks a new environment, which is kept only if that succeeds. `compiles` writes the bytecode
    of every package, which takes far longer than installing them. `options` tell uv where else to find packages.
    """

    def fill(folder: Path) -> None:
        new_environment = Environment(folder / "env", python)
        install = ["pip", "install", "--python", str(new_environment.root), *index_options(), *options]
        with progress.step(f"Setting up {title}, once"):
            run_uv(["venv", "--relocatable", "--python", python.executable, new_environment.root], folder)
            compiling = ["--compile-bytecode"] if compiles else []
            run_uv([*install, *compiling, *requirements], folder, has_fallback=has_fallback)
            if without_dependencies:
                run_uv([*install, "--no-deps", *without_dependencies], folder, has_fallback=has_fallback)
            finish(new_environment)

    key = digest_of([python.executable, python.version, sorted(without_dependencies), sorted(requirements)])[:16]
    try:
        return Environment(cached_folder("environments", key, fill) / "env", python)
    except OSError as error:  # An image may come with its environments, in a folder that is only read.
        raise InstallFailed(f"the cache cannot be written: {error}") from error


def can_be_met(python: Interpreter, requirements: Sequence[str]) -> bool:
    """Resolve the requirements, and install nothing."""
    with scratch_folder() as folder:
        options = ["--dry-run", "--python", python.executable, "--target", str(folder / "packages")]
        try:
            run_uv(["pip", "install", *options, *index_options(), *requirements], folder)
        except Unsatisfiable:
            return False
    return True
