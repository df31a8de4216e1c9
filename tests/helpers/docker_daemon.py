"""A real dockerd with a socket and a bridge of its own, and an image laid out as NGC's are.

The image holds this machine's Python and the embedded Triton, so nothing is pulled.
"""

import os
import re
import shutil
import subprocess
import sysconfig
import tarfile
import tempfile
import zipfile
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path

import pytest

IMAGE = "tritongen-test/tritonserver:base"
BRIDGE = "tritongen0"
BACKENDS = Path("/opt/tritonserver/backends")
NGC_ENTRYPOINT, BANNER = "/opt/nvidia/nvidia_entrypoint.sh", "== Triton Inference Server =="
COMPAT = "/usr/local/cuda/compat/lib.real"
NGC_SCRIPT = f'#!/bin/sh\necho "{BANNER}"\nexport LD_LIBRARY_PATH="{COMPAT}:$LD_LIBRARY_PATH"\nexec "$@"\n'.encode()
"""It does what NGC's entry point does: it prints a banner, puts a newer driver first, and runs its arguments."""
PIP_IMAGE = "tritongen-test/with-pip"
# The index is a folder of wheels, so that nothing is downloaded.
WITH_PIP = """
FROM {}
COPY . /opt/extra
ENV PYTHONPATH=/opt/extra/pip.zip PIP_NO_INDEX=1 PIP_FIND_LINKS=/opt/extra
"""


def needs_docker(*programs):
    if absent := [name for name in ("dockerd", "ip", *programs) if not shutil.which(name)] + ["root"] * bool(
        os.geteuid()
    ):
        pytest.skip(f"needs programs: {', '.join(absent)}")


@contextmanager
def short_folder():
    """Short, since it holds sockets. It is in memory, where layers are quick to write and to remove."""
    folder = Path(tempfile.mkdtemp(prefix="dockerd-"))
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "none", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder])
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def bridge(name, address):
    subprocess.run(["ip", "link", "delete", name], capture_output=True)
    subprocess.run(["ip", "link", "add", name, "type", "bridge"], check=True)
    try:
        subprocess.run(["ip", "address", "add", address, "dev", name], check=True)
        yield f"--bridge={name}"
    finally:
        subprocess.run(["ip", "link", "delete", name])


@contextmanager
def daemon(folder, command):
    """A client of the daemon that `command` starts. The client's `url` is the socket, and `pid` the daemon."""
    from support import wait_for

    import docker

    (folder / "daemon.json").write_text("{}")
    places = {"data-root": "data", "exec-root": "exec", "pidfile": "pid", "config-file": "daemon.json"}
    command = [*command, "-H", f"unix://{folder}/sock", *(f"--{flag}={folder / name}" for flag, name in places.items())]
    command += ["--iptables=false", "--ip-forward=false", "--ip-masq=false"]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)

    def connected():
        assert process.poll() is None, (folder / "log").read_text()
        with suppress(docker.errors.DockerException):
            return docker.DockerClient(f"unix://{folder}/sock", timeout=300)

    try:
        client = wait_for(connected)
        client.url, client.pid = f"unix://{folder}/sock", int((folder / "pid").read_text())
        yield client
    finally:
        process.terminate()
        process.wait(60)


@pytest.fixture(scope="session")
def dockerd():
    needs_docker()
    with (
        short_folder() as folder,
        bridge(BRIDGE, "172.31.254.1/24") as flag,
        daemon(folder, ["dockerd", flag]) as client,
    ):
        yield client


@pytest.fixture
def docker_client(dockerd, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", dockerd.url)
    yield dockerd
    assert dockerd.containers.list(all=True) == [], "a container was left behind"


@pytest.fixture(scope="session")
def triton_image(dockerd, import_image):
    return import_image(dockerd)


@pytest.fixture(scope="session")
def import_image(tmp_path_factory):
    """A function that gives the image to a daemon, and returns its name."""
    from tritongen.server.embedded import Runtimes, prepare
    from tritongen.server.environment import server_python

    (server, backends, _), variables, _ = prepare(Runtimes())
    backends = Path(backends.partition("=")[2])
    python = server_python()
    environment = Path(variables["PATH"].partition(":")[0]).parent
    stdlib = Path(_ask(python.executable, "import os; print(os.path.dirname(os.__file__))"))
    rtx = sorted(Path(sysconfig.get_path("purelib")).glob("tensorrt_rtx*"))
    trees = {environment: environment, backends: BACKENDS, stdlib: stdlib}
    trees |= {path: environment / f"lib/python{python.version}/site-packages" / path.name for path in rtx}
    programs = [
        python.executable,
        python.library,
        *map(shutil.which, ["sh", "bash", "env", "cp", "chmod", "mkdir", "rm", "sleep"]),
    ]
    loaded = [*programs, server, *backends.glob("python/*"), *stdlib.glob("lib-dynload/*.so")]
    loaded += [library for tree in [environment, *rtx] for library in tree.glob("**/*.so*")]
    archive = tmp_path_factory.mktemp("image") / "root.tar"
    with tarfile.open(archive, "w", dereference=True) as tar:
        skipped = {"site-packages", "dist-packages", "test", "idlelib", "__pycache__"}
        for tree, inside in trees.items():
            unwanted = skipped if tree == stdlib else {"lib64", "bin"} if tree == environment else set()
            unwanted = {"tensorrt_rtx"} if tree == backends else unwanted  # NGC's images lack it.
            for entry in (entry for entry in tree.iterdir() if entry.name not in unwanted):
                if not entry.name.startswith("config-3"):
                    tar.add(entry, str(inside / entry.name))
        for file in {*programs, *_libraries(loaded)}:
            if not any(Path(os.path.normpath(file)).is_relative_to(tree) for tree in trees):
                tar.add(file, os.path.normpath(file))
        tar.add(shutil.which("sh"), "/bin/sh")
        for name in ("python", "python3"):
            _add(tar, environment / "bin" / name, type=tarfile.SYMTYPE, linkname=python.executable)
        _add(tar, "/tmp", type=tarfile.DIRTYPE, mode=0o1777)
        script = f'#!/bin/sh\nexec {server} --backend-directory={BACKENDS} "$@"\n'
        _add(tar, "/opt/tritonserver/bin/tritonserver", script.encode(), mode=0o755)
        _add(tar, NGC_ENTRYPOINT, NGC_SCRIPT, mode=0o755)
    settings = [f"ENV PATH={environment}/bin:/opt/tritonserver/bin:/usr/bin:/bin", f'ENTRYPOINT ["{NGC_ENTRYPOINT}"]']
    settings.append(f"ENV LD_LIBRARY_PATH={variables['LD_LIBRARY_PATH'].replace(str(backends), str(BACKENDS))}")

    def give(client):
        client.api.import_image_from_file(str(archive), *IMAGE.split(":"), changes=settings)
        return IMAGE

    yield give
    archive.unlink()


def wheel(folder, name, file, code):
    with zipfile.ZipFile(folder / f"{name}-1.0-py3-none-any.whl", "w") as archive:
        archive.writestr(file, code)
        archive.writestr(f"{name}-1.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        archive.writestr(f"{name}-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{name}-1.0.dist-info/RECORD", "")


@pytest.fixture(scope="session")
def pip_image(dockerd, triton_image, tmp_path_factory):
    """The image with pip, and with the package `factor` in its index."""
    import pip

    folder = tmp_path_factory.mktemp("with-pip")
    (folder / "Dockerfile").write_text(WITH_PIP.format(triton_image))
    wheel(folder, "factor", "factor.py", "FACTOR = 3")
    with zipfile.ZipFile(folder / "pip.zip", "w") as archive:
        home = Path(pip.__file__).parent
        for path in (path for path in home.rglob("*") if path.suffix != ".pyc"):
            archive.write(path, path.relative_to(home.parent))
    dockerd.images.build(path=str(folder), tag=PIP_IMAGE, network_mode="none", forcerm=True)
    return PIP_IMAGE


def _ask(python, code):
    return subprocess.run([python, "-c", code], capture_output=True, text=True, check=True).stdout.strip()


def _libraries(files):
    listing = subprocess.run(["ldd", *map(str, files)], capture_output=True, text=True).stdout
    return set(re.findall(r"(/\S+) \(0x", listing))


def _add(tar, name, content=b"", **attributes):
    entry = tarfile.TarInfo(str(name).lstrip("/"))
    entry.size = len(content)
    for key, value in attributes.items():
        setattr(entry, key, value)
    tar.addfile(entry, BytesIO(content))
