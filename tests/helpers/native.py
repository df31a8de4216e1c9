"""Classic TensorRT and a Triton with NVIDIA's own backends, named by the environment. Tests that lack one skip."""

import os

import pytest

# Later versions leave these libraries out by default. So do the tests, which then need neither installed.
_BUILDER = {"disabled_tactic_sources": ["cublas", "cublas_lt", "cudnn"]}


def _named(variable, what):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} does not name {what}")
    return os.environ[variable]


def tritonserver():
    return _named("TRITONGEN_TEST_TRITONSERVER", "a tritonserver with the native backends")


def trtexec():
    return _named("TRITONGEN_TEST_TRTEXEC", "a trtexec")


def builder_python():
    return _named("TRITONGEN_TEST_BUILDER_PYTHON", "a Python with classic TensorRT")


def builder(kind="trtexec", needs_no_timing=True, **settings):
    """The spec's `builder`, for `trtexec` or `api`."""
    place = {"trtexec": trtexec()} if kind == "trtexec" else {"python": builder_python()}
    level = os.environ.get("TRITONGEN_TEST_OPTIMIZATION_LEVEL")
    quick = {"optimization_level": int(level)} if level and needs_no_timing else {}
    return _BUILDER | place | quick | settings


def rtx_python():
    """Where the tests cannot install one themselves."""
    return os.environ.get("TRITONGEN_TEST_RTX_PYTHON")


def headers():
    return _named("TRITONGEN_TEST_TENSORRT_INCLUDE", "the folder of TensorRT's headers")


def options(kind="trtexec", **builder_settings):
    """For `run`, with a short measurement."""
    quick = {"concurrency": 2, "bench": {"max_seconds": 0.5}}
    return {"backend": "tensorrt", "server": tritonserver(), "builder": builder(kind, **builder_settings), **quick}
