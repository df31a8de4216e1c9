"""NVIDIA's `tritonserver` from its PyPI wheel, with tritongen's Python-based backends."""

import dataclasses
import functools
import glob
import hashlib
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tritongen.errors import Unavailable
from tritongen.files.atomic import copy_file, write_file
from tritongen.files.cache import cache_dir, cached_folder, scratch_folder
from tritongen.files.digests import code_digest, digest_of
from tritongen.processes import guard
from tritongen.progress import log
from tritongen.records.model import Toolchain
from tritongen.records.results import ServerInfo
from tritongen.repository.server_flags import server_flags
from tritongen.runners.probes import probe_python
from tritongen.runtimes.environments import Environment
from tritongen.runtimes.pythons import Interpreter, describe, find_python
from tritongen.runtimes.substitutes import NOT_KNOWN, substitution
from tritongen.server.binary import binary_server
from tritongen.server.endpoint import Endpoint
from tritongen.server.environment import PYTHONS, Needs, ServerEnvironment, server_environment
from tritongen.server.launch import Launch
from tritongen.targets.backends import BACKENDS, backend
from tritongen.targets.releases import TritonRelease, numbers


@dataclasses.dataclass(frozen=True)
class Runtimes:
    """What the embedded backends must be able to import."""

    release: TritonRelease | None = None
    """Its ONNX Runtime runs the ONNX models, and its Python the Python models, where those can be had."""
    has_onnx_models: bool = False
    has_python_models: bool = False
    tensorrt: Toolchain | None = None
    builder_python: str | None = None
    requirements: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    """The packages that each Python model needs, by the model's name."""
    other_releases: Sequence[TritonRelease] = ()
    """The older Triton releases that some of this server's models were built for."""


@contextmanager
def embedded_server(launch: Launch, runtimes: Runtimes, needs_gpu: bool) -> Iterator[Endpoint]:
    (program, *flags), variables, info = prepare(runtimes)
    for sentence in info.substitutions:
        _warn_once(sentence)
    with ExitStack() as stack:
        repository = _plain_path(launch.repository.absolute(), stack)
        flags = [
            f"{flag}={_plain_path(Path(path), stack)}" for flag, path in (setting.split("=", 1) for setting in flags)
        ]
        # Python-based backends are not given the command line's settings.
        variables["TRITONGEN_TENSORRT_FLAGS"] = "\n".join(server_flags(launch.records, repository))
        engine_times = stack.enter_context(scratch_folder()) if needs_gpu else None
        if engine_times:
            variables["TRITONGEN_ENGINE_TIMES"] = str(_plain_path(engine_times, stack))
            variables["TRITONGEN_KERNELS"] = str(_plain_path(cache_dir("kernels"), stack))
        else:
            variables["CUDA_VISIBLE_DEVICES"] = ""
        launch = dataclasses.replace(launch, repository=repository)
        endpoint = stack.enter_context(binary_server([program, *flags], launch, os.environ | variables))
        info = info.updated(version=endpoint.info.version)
        if engine_times:
            endpoint = dataclasses.replace(endpoint, engine_ns=functools.partial(engine_ns, engine_times))
        yield dataclasses.replace(endpoint, info=info, gpus=endpoint.gpus if needs_gpu else ())


def engine_ns(folder: Path, model: str) -> int | None:
    """Add up what the instances of a model have counted in `backends/engine_clock.py`."""
    files = list((folder / hashlib.sha256(model.encode()).hexdigest()).glob("*"))
    return sum(int.from_bytes(file.read_bytes(), sys.byteorder) for file in files) if files else None


@functools.cache
def _warn_once(sentence: str) -> None:
    """Log a warning only the first time. One command may start many servers."""
    log.warning("%s", sentence)


def _plain_path(folder: Path, stack: ExitStack) -> Path:
    """Return the folder, or a temporary link to it if its path has unusual characters.

    The stub's Python opens only ASCII paths, and Triton starts it through a shell, without quoting them.
    """
    if re.fullmatch(r"[\w./+@=,-]+", str(folder), re.ASCII):
        return folder
    link = Path(tempfile.gettempdir(), f"tritongen-{uuid.uuid4().hex}", "link")
    stack.enter_context(guard([glob.escape(str(link.parent))]))
    link.parent.mkdir(0o700)
    link.symlink_to(folder)
    return link


def prepare(runtimes: Runtimes) -> tuple[list[str], dict[str, str], ServerInfo]:
    """Return the command, its environment variables, and a description that lacks only the server's version."""
    tensorrt_python, tensorrt_folder, packages = _tensorrt_source(runtimes)
    triton_release = runtimes.release or TritonRelease("")
    chosen = server_environment(
        Needs(
            python=triton_release.python if runtimes.has_python_models else None,
            onnxruntime=triton_release.onnxruntime if runtimes.has_onnx_models else None,
            tensorrt_python=tensorrt_python,
            packages=packages,
            requirements=runtimes.requirements,
        )
    )
    environment = chosen.environment
    _forbid_bytecode(environment)
    backends = _backend_directory(environment)
    libraries = [environment.packages / "nvidia_pytriton.libs", backends / "lib", os.environ.get("LD_LIBRARY_PATH")]
    variables = {
        # The stub ignores PYTHONPATH, and takes the environment whose bin/ comes first on PATH.
        "PATH": os.pathsep.join([str(environment.root / "bin"), *os.get_exec_path()]),
        "LD_LIBRARY_PATH": os.pathsep.join(str(folder) for folder in libraries if folder),
        "PYTHONPATH": "",
        "PYTHONDONTWRITEBYTECODE": "1",  # For the Pythons that a model starts; the stub ignores it.
        "TRITONGEN_TENSORRT_PATH": tensorrt_folder,
    }
    detail = f"onnxruntime {environment.version_of('onnxruntime')}"
    if runtimes.tensorrt:
        detail += f", {runtimes.tensorrt.library} {runtimes.tensorrt.version}"
    if runtimes.has_python_models:
        detail += f", Python {environment.python.version}"
    info = ServerInfo(kind="embedded", version="", detail=detail, substitutions=tuple(_substitutions(runtimes, chosen)))
    program = environment.packages / "pytriton/tritonserver/bin/tritonserver"
    caches = program.parent.with_name("caches")
    return [str(program), f"--backend-directory={backends}", f"--cache-directory={caches}"], variables, info


def _forbid_bytecode(environment: Environment) -> None:
    """Keep the stub from writing `__pycache__` into the models' folders.

    Its Python is isolated, so it ignores PYTHONDONTWRITEBYTECODE, but it runs the environment's .pth files.
    """
    hook = environment.packages / "tritongen_no_bytecode.pth"
    if not hook.exists():
        with suppress(OSError):  # An image may come with its environments, in a folder that is only read.
            write_file(hook, "import sys; sys.dont_write_bytecode = True\n")


def _substitutions(runtimes: Runtimes, chosen: ServerEnvironment) -> Iterator[str]:
    """Compare what is really installed with what each release has."""
    environment = chosen.environment
    for triton_release in filter(None, [runtimes.release, *runtimes.other_releases]):
        components = []
        if runtimes.has_onnx_models:
            components.append(
                (
                    "ONNX Runtime",
                    triton_release.onnxruntime,
                    environment.version_of("onnxruntime"),
                    chosen.onnxruntime_obstacle,
                )
            )
        if runtimes.has_python_models:
            components.append(("Python", triton_release.python, environment.python.version, chosen.python_obstacle))
        for part, wanted, used, obstacle in components:
            if wanted is None:
                yield substitution(triton_release, part, wanted, used, NOT_KNOWN)
            elif wanted != used and triton_release != runtimes.release:
                yield substitution(
                    triton_release, part, wanted, used, "its models share a server with a later release's"
                )
            elif wanted != used:
                yield substitution(triton_release, part, wanted, used, obstacle)


def _tensorrt_source(runtimes: Runtimes) -> tuple[Interpreter | None, str, list[str]]:
    """Return the Python that has the plans' TensorRT, the folder of that TensorRT, and the packages to install.

    The wheels of an old TensorRT exist only for old Pythons, so the Python that has it hosts the stub if it can.
    """
    if runtimes.tensorrt is None:
        return None, "", []
    builder = runtimes.builder_python or sys.executable
    folder = _installed_tensorrt(runtimes.tensorrt, builder)
    owner = describe(builder) if folder else None
    if folder and owner and owner.version in PYTHONS:
        host = owner if owner.library else find_python([owner.version], needs_library=True)
        if host:
            return host, folder, ["cuda-bindings"]
    return None, "", ["cuda-bindings", f"{runtimes.tensorrt.library}=={runtimes.tensorrt.version}.*"]


def _install_backends(directory: Path) -> None:
    for traits in BACKENDS:
        for index, file in enumerate(traits.embedded_files or ()):
            copy_file(
                Path(__file__).with_name("backends") / file, directory / traits.name / (file if index else "model.py")
            )


def _installed_tensorrt(wanted: Toolchain, python: str) -> str | None:
    """Return the folder of that TensorRT in this Python, which saves gigabytes of download.

    None if it may be downloaded.
    """
    answer = probe_python(python, wanted.library)
    if numbers(answer.get("version", ""))[:3] == numbers(wanted.version)[:3]:
        return str(Path(answer["file"]).parent.parent)
    if backend(wanted.library).is_installed_on_demand:
        return None
    installed = f"has {answer['version']}" if "version" in answer else "has none"
    message = f"The plans load only on TensorRT {wanted.version}, and {python} {installed}."
    raise Unavailable("tensorrt-mismatch", "Triton", message, "Use --server docker, or install that version.")


def _backend_directory(environment: Environment) -> Path:
    server = environment.packages / "pytriton/tritonserver"

    def fill(folder: Path) -> None:
        stub = server / "python_backend_stubs" / environment.python.version / "triton_python_backend_stub"
        for name in ("python", "lib"):
            (folder / name).mkdir()
        for file in [*(server / "backends/python").glob("*.*"), stub]:
            shutil.copy(file, folder / "python")  # Triton refuses links that lead out of a backend's folder.
        # Link libpython into a folder by itself, because its own folder may shadow the server's libraries.
        library = Path(str(environment.python.library))
        (folder / "lib" / library.name).symlink_to(library)
        _install_backends(folder)

    return cached_folder("backends", digest_of([str(environment.root), code_digest("server/backends")])[:16], fill)
