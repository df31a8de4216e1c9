"""The same classic plans on the embedded backend and on the native one, which must load and answer alike."""

import os
import shutil
import subprocess

import native
import pytest
from conformance import assert_alike, assert_as_stated, native_server, observe, write_repository
from plan_conformance import CASES, answer
from support import ROOT

from tritongen.records.model import Toolchain
from tritongen.server.embedded import Runtimes, embedded_server
from tritongen.server.launch import Launch

# A fixture would skip too late: these are set up before it.
pytestmark = [
    pytest.mark.infrastructure,
    pytest.mark.skipif(not os.environ.get("TRITONGEN_TEST_GPU"), reason="needs an NVIDIA GPU"),
    pytest.mark.xdist_group("plan_conformance"),
]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The repository, and the version of TensorRT that built its plans."""
    plans, root = tmp_path_factory.mktemp("plans"), tmp_path_factory.mktemp("repository")
    command = [native.builder_python(), ROOT / "tests/helpers/tiny_plans.py", plans]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    write_repository(root, CASES, "model.plan", lambda plan, path: shutil.copy(plans / plan, path))
    return root, done.stdout.split()[-1]


@pytest.fixture(scope="module")
def on_embedded(built):
    root, version = built
    runtimes = Runtimes(tensorrt=Toolchain(library="tensorrt", version=version), builder_python=native.builder_python())
    return observe(lambda: embedded_server(Launch(root), runtimes, needs_gpu=True), CASES, at_once=4)


@pytest.fixture(scope="module")
def on_native(built):
    program = native.tritonserver()
    return observe(lambda: native_server(program, built[0]), CASES)


@pytest.mark.parametrize("name", CASES)
def test_the_embedded_backend(name, on_embedded):
    assert_as_stated(CASES[name], on_embedded[name], answer, is_embedded=True)


@pytest.mark.parametrize("name", CASES)
def test_the_native_backend_and_that_both_agree(name, on_native, on_embedded):
    assert_as_stated(CASES[name], on_native[name], answer, is_embedded=False)
    assert_alike(CASES[name], on_embedded[name], on_native[name])
