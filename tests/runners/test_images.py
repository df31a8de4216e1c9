"""Builds each Dockerfile on the local base image, with no network, and uses what was built.

The base image gains this environment's packages. Each dependency is then a wheel that only points at them, since
installing the real ones would take minutes for each image.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import standins
import zoo
from docker.errors import BuildError
from docker.types import Mount
from docker_daemon import BANNER, COMPAT, NGC_ENTRYPOINT
from filelock import FileLock
from packaging.requirements import Requirement
from support import DOWNLOADS, ROOT

import tritongen
from tritongen import containers
from tritongen.runners.docker import DockerRunner
from tritongen.runners.jobs import Job, execute
from tritongen.server.embedded import Runtimes, prepare
from tritongen.server.environment import server_python

pytestmark = [pytest.mark.infrastructure, pytest.mark.xdist_group("docker")]
PACKAGES = "/opt/packages"
PLAIN = "/opt/plain"
"""A Python with only pip, as in python:slim."""
GPUS = ["Tesla T4", "NVIDIA L4"]


def requirements(name, extras=()):
    found = map(Requirement, metadata.requires(name) or ())
    return [r for r in found if not r.marker or any(r.marker.evaluate({"extra": extra}) for extra in ("", *extras))]


def installed_files(wanted):
    """The files of these distributions and of all that they need."""
    files, seen = {}, set()
    while wanted:
        requirement = wanted.pop()
        if (key := (requirement.name, *requirement.extras)) not in seen:
            seen.add(key)
            wanted += requirements(requirement.name, requirement.extras)
            files |= {str(file): Path(file.locate()) for file in metadata.files(requirement.name)}
    return {name: path for name, path in files.items() if not name.startswith("..") and path.exists()}


def pointing_wheel(folder, name):
    stem = f"{name.replace('-', '_').replace('.', '_')}-{metadata.version(name)}"
    extras = "".join(f"Provides-Extra: {extra}\n" for extra in metadata.metadata(name).get_all("Provides-Extra", ()))
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.pth", PACKAGES)
        described = f"Metadata-Version: 2.1\nName: {name}\nVersion: {metadata.version(name)}\n{extras}"
        wheel.writestr(f"{stem}.dist-info/METADATA", described)
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")


def build_tools():
    """The real wheels of what builds and installs tritongen."""
    folder = DOWNLOADS / "build-tools"
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", f"{folder}.partial"]
            if subprocess.run([*download, "hatchling", "uv"]).returncode:
                pytest.skip("hatchling and uv cannot be downloaded")
            os.rename(f"{folder}.partial", folder)
    return folder


def derive(client, image, name, files=None, changes=()):
    """`files` maps places in the new image to paths on this machine."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for inside, path in (files or {}).items():
            archive.add(path, str(inside))
    container = client.containers.create(image, "sh")
    try:
        container.put_archive("/", packed.getvalue())
        container.commit(f"tritongen-test/{name}", changes=["CMD []", *changes])
    finally:
        container.remove()
    return f"tritongen-test/{name}"


def build(client, dockerfile, base, **arguments):
    options = {"buildargs": {"BASE": base, **arguments}, "network_mode": "none", "rm": True, "forcerm": True}
    name = f"tritongen-test/{dockerfile.lower()}"
    try:
        client.images.build(path=str(ROOT), dockerfile=f"docker/{dockerfile}", tag=name, **options)
    except BuildError as error:
        pytest.fail("".join(entry.get("stream", "") for entry in error.build_log) + str(error))
    return name


def run(client, image, command, folder):
    """As the commands at the top of the Dockerfiles do. Returns the exit status, stdout and stderr."""
    mounts = [Mount("/work", str(folder), type="bind")]
    with containers.created(client, image, command, mounts=mounts, network_mode="none", shm_size="1g") as container:
        container.start()
        status = container.wait(timeout=120)["StatusCode"]
        return status, container.logs(stderr=False).decode(), container.logs(stdout=False).decode()


@pytest.fixture(scope="module")
def base(dockerd, triton_image, tmp_path_factory):
    folder, python = tmp_path_factory.mktemp("base"), server_python()
    if python.executable != os.path.realpath(sys.executable):
        pytest.skip("needs a Python that the embedded server can use")
    environment = Path(prepare(Runtimes())[1]["PATH"].partition(":")[0]).parent
    wanted = [requirement for requirement in requirements("tritongen", ["rtx"]) if requirement.name != "uv"]
    (folder / "wheels").mkdir()
    for requirement in wanted:
        pointing_wheel(folder / "wheels", requirement.name)
    # The base image has TensorRT-RTX already.
    packages = installed_files([requirement for requirement in wanted if requirement.name != "tensorrt-rtx"])
    files = {f"{PACKAGES}/{name}": path for name, path in packages.items()}
    files |= {f"/wheels/{path.name}": path for path in [*build_tools().iterdir(), *(folder / "wheels").iterdir()]}
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "plain"], check=True)
    (folder / "plain/bin/python3").unlink()
    (folder / "plain/bin/python3").symlink_to(python.executable)
    files[PLAIN] = folder / "plain"
    for name, path in installed_files([Requirement("pip")]).items():
        files[f"/opt/pip/{name}"] = path
    (folder / "pip.pth").write_text("/opt/pip")
    for root in (environment, PLAIN):
        files[f"{root}/lib/python{python.version}/site-packages/pip.pth"] = folder / "pip.pth"
    # The embedded server's environment is where the CPU image would download it to.
    (folder / "environments").symlink_to(environment.parents[1])
    files["/var/cache/tritongen/environments"] = folder / "environments"
    offline = "ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels UV_OFFLINE=1 UV_FIND_LINKS=/wheels"
    search = f"ENV PATH=$PATH:{os.path.dirname(python.executable)}"  # uv passes over a virtual environment's Python.
    return derive(dockerd, triton_image, "with-packages", files, [offline, search])


@pytest.fixture(scope="module")
def tools(dockerd, base):
    return build(dockerd, "Dockerfile", base)


@pytest.fixture(scope="module")
def tools_with_driver(dockerd, tools, tmp_path_factory):
    """Its only driver is the one that NGC's entry point puts on the path."""
    return derive(dockerd, tools, "with-driver", {COMPAT: standins.driver(tmp_path_factory.mktemp("driver"))})


@pytest.fixture
def spec(tmp_path):
    """Its name, in the folder that a container works in."""
    source = zoo.write("plain_batch", tmp_path).relative_to(tmp_path)
    (tmp_path / "my spec.yaml").write_text(
        json.dumps({"models": {"m": {"source": str(source)}}, "bench": {"max_seconds": 0.2}})
    )
    return "my spec.yaml"


def gpus_in(doctor):
    return [name for name in GPUS if name in json.dumps(doctor["capabilities"])]


def test_every_dockerfile_is_built_here():
    assert {path.name for path in ROOT.glob("docker/Dockerfile*")} == {"Dockerfile", "Dockerfile.cpu", "Dockerfile.rtx"}


def test_the_tools_image_serves_with_its_triton_and_keeps_the_banner_off_stdout(docker_client, tools, spec, tmp_path):
    command = [
        "run",
        spec,
        "-o",
        "repo",
        "--server",
        "tritonserver",
        "--concurrency",
        "1",
        "--seconds=0.2",
        "--format",
        "json",
    ]
    status, output, log = run(docker_client, tools, command, tmp_path)
    assert (status, BANNER in log) == (0, True), output + log
    assert [validation["server"]["kind"] for validation in json.loads(output)["validations"]] == ["binary"]
    assert (tmp_path / "repo").is_dir()


def test_the_tools_image_runs_behind_ngcs_entry_point_if_it_holds_that(docker_client, tools_with_driver, tmp_path):
    (tmp_path / "unusable").touch()
    without = derive(docker_client, tools_with_driver, "without-ngc", {NGC_ENTRYPOINT: tmp_path / "unusable"})
    outputs = [
        run(docker_client, image, ["doctor", "--format", "json"], tmp_path) for image in (tools_with_driver, without)
    ]
    assert [gpus_in(json.loads(output)) for _, output, _ in outputs] == [GPUS, []]


def test_a_job_runs_behind_ngcs_entry_point_in_an_image_that_has_another(docker_client, tools_with_driver, tmp_path):
    changes = ['ENTRYPOINT ["/opt/tritongen/bin/tritongen"]']
    runner = DockerRunner(derive(docker_client, tools_with_driver, "for-jobs", changes=changes))
    response = execute(runner, Job("j", tmp_path / "job", {"action": "commands", "commands": [["doctor"]]}))
    assert gpus_in(response["outputs"]["doctor"]) == GPUS


def test_the_cpu_image_runs_a_model_with_no_network(docker_client, base, spec, tmp_path):
    slim = derive(
        docker_client, base, "slim", changes=[f"ENV PATH={PLAIN}/bin:/usr/bin:/bin LD_LIBRARY_PATH=", "ENTRYPOINT []"]
    )
    command = ["run", spec, "--concurrency", "1", "--seconds", "0.2", "--format", "json"]
    status, output, log = run(docker_client, build(docker_client, "Dockerfile.cpu", slim), command, tmp_path)
    assert status == 0, output + log
    assert [validation["server"]["kind"] for validation in json.loads(output)["validations"]] == ["embedded"]


def test_the_rtx_image_builds_a_plan_and_loads_its_backend(docker_client, base, zoo_model, tmp_path):
    image = build(docker_client, "Dockerfile.rtx", base, RTX=metadata.version("tensorrt-rtx"))
    options = {"backend": "tensorrt_rtx", "runner": "docker", "image": image, "arch": "sm86", "name": "m"}
    assert tritongen.build(zoo_model("plain_batch"), tmp_path / "repo", **options).builds[0].status == "built"
    # With no GPU, Triton would refuse a GPU instance before it imported the backend.
    config = tmp_path / "repo/m/config.pbtxt"
    config.write_text(config.read_text().replace("KIND_GPU", "KIND_CPU"))
    _, output, log = run(docker_client, image, ["tritonserver", "--model-repository=/work/repo"], tmp_path)
    assert "TensorRT backend supports only GPU device" in output + log, output + log
