import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from ruamel.yaml import YAML
from support import DIGITS, ROOT, cli, cli_json, config_of

import tritongen

FLEET = ROOT / "examples/fleet"
# With no GPU, only the ONNX model is served, and the plans are "not run".
SPEC = f"""
concurrency: 1
bench: {{max_seconds: 0.2}}
arch: [A10, L4]
models:
  plans: {{source: {DIGITS}/model.onnx, backend: tensorrt_rtx}}
  plain: {{source: {DIGITS}/model.onnx, backend: onnxruntime}}
"""


@pytest.mark.server
def test_the_matrix_is_the_specs_architectures():
    done = cli("matrix", FLEET / "tritongen.yaml", "--format", "github")
    assert json.loads(done.stdout)["include"] == [
        {"arch": f"sm{capability.replace('.', '')}", "capability": capability} for capability in ("7.5", "8.6", "8.9")
    ]
    with pytest.raises(tritongen.BadInput, match="No architecture"):
        tritongen.matrix(DIGITS / "model.onnx")
    with pytest.raises(tritongen.BadInput, match="No model is built for sm90"):
        tritongen.build(FLEET / "tritongen.yaml", only_arch="H100", dry_run=True)


def test_actionlint_accepts_the_workflow():
    if not shutil.which("actionlint"):
        pytest.skip("needs actionlint")
    done = subprocess.run(["actionlint", FLEET / "github.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.server
@pytest.mark.parametrize("system", ["github", "gitlab"])
def test_the_pipelines_own_commands_give_one_repository_and_a_report(system, tmp_path):
    (tmp_path / "tritongen.yaml").write_text(SPEC)
    pipeline = YAML(typ="safe").load(FLEET / f"{system}.yml")
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    variables |= {"GITHUB_OUTPUT": "output", "GITHUB_STEP_SUMMARY": "summary.md", "DESTINATION": "live"}

    def job(name, **more):
        steps = (
            pipeline[name]["script"]
            if system == "gitlab"
            else [s.get("run", "") for s in pipeline["jobs"][name]["steps"]]
        )
        script = "\n".join(step for step in steps if not step.startswith("pip"))
        # With no GPU, the plans are not proven, which rightly fails the pipeline as it is written.
        script = re.sub(r"tritongen (run|compare)", r"\g<0> --no-strict", script)
        script = script.replace("tritongen publish", "tritongen publish --unvalidated")
        subprocess.run(
            ["bash", "-eo", "pipefail", "-c", script], cwd=tmp_path, env=os.environ | variables | more, check=True
        )

    if system == "github":
        job("plan")
        archs = [entry["arch"] for entry in json.loads((tmp_path / "output").read_text().partition("=")[2])["include"]]
    else:
        (tmp_path / "matrix.yml").write_text(cli("matrix", "--format", "gitlab", cwd=tmp_path).stdout)
        archs = [entry["ARCH"] for entry in YAML().load(tmp_path / "matrix.yml")[".matrix"]["parallel"]["matrix"]]
    for arch in archs:
        job("gpu", ARCH=arch)
    job("join")
    if system == "gitlab":
        job("release")
    assert [model.model for model in tritongen.status(tmp_path / "live").live] == ["plain", "plans"]
    assert sorted(config_of(tmp_path / "fleet/repository/plans").cc_model_filenames) == ["8.6", "8.9"]
    suite = ElementTree.parse(tmp_path / "fleet/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("skipped")) == ("3", "2")
    assert system == "gitlab" or "not run" in (tmp_path / "summary.md").read_text()


@pytest.mark.server
def test_a_dry_run_needs_no_cluster(tmp_path):
    (tmp_path / "s.yaml").write_text(
        f"""
        kubernetes:
          namespace: ml
          node_selector: {{pool: gpu}}
          tolerations: [{{key: spot, operator: Exists}}]
          image_pull_secrets: ngc
          service_account: builder
          resources: {{limits: {{memory: 8Gi}}}}
        models: {{"Big.Model_": {{source: {DIGITS}/model.onnx}}}}
        """
    )
    options = ["--runner", "kubernetes", "--triton", "25.06", "--arch", "T4,B200", "--dry-run"]
    status, found = cli_json("build", "s.yaml", *options, cwd=tmp_path, env=os.environ | {"KUBECONFIG": "/nonexistent"})
    first, second = (manifest["spec"]["template"]["spec"] for manifest in found["manifests"])
    assert status == 0
    assert [list(pod["nodeSelector"].values()) for pod in (first, second)] == [["gpu", "7", "5"], ["gpu", "10", "0"]]
    assert first["containers"][0]["image"] == "nvcr.io/nvidia/tritonserver:25.06-py3"
    assert first["containers"][0]["resources"] == {"limits": {"nvidia.com/gpu": "1", "memory": "8Gi"}}
    assert (first["serviceAccountName"], first["imagePullSecrets"]) == ("builder", [{"name": "ngc"}])
    assert first["tolerations"][-1] == {"key": "spot", "operator": "Exists"}
    assert found["manifests"][0]["metadata"]["name"].startswith("tritongen-big-model-fp32-25-06-sm75-")
    assert [path.name for path in tmp_path.iterdir()] == ["s.yaml"]
