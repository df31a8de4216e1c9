import ast
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import ROOT


@pytest.mark.infrastructure
def test_the_wheel_runs_outside_the_checkout(zoo_model, tmp_path):
    subprocess.run([sys.executable, "-m", "uv", "build", "-q", "--wheel", "-o", tmp_path, ROOT], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert {f"tritongen/templates/{path.name}" for path in (ROOT / "templates").iterdir()} < set(wheel.namelist())
    # Without `site`, the editable install's path file is not read, so the checkout is out of reach.
    path = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
    for arguments in (["init", zoo_model("plain_batch")], ["run", "--concurrency", "1", "--seconds", "0.2"]):
        command = [sys.executable, "-S", "-m", "tritongen", *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr


def test_help_imports_nothing_heavy():
    code = "import sys, tritongen.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "onnx", "pydantic", "grpc", "rich", "jinja2"} & set(loaded)


def test_the_worker_and_the_backends_are_python_3_8():
    files = [*ROOT.glob("tritongen/runners/worker/*.py"), *ROOT.glob("tritongen/server/backends/*.py")]
    for file in files:
        tree = ast.parse(file.read_text(), feature_version=(3, 8))
        imports = [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        assert not any(name.startswith("tritongen") for name in imports), file
    assert len(files) > 5


def test_every_development_dependency_is_pinned_within_its_range():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    assert [line for line in lines if not re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/]+)?", line)] == []
    pins = dict(line.partition(" ;")[0].split("==") for line in lines)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [text for name, texts in project["optional-dependencies"].items() if name != "tensorrt" for text in texts]
    for wanted in map(Requirement, [*project["dependencies"], *extras]):
        pin = pins.get(canonicalize_name(wanted.name))
        assert pin and pin in wanted.specifier, f"{wanted}: run `make pins`."


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint_accepts_our_own_workflow():
    done = subprocess.run(["actionlint", ROOT / ".github/workflows/ci.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
