"""Which ONNX Runtime and which Python the embedded server really runs, and what it records of them."""

import json
import sys

import numpy as np
import pytest
from support import BRIEFLY, cli

import tritongen
from tritongen.runtimes.pythons import find_python
from tritongen.runtimes.wheels import own_onnxruntime
from tritongen.server.client import Client

pytestmark = pytest.mark.infrastructure
TELLS_ITS_PYTHON = """
import sys
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        version = np.array(sys.version_info[:2], np.float32)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", version)]) for _ in requests]
"""


def python_repository(folder, triton=None, **requirements):
    (folder / "model.py").write_text(TELLS_ITS_PYTHON)
    config = {
        role: {"name": name, "data_type": "TYPE_FP32", "dims": [2]} for role, name in (("input", "x"), ("output", "y"))
    }
    models = {
        name: {"source": "model.py", "requirements": packages, "config": config}
        for name, packages in (requirements or {"m": []}).items()
    }
    (folder / "spec.yaml").write_text(json.dumps({"python_models": models}))
    tritongen.build(folder / "spec.yaml", folder / "r", triton=triton)
    return folder / "r"


def details(results):
    return {validation.model: validation.server.detail for validation in results.validations}


def test_the_option_comes_before_the_record(zoo_model, tmp_path):
    tritongen.build(zoo_model("plain_batch"), tmp_path / "r", name="m", backend="onnxruntime", triton="24.04")
    (measurement,) = tritongen.bench(tmp_path / "r", concurrency=1, bench=BRIEFLY).measurements
    assert (measurement.server.detail, measurement.server.substitutions) == ("onnxruntime 1.17.3", ())
    assert details(tritongen.validate(tmp_path / "r", triton="25.06")) == {"m": "onnxruntime 1.22.0"}


def test_models_of_several_releases_get_their_own_runtime_or_are_told(zoo_model, tmp_path):
    for name, triton in (("old", "24.04"), ("new", "25.06")):
        tritongen.build(zoo_model("plain_batch"), tmp_path / "r", name=name, backend="onnxruntime", triton=triton)
    assert details(tritongen.validate(tmp_path / "r")) == {"old": "onnxruntime 1.17.3", "new": "onnxruntime 1.22.0"}
    with tritongen.serve(tmp_path / "r") as endpoint:
        (sentence,) = endpoint.info.substitutions
    assert sentence.startswith("ONNX Runtime 1.22.0 was used in place of Triton 24.04's 1.17.3")


def test_a_version_without_a_wheel_is_never_said_to_have_run(zoo_model, tmp_path):
    tritongen.build(zoo_model("plain_batch"), tmp_path / "r", backend="onnxruntime", triton="24.03")
    done = cli("validate", tmp_path / "r", "--format", "json")
    record = json.loads(done.stdout)
    server = record["validations"][0]["server"]
    (sentence,) = server["substitutions"]
    assert (done.returncode, server["detail"]) == (0, f"onnxruntime {own_onnxruntime()}")
    assert "in place of Triton 24.03's 1.17.2" in sentence
    assert sentence in record["findings"][0]["message"]
    assert "in place of Triton 24.03's 1.17.2" in " ".join(done.stderr.split())


@pytest.mark.parametrize(("triton", "python"), [("23.02", "3.8"), ("24.10", "3.10"), ("25.06", "3.12")])
def test_python_models_run_on_the_releases_python(triton, python, tmp_path):
    if not find_python([python], needs_library=True, may_download=False):
        pytest.skip(f"Python {python} with its shared library is not installed")
    with tritongen.serve(python_repository(tmp_path, triton)) as endpoint, Client(endpoint) as client:
        major, minor = client.infer("m", "", {"x": np.zeros(2, np.float32)})["y"]
    assert f"{major:.0f}.{minor:.0f}" == python
    assert (endpoint.info.detail.rpartition(", ")[2], endpoint.info.substitutions) == (f"Python {python}", ())


def test_distutils_imports_on_python_3_12_as_it_does_in_the_image(tmp_path):
    if not find_python(["3.12"], needs_library=True, may_download=False):
        pytest.skip("Python 3.12 with its shared library is not installed")
    repository = python_repository(tmp_path, "25.06")
    (repository / "m/1/model.py").write_text("import distutils.version\n" + TELLS_ITS_PYTHON)
    with tritongen.serve(repository) as endpoint, Client(endpoint) as client:
        assert client.infer("m", "", {"x": np.zeros(2, np.float32)})["y"].tolist() == [3, 12]


def test_a_python_that_is_missing_is_never_said_to_have_run(tmp_path, monkeypatch):
    repository = python_repository(tmp_path, "23.02")
    with tritongen.serve(repository, triton="31.01") as endpoint:  # It also sets up the default environment.
        assert endpoint.info.substitutions[0].endswith("Triton 31.01's own (its version is not known).")
    monkeypatch.setenv("TRITONGEN_WHEELS", str(tmp_path))
    monkeypatch.setenv("PYENV_ROOT", str(tmp_path))
    if find_python(["3.8"], needs_library=True) or sys.version_info >= (3, 13):
        pytest.skip("It needs a PATH without Python 3.8, and a Python that can host the server")
    own = f"Python 3.{sys.version_info.minor}"
    with tritongen.serve(repository) as endpoint:
        assert endpoint.info.detail.endswith(own)
        assert endpoint.info.substitutions[0].startswith(
            f"{own} was used in place of Triton 23.02's 3.8 (no Python 3.8"
        )


@pytest.mark.parametrize(
    ("requirements", "subject", "cause"),
    [
        ({"a": ["numpy>=2"], "b": ["six"]}, "a", r"of a \(numpy>=2\) need NumPy 2.*Allow NumPy 1 in `requirements`"),
        (
            {"a": ["six==1.16.0"], "b": ["six==1.15.0"]},
            "a, b",
            r"a \(six==1.16.0\) and of b .* conflict with each other",
        ),
        ({"a": ["six<0"]}, "a", r"of a \(six<0\) cannot be met"),
    ],
)
def test_requirements_that_cannot_be_met_are_named(requirements, subject, cause, tmp_path):
    with (
        pytest.raises(tritongen.Unavailable, match=cause) as raised,
        tritongen.serve(python_repository(tmp_path, **requirements)),
    ):
        pass
    assert (raised.value.finding.code, raised.value.finding.subject) == ("requirements-unmet", subject)


def test_missing_wheels_of_the_server_are_not_blamed_on_a_model(tmp_path, monkeypatch):
    repository = python_repository(tmp_path, a=["six"], b=["six"])
    monkeypatch.setenv("TRITONGEN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TRITONGEN_WHEELS", str(tmp_path))
    with pytest.raises(tritongen.Unavailable, match="embedded server's packages cannot be installed"):
        tritongen.validate(repository)
