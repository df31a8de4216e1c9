"""A release's ONNX Runtime, which is asked whether it loads a model and what shapes it reports.

Versions differ in both, and a config must match the shapes that the server's own version reports.
"""

import hashlib
import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tritongen.errors import Unavailable
from tritongen.files.cache import memo_file, remember
from tritongen.files.digests import digest_of, file_digest
from tritongen.processes import describe_exit
from tritongen.records.base import Shape
from tritongen.runtimes.environments import environment
from tritongen.runtimes.installer import InstallFailed
from tritongen.runtimes.pythons import require_python
from tritongen.runtimes.substitutes import NOT_KNOWN, substitution
from tritongen.runtimes.wheels import NUMPY_1, own_onnxruntime, pythons_with_wheel
from tritongen.targets.releases import TritonRelease

Level = Literal["ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_ALL"]
_WORKER = Path(__file__).with_name("worker.py")


@dataclass(frozen=True)
class LoadResult:
    error: str | None = None
    """ONNX Runtime's own text."""
    outputs: dict[str, Shape] = field(default_factory=dict)
    has_crashed: bool = False
    """The process ended, which may be the fault of this machine's memory and not of the model."""


@dataclass(frozen=True)
class OnnxRuntime:
    version: str
    python: Path | None = None
    """The Python of its environment. None for tritongen's own ONNX Runtime, which runs in this process."""
    matches_release: bool = False
    substitution: str | None = None
    """The sentence to show if this version stands in for a Triton release's, which is not available."""

    def load(self, model: Path | bytes, level: Level) -> LoadResult:
        if isinstance(model, Path):
            answer = self._ask({"action": "load", "level": level, "path": str(model.absolute())})
        else:
            answer = self._ask({"action": "load", "level": level}, model)
        outputs = {name: tuple(shape) for name, shape in answer.get("outputs", {}).items()}
        return LoadResult(answer.get("error"), outputs, answer.get("crashed", False))

    def first_opsets(self) -> dict[tuple[str, str], int]:
        """Return the opset that introduced each operator, by its domain and name.

        Version 1.13 does not list its operators, and gets those of tritongen's own version.
        """
        request = {"action": "operators"}
        operators = self._ask(request).get("operators") or onnxruntime_of(None)._ask(request)["operators"]
        newest_first = sorted(operators, key=lambda entry: -entry[2])
        return {(domain, name): opset for domain, name, opset in newest_first}

    def _ask(self, request: dict[str, Any], content: bytes = b"") -> dict[str, Any]:
        """Answer a request in this process or in a worker.

        A worker's answers are cached, unless they are about a path, whose files may change.
        """
        if self.python is None:
            from tritongen.runtimes import worker

            return worker.answer(request, content)
        key = [self.version, request, hashlib.sha256(content).hexdigest(), file_digest(_WORKER)]
        memo = memo_file("probes", f"{digest_of(key)}.json")
        with suppress(OSError, ValueError):
            return dict(json.loads(memo.read_bytes()))
        with reusing_runtimes() as pool:
            answer = pool.ask(self.python, request, content)
        if "path" not in request and "crashed" not in answer:
            remember(memo, json.dumps(answer))
        return answer


@dataclass
class _Pool:
    """The runtimes that have been looked up, and the workers that are running."""

    runtimes: dict[TritonRelease | None, OnnxRuntime] = field(default_factory=dict)
    workers: dict[Path, "subprocess.Popen[bytes]"] = field(default_factory=dict)

    def ask(self, python: Path, request: dict[str, Any], content: bytes) -> dict[str, Any]:
        if python not in self.workers:
            # It ends when its input closes, and so cannot outlive tritongen.
            self.workers[python] = subprocess.Popen(
                [python, "-I", _WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
        worker = self.workers[python]
        assert worker.stdin
        assert worker.stdout
        try:
            worker.stdin.write(json.dumps(request | {"size": len(content)}).encode() + b"\n" + content)
            worker.stdin.flush()
            return dict(json.loads(worker.stdout.readline()))
        except (BrokenPipeError, ValueError):
            status = worker.wait()
            self.stop(python)
            return {"error": f"its process {describe_exit(status)}", "crashed": True}

    def stop(self, python: Path) -> None:
        worker = self.workers.pop(python)
        worker.kill()
        worker.communicate()


_pool: ContextVar[_Pool | None] = ContextVar("pool", default=None)


@contextmanager
def reusing_runtimes() -> Iterator[_Pool]:
    """Look each runtime up only once within the block, and let one worker answer all the requests to it."""
    if outer := _pool.get():
        yield outer
        return
    pool = _Pool()
    token = _pool.set(pool)
    try:
        yield pool
    finally:
        _pool.reset(token)
        for python in list(pool.workers):
            pool.stop(python)


def onnxruntime_of(triton_release: TritonRelease | None) -> OnnxRuntime:
    """Return the release's version, installed on first use, or else tritongen's own."""
    with reusing_runtimes() as pool:
        if triton_release not in pool.runtimes:
            pool.runtimes[triton_release] = _looked_up(triton_release)
        return pool.runtimes[triton_release]


def _looked_up(triton_release: TritonRelease | None) -> OnnxRuntime:
    own_version = own_onnxruntime()
    if triton_release is None:
        return OnnxRuntime(own_version)
    wanted = triton_release.onnxruntime
    reason = NOT_KNOWN
    if wanted == own_version:
        return OnnxRuntime(own_version, matches_release=True)
    if wanted:
        try:
            return OnnxRuntime(wanted, _installed(wanted), matches_release=True)
        except InstallFailed as error:
            reason = error.reason
        except Unavailable as error:  # The cache cannot be written.
            reason = error.finding.message.rstrip(".")
    return OnnxRuntime(
        own_version, substitution=substitution(triton_release, "ONNX Runtime", wanted, own_version, reason)
    )


def _installed(version: str) -> Path:
    """Return the Python of an environment that has this version of ONNX Runtime."""
    installed = environment(
        f"ONNX Runtime {version}",
        require_python(pythons_with_wheel(version), needs_library=False),
        [f"onnxruntime=={version}", NUMPY_1],
        lambda installed: installed.check_import("onnxruntime"),
        has_fallback=True,
    )
    return installed.executable
