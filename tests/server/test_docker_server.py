import json
import os
import signal
import socket
import subprocess
import sys

import pytest
import text_models
from docker.errors import ContainerError
from docker.types import Mount
from support import ROOT, TRITONGEN, wait_for

import tritongen
from tritongen import containers
from tritongen.records.model import PythonRecord
from tritongen.server import container, kinds
from tritongen.server.environment import server_python
from tritongen.server.image_packages import with_packages
from tritongen.targets.gpus import Gpu

pytestmark = [pytest.mark.server, pytest.mark.xdist_group("docker")]


@pytest.fixture
def repository(zoo_model, tmp_path):
    tritongen.build(zoo_model("plain_batch"), tmp_path / "my repo", name="m")
    return tmp_path / "my repo"


@pytest.mark.infrastructure
def test_run(docker_client, triton_image, zoo_model, tmp_path):
    options = {"server": "docker", "image": triton_image, "bench": {"max_seconds": 0.5}}
    results = tritongen.run(zoo_model("token_ids_gather"), tmp_path / "repo", **options)
    assert results.passed and results.capacity, results.findings
    assert (results.validations[0].server.kind, results.validations[0].device) == ("docker", "cpu")


@pytest.mark.infrastructure
def test_mount_ports_and_shared_memory(docker_client, triton_image, repository):
    with tritongen.serve(repository, server="docker", image=triton_image):
        (running,) = docker_client.containers.list()
        assert [mount["RW"] for mount in running.attrs["Mounts"]] == [False]
        assert running.attrs["HostConfig"]["ShmSize"] == 2 << 30
        assert {port["HostIp"] for ports in running.ports.values() for port in ports} == {"127.0.0.1"}


@pytest.mark.infrastructure
def test_cuda_shared_memory_joins_the_pid_namespace_of_the_host(docker_client, triton_image, repository):
    with tritongen.serve(repository, server="docker", image=triton_image, bench={"shared_memory": "cuda"}):
        (running,) = docker_client.containers.list()
        assert [running.attrs["HostConfig"][key] for key in ("PidMode", "IpcMode")] == ["host", "host"]
        assert not [flag for flag in running.attrs["Args"] if flag.startswith("--metrics-address")]


@pytest.mark.infrastructure
def test_a_text_ensemble_runs_on_an_image_without_tokenizers(docker_client, pip_image, tmp_path, monkeypatch):
    wheels = tmp_path / "wheels"
    download = ["download", "-q", "--only-binary=:all:", "--python-version", server_python().version, "-d", wheels]
    if subprocess.run([sys.executable, "-m", "pip", *download, "tokenizers>=0.20,<2"]).returncode:
        pytest.skip("needs the package index")
    monkeypatch.setenv("TRITONGEN_WHEELS", str(wheels))
    with pytest.raises(ContainerError, match=r"No module named .*tokenizers"):
        docker_client.containers.run(pip_image, ["python3", "-c", "import tokenizers"], remove=True)
    text_models.tokenizer(tmp_path / "tokenizer.json")
    text_models.encoder(tmp_path / "encoder.onnx")
    (tmp_path / "texts.txt").write_text("\n".join(text_models.sentences()))
    steps = [{"tokenize": "tokenizer.json"}, {"model": "encoder"}, {"pool": "mean"}, "normalize"]
    spec = {
        "models": {"encoder": {"source": "encoder.onnx", "instances": 1}},
        "ensembles": {"embed": {"data": "texts.txt", "steps": steps}},
    }
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    options = {"image": pip_image, "concurrency": 1, "bench": {"max_seconds": 0.2, "capacity": False}}
    results = tritongen.run(tmp_path / "spec.yaml", tmp_path / "repo", backend="onnxruntime", **options)
    assert results.passed, results.findings
    (embed,) = (validation for validation in results.validations if validation.model == "embed")
    assert (embed.status, embed.server.kind, embed.server.detail) == ("passed", "docker", pip_image)


def needing(*requirements):
    return [PythonRecord.model_construct(name="m", requirements=requirements)]


@pytest.mark.infrastructure
def test_packages_are_installed_once_and_only_where_they_are_missing(
    docker_client, triton_image, pip_image, monkeypatch
):
    assert with_packages(triton_image, needing("NumPy>=1")) == triton_image  # This image has no pip.
    monkeypatch.setenv("PIP_INDEX_URL", "http://user:secret@127.0.0.1:9/simple")  # The image's pip asks no index.
    derived = docker_client.images.get(with_packages(pip_image, needing("factor>=1")))
    assert "secret" not in json.dumps([derived.attrs, derived.history()])
    assert derived.attrs["Config"]["Entrypoint"] == docker_client.images.get(pip_image).attrs["Config"]["Entrypoint"]
    assert docker_client.images.get(with_packages(pip_image, needing("factor>=1"))).id == derived.id
    with pytest.raises(tritongen.Unavailable, match="No matching distribution found for factor>=2"):
        with_packages(pip_image, needing("factor>=2"))


@pytest.mark.infrastructure
def test_a_jetson_gets_the_nvidia_runtime_and_its_own_image(docker_client, triton_image, repository, monkeypatch):
    docker_client.images.get(triton_image).tag("nvcr.io/nvidia/tritonserver", "25.06-py3-igpu")
    for module in (container, kinds):
        monkeypatch.setattr(module, "local_gpus", lambda: (Gpu("Orin", "GPU-0", "sm87"),))
    with pytest.raises(tritongen.Unavailable, match=r"runtime.* nvidia") as raised:  # This daemon lacks that runtime.
        tritongen.validate(repository, server="docker")
    assert "25.06-py3-igpu" in str(raised.value)


@pytest.mark.infrastructure
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_no_container_outlives_tritongen(ending, docker_client, triton_image, repository):
    command = [*TRITONGEN, "serve", repository, "--image", triton_image, "--http-port", "0", "--grpc-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert b"ready" in process.stdout.readline()
        finally:
            process.send_signal(ending)
    wait_for(lambda: not docker_client.api.containers(all=True), 30)


@pytest.mark.infrastructure
def test_a_gpu_is_requested_and_a_daemon_without_the_toolkit_is_explained(
    docker_client, triton_image, repository, monkeypatch
):
    monkeypatch.setattr(container, "local_gpus", lambda: (Gpu("L4", "GPU-0", "sm89"),))
    with pytest.raises(tritongen.Unavailable, match="NVIDIA Container Toolkit"):
        tritongen.validate(repository, server="docker", image=triton_image)


@pytest.mark.infrastructure
def test_an_early_death(docker_client, triton_image, repository):
    base = docker_client.containers.create(triton_image, "sh")
    base.commit("tritongen-test/dying", changes='ENTRYPOINT ["sh", "-c", "echo error: no licence; exit 7"]')
    base.remove()
    with pytest.raises(tritongen.Failed, match="status 7: error: no licence"):
        tritongen.validate(repository, image="tritongen-test/dying")


@pytest.mark.infrastructure
def test_an_image_that_cannot_be_pulled(docker_client, repository):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(tritongen.Unavailable, match="cannot be pulled"):
            tritongen.validate(repository, image=f"127.0.0.1:{closed.getsockname()[1]}/absent:1")


def test_no_daemon(repository, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with pytest.raises(tritongen.Unavailable, match="cannot be reached"):
        tritongen.validate(repository, server="docker")


@pytest.mark.infrastructure
def test_a_remote_daemon_gets_the_job_by_copy(docker_client, triton_image, zoo_model, tmp_path, monkeypatch, own_cache):
    mounts, ending = [], containers.ending
    monkeypatch.setattr(
        containers, "ending", lambda container: mounts.extend(container.attrs["Mounts"]) or ending(container)
    )
    monkeypatch.setenv("TRITONGEN_DOCKER_REMOTE", "1")
    options = {"backend": "tensorrt_rtx", "runner": "docker", "image": triton_image, "arch": "sm86", "name": "m"}
    results = tritongen.run(zoo_model("external_one_file"), tmp_path / "repo", **options)
    assert ([part.status for part in (*results.builds, *results.validations)], mounts) == (["built", "not run"], [])
    assert "--tools-image" in results.validations[0].detail
    assert (tmp_path / "repo/m/1/model.sm86.plan").read_bytes()[:4] == b"vtrt"


@pytest.mark.infrastructure
def test_a_remote_daemon_validates_in_the_tools_image(docker_client, triton_image, zoo_model, tmp_path, monkeypatch):
    base, created = docker_client.containers.create(triton_image, "sh"), containers.created
    base.commit("tritongen-test/tools", changes='ENTRYPOINT ["/opt/tritongen/bin/tritongen"]')
    base.remove()

    def with_tritongen(client, image, command, **settings):
        """Mounted, since copying this environment into the image would take minutes."""
        own = [Mount(str(path), str(path), "bind", read_only=True) for path in {sys.prefix, sys.base_prefix, ROOT}]
        own.append(Mount("/opt/tritongen/bin", os.path.dirname(sys.executable), "bind", read_only=True))
        return created(client, image, command, **settings | {"mounts": own})

    monkeypatch.setattr(containers, "created", with_tritongen)
    monkeypatch.setenv("TRITONGEN_DOCKER_REMOTE", "1")
    options = {"backend": "onnxruntime", "tools_image": "tritongen-test/tools", "bench": {"max_seconds": 0.2}}
    results = tritongen.run(zoo_model("external_one_file"), tmp_path / "repo", concurrency=1, **options)
    assert [
        (validation.status, validation.server and validation.server.kind) for validation in results.validations
    ] == [("passed", "binary")], results.findings
    assert results.measurements[0].throughput > 0
