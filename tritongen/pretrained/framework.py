"""Runs `worker.py` in a managed environment that has PyTorch, Transformers, Sentence Transformers and timm."""

import json
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tritongen.errors import BadInput, Unavailable
from tritongen.files.cache import scratch_folder
from tritongen.processes import describe_exit, spawn
from tritongen.runtimes.environments import Environment, environment
from tritongen.runtimes.installer import WHEELS_VARIABLE, InstallFailed, index_options
from tritongen.runtimes.pythons import require_python

WORKER = Path(__file__).with_name("worker.py")
_PYTHONS = ("3.12", "3.11", "3.13", "3.14")
_EXPORTER = ("torch==2.13.0", "onnx", "onnxruntime", "onnxscript", "pillow", "sentencepiece")
_LATEST = ("transformers==5.27.1", "sentence-transformers==6.3.0", "timm==1.0.32", "torchvision==0.28.0")
_WITH_QUESTION_ANSWERING = ("transformers==4.57.6",)
"""Transformers 5 has no pipeline for extractive question answering."""


def requirements_for(architecture: str) -> tuple[str, ...]:
    return (*_EXPORTER, *(_WITH_QUESTION_ANSWERING if architecture.endswith("ForQuestionAnswering") else _LATEST))


def framework_environment(requirements: Sequence[str]) -> Environment:
    try:
        python = require_python(_PYTHONS, needs_library=False)
        if not any(name in os.environ for name in ("PIP_FIND_LINKS", "UV_TORCH_BACKEND")) and not _has_own_index():
            try:  # PyPI's build brings several GB of CUDA libraries, which an export does not use.
                options = ["--torch-backend", "cpu"]
                return environment("PyTorch", python, requirements, _check, options=options, has_fallback=True)
            except InstallFailed:
                pass
        options = [f"--find-links={place}" for place in os.environ.get("PIP_FIND_LINKS", "").split()]
        return environment("PyTorch", python, requirements, _check, options=options, has_fallback=False)
    except InstallFailed as error:
        message = f"The environment that exports models cannot be installed: {error.reason}."
        remedy = f"Check the network and the disk. Offline, set {WHEELS_VARIABLE} to a folder of wheels."
        raise Unavailable("framework-setup-failed", "PyTorch", message, remedy) from error


def _has_own_index() -> bool:
    return bool(index_options() or {"UV_DEFAULT_INDEX", "UV_INDEX_URL"} & os.environ.keys())


def _check(installed: Environment) -> None:
    """Run the worker's imports. This also writes the bytecode of the modules that it uses, and of no others."""
    process = subprocess.run([installed.executable, "-I", WORKER], capture_output=True, text=True)
    if process.returncode:
        raise InstallFailed(_last_error(process.stderr) or f"Python {describe_exit(process.returncode)}")


def run_worker(
    subject: str, files: Mapping[str, Path], requirements: Sequence[str], request: Mapping[str, Any], output: Path
) -> None:
    """Run one request. The worker sees only `files` and has the Hub turned off, so it can load no code or pickle."""
    python = framework_environment(requirements).executable
    with scratch_folder() as scratch:
        for name, path in files.items():
            (scratch / "model" / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / "model" / name).symlink_to(path.resolve())
        (scratch / "request.json").write_text(json.dumps({**request, "output": str(output)}))
        variables = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "TQDM_DISABLE": "1"}
        with spawn([python, "-I", WORKER, "request.json"], scratch / "log", env=variables, cwd=scratch) as process:
            status = process.wait()
        if status:
            reason = _last_error((scratch / "log").read_text(errors="replace")) if status == 1 else None
            message = f"It cannot be exported or run: {reason or f'PyTorch {describe_exit(status)}'}."
            remedy = "Export it to ONNX yourself, as with `optimum-cli export onnx`, and give that file as the source."
            raise BadInput("export-failed", subject, message, remedy)


def _last_error(log: str) -> str:
    errors = re.findall(r"^[\w.]*(?:Error|Exception|Unsupported): (.+)", log, re.MULTILINE)
    last = errors[-1] if errors else log.strip().rpartition("\n")[2]
    return str(last)[:400].rstrip(". ")
