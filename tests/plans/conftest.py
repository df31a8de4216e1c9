import re
import shutil
import subprocess
import sys

import pytest
import standins
from support import DOWNLOADS

import tritongen
from tritongen.preparing import plans as plan_drafts
from tritongen.runners import jobs
from tritongen.targets.gpus import Gpu


@pytest.fixture
def two_gpus(monkeypatch, own_cache):
    for module in (plan_drafts, jobs):
        monkeypatch.setattr(module, "local_gpus", lambda: (Gpu("T4", "GPU-75", "sm75"), Gpu("L4", "GPU-89", "sm89")))


@pytest.fixture
def trtexec(tmp_path, two_gpus):
    def write(version):
        path = tmp_path / f"trtexec-{version}"
        if not path.exists():
            path.write_text(standins.trtexec_script(version))
            path.chmod(0o755)
        return str(path)

    return write


@pytest.fixture
def tensorrt(request, tmp_path, monkeypatch, own_cache):
    """Puts the stand-in for one major version where the worker will import it, and returns that version."""
    major, folder = request.param, tmp_path / "site"
    install = [sys.executable, "-m", "uv", "pip", "install", "-q", "--python", sys.executable, "--no-deps", "--target"]
    if subprocess.run([*install, folder, standins.BINDINGS[major], "--cache-dir", DOWNLOADS / "uv"]).returncode:
        pytest.skip(f"{standins.BINDINGS[major]} cannot be installed for this Python")
    binary = (folder / "tensorrt_bindings/tensorrt.so").read_bytes()
    pattern = (
        rb"\0(create\w+_INTERNAL|get\w*PluginRegistry|getNvOnnx\w+|initLibNv\w+|_ZN1\d+nv(?:uff|caffe)parser\w+)(?=\0)"
    )
    source = "".join(f"int {name.decode()}() {{ return 1; }}" for name in set(re.findall(pattern, binary)))
    for library in set(re.findall(rb"\0(libnv\w+\.so\.\d+)(?=\0)", binary)):
        standins.compile_library(folder / library.decode(), source)
    for name in ("tensorrt.py", "wrong_plans.py"):
        shutil.copy(standins.HERE / name, folder)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(standins.driver(folder)))
    for module in (plan_drafts, jobs):
        monkeypatch.setattr(module, "local_gpus", lambda: (Gpu("NVIDIA L4", "GPU-89", "sm89"),))
    return major


@pytest.fixture
def build(trtexec, zoo_model, tmp_path):
    def go(case="plain_batch", version="10.11.0.33", builder=(), **options):
        source = zoo_model(case) if isinstance(case, str) else case
        options = {
            "name": "m",
            "backend": "tensorrt",
            "builder": {"trtexec": trtexec(version), **dict(builder)},
        } | options
        return tritongen.build(source, tmp_path / "repo", **options)

    return go
