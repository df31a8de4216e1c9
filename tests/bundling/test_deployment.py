"""Builds a bundle's image on a real dockerd, and runs it on a real kubelet."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import control_plane
import nodes
import numpy as np
import pytest
import requests
from bundled import ECHO, client, documents, tensors
from docker_daemon import short_folder
from small_models import linear, weights
from support import wait_for

import tritongen

pytestmark = [pytest.mark.infrastructure, pytest.mark.xdist_group("docker")]


def built(docker, repository, folder, **options):
    bundle = tritongen.bundle(repository, folder, unvalidated=True, **options).bundle
    return docker.images.build(path=str(folder), tag=bundle.tag, network_mode="none", forcerm=True)[0]


@pytest.fixture
def pipeline(tmp_path):
    """Its Python step imports a package that only the bundle's requirements bring."""
    linear(tmp_path / "net.onnx", weights(4, 3))
    (tmp_path / "scale.py").write_text(ECHO.format(imports="import factor", output="x", expression="a * factor.FACTOR"))
    scale = {
        "source": "scale.py",
        "requirements": ["factor>=1"],
        "config": f"max_batch_size: 8 {tensors(['raw'], 'x')}",
    }
    spec = {
        "backend": "onnxruntime",
        "models": {"net": {"source": "net.onnx", "instances": 1}},
        "python_models": {"scale": scale},
        "ensembles": {"whole": {"steps": [{"model": "scale"}, {"model": "net"}]}},
    }
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    assert tritongen.build(tmp_path / "spec.yaml", tmp_path / "My Models").passed
    return tmp_path / "My Models"


def test_the_deployment_becomes_ready_and_the_client_gets_the_right_answer(
    docker_client, pip_image, pipeline, tmp_path
):
    if absent := control_plane.missing([*control_plane.PROGRAMS, *nodes.PROGRAMS]):
        pytest.skip(f"needs programs: {', '.join(absent)}")
    out = tmp_path / "bundle"

    def save_image(path):
        image = built(docker_client, pipeline, out, image=pip_image, tag="tritongen.test/bundle:1", arch=["T4", "L4"])
        with path.open("wb") as file:
            file.writelines(image.save(named=True))

    with short_folder() as folder, ThreadPoolExecutor(1) as pool:
        saving = pool.submit(save_image, folder / "bundle.tar")
        with control_plane.control_plane(folder) as plane, ExitStack() as stack:
            saving.result()
            stack.enter_context(nodes.nodes(plane, ["sm89"], bridge="tritongen2", host="172.31.252.1", own_images=True))
            deployment, service = documents(out / "kubernetes.yaml")
            plane.call("POST", "deployments?fieldValidation=Strict", deployment)
            plane.call("POST", "services?fieldValidation=Strict", service)
            wait_for(lambda: plane.call("GET", "deployments/my-models")["status"].get("readyReplicas"), 120)
            selector = ",".join(map("=".join, service["spec"]["selector"].items()))
            (pod,) = plane.items(f"pods?labelSelector={selector}")
            ports = {port["name"]: port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}
            assert ports == {port["targetPort"]: port["port"] for port in service["spec"]["ports"]}
            url = f"http://{pod['status']['podIP']}:{ports['http']}"
            done = subprocess.run([sys.executable, out / "client.py", url], capture_output=True, text=True)
            with requests.Session() as session:
                session.trust_env = False
                assert session.get(url + pod["spec"]["containers"][0]["livenessProbe"]["httpGet"]["path"]).ok
    assert done.returncode == 0, done.stderr
    ((_, _, shape, values),) = client(out)["REQUESTS"]["whole"]
    printed = done.stdout.partition("whole: y [1, 3]\n")[2].strip("[] \n").split()
    np.testing.assert_allclose(np.array([printed], float), 3 * np.resize(values, shape) @ weights(4, 3), rtol=1e-5)
