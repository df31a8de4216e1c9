import pytest
import standins

import tritongen
from tritongen.drafting import plans as plan_drafts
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
