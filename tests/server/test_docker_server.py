import os
import signal
import socket
import subprocess
import sys

import pytest
from docker.types import Mount
from support import ROOT, TRITONGEN, wait_for

import tritongen
from tritongen import containers
from tritongen.server import container
from tritongen.targets.gpus import Gpu

pytestmark = pytest.mark.xdist_group("docker")


@pytest.fixture
def repository(zoo_model, tmp_path):
    tritongen.build(zoo_model("plain_batch"), tmp_path / "my repo", name="m")
    return tmp_path / "my repo"


def test_run(docker_client, triton_image, zoo_model, tmp_path):
    options = {"server": "docker", "image": triton_image, "bench": {"max_seconds": 0.5}}
    results = tritongen.run(zoo_model("token_ids_gather"), tmp_path / "repo", **options)
    assert results.passed and results.capacity, results.findings
    assert (results.validations[0].server.kind, results.validations[0].device) == ("docker", "cpu")


def test_mount_ports_and_shared_memory(docker_client, triton_image, repository):
    with tritongen.serve(repository, server="docker", image=triton_image):
        (running,) = docker_client.containers.list()
        assert [mount["RW"] for mount in running.attrs["Mounts"]] == [False]
        assert running.attrs["HostConfig"]["ShmSize"] == 2 << 30
        assert {port["HostIp"] for ports in running.ports.values() for port in ports} == {"127.0.0.1"}


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_no_container_outlives_tritongen(ending, docker_client, triton_image, repository):
    command = [*TRITONGEN, "serve", repository, "--image", triton_image, "--http-port", "0", "--grpc-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert b"ready" in process.stdout.readline()
        finally:
            process.send_signal(ending)
    wait_for(lambda: not docker_client.api.containers(all=True), 30)


def test_a_gpu_is_requested_and_a_daemon_without_the_toolkit_is_explained(
    docker_client, triton_image, repository, monkeypatch
):
    monkeypatch.setattr(container, "local_gpus", lambda: (Gpu("L4", "GPU-0", "sm89"),))
    with pytest.raises(tritongen.Unavailable, match="NVIDIA Container Toolkit"):
        tritongen.validate(repository, server="docker", image=triton_image)


def test_an_early_death(docker_client, triton_image, repository):
    base = docker_client.containers.create(triton_image, "sh")
    base.commit("tritongen-test/dying", changes='ENTRYPOINT ["sh", "-c", "echo error: no licence; exit 7"]')
    base.remove()
    with pytest.raises(tritongen.Failed, match="status 7: error: no licence"):
        tritongen.validate(repository, image="tritongen-test/dying")


def test_an_image_that_cannot_be_pulled(docker_client, repository):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(tritongen.Unavailable, match="cannot be pulled"):
            tritongen.validate(repository, image=f"127.0.0.1:{closed.getsockname()[1]}/absent:1")


def test_no_daemon(repository, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with pytest.raises(tritongen.Unavailable, match="cannot be reached"):
        tritongen.validate(repository, server="docker")


def test_a_remote_daemon_gets_the_job_by_copy(docker_client, triton_image, zoo_model, tmp_path, monkeypatch, own_cache):
    mounts, ending = [], containers.ending
    monkeypatch.setattr(
        containers, "ending", lambda container: mounts.extend(container.attrs["Mounts"]) or ending(container)
    )
    monkeypatch.setenv("TRITONGEN_DOCKER_REMOTE", "1")
    options = {"backend": "tensorrt_rtx", "runner": "docker", "image": triton_image, "arch": "sm86", "name": "m"}
    results = tritongen.run(zoo_model("external_one_file"), tmp_path / "repo", **options)
    assert ([outcome.status for outcome in results.outcomes], mounts) == (["built", "not run"], [])
    assert "--tools-image" in results.validations[0].detail
    assert (tmp_path / "repo/m/1/model.sm86.plan").read_bytes()[:4] == b"vtrt"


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
