"""With a GPU, a model that names no backend gets plans from whichever TensorRT is in reach."""

import sys

import pytest

import tritongen
from tritongen.plans import toolchains
from tritongen.preparing import backend_choice
from tritongen.targets.gpus import Gpu

pytestmark = pytest.mark.server


@pytest.fixture
def chosen(zoo_model, tmp_path, monkeypatch):
    """On a machine with a GPU and TensorRT-RTX, and with neither Docker nor classic TensorRT."""
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    monkeypatch.setattr(backend_choice, "local_gpus", lambda: (Gpu("L4", "GPU-89", "sm89"),))

    def build(**options):
        results = tritongen.build(zoo_model("plain_batch"), tmp_path / "repo", dry_run=True, **options)
        (finding,) = (finding for finding in results.findings if finding.code == "backend-chosen")
        return results.builds[0].backend, finding.severity

    return build


@pytest.mark.parametrize("options", [{}, {"server": "embedded"}, {"builder": {"python": sys.executable}}])
def test_rtx_is_chosen_where_it_is_the_only_tensorrt(options, chosen):
    assert chosen(**options) == ("tensorrt_rtx", "info")


@pytest.mark.parametrize("options", [{"triton": "25.06"}, {"image": "own/triton"}, {"server": "docker"}])
def test_a_stock_triton_gets_no_rtx_plans(options, chosen):
    assert chosen(**options) == ("onnxruntime", "info")


def test_a_gpu_that_stays_idle_is_a_warning(chosen, monkeypatch):
    monkeypatch.setattr(toolchains, "probe_python", lambda python, library: {"error": "No such module"})
    assert chosen() == ("onnxruntime", "warning")
