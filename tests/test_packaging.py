import ast
import os
import subprocess
import sys
import sysconfig
import zipfile

from support import ROOT


def test_the_wheel_runs_outside_the_checkout(zoo_model, tmp_path):
    subprocess.run([sys.executable, "-m", "uv", "build", "-q", "--wheel", "-o", tmp_path, ROOT], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert {f"tritongen/templates/{path.name}" for path in (ROOT / "templates").iterdir()} < set(wheel.namelist())
    # Without `site`, the editable install's path file is not read, so the checkout is out of reach.
    path = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
    for arguments in (["init", zoo_model("plain_batch")], ["run", "--concurrency", "1"]):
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
