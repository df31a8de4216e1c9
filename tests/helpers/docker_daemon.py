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
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import pytest

IMAGE = "tritongen-test/tritonserver:base"
BRIDGE = "tritongen0"


@pytest.fixture(scope="session")
def dockerd():
    from support import wait_for

    if os.geteuid() or not shutil.which("dockerd") or not shutil.which("ip"):
        pytest.skip("needs root, dockerd and iproute2")
    import docker

    folder = Path(tempfile.mkdtemp(prefix="dockerd-"))  # Short, since it holds sockets.
    (folder / "daemon.json").write_text("{}")
    subprocess.run(["ip", "link", "delete", BRIDGE], capture_output=True)
    subprocess.run(["ip", "link", "add", BRIDGE, "type", "bridge"], check=True)
    subprocess.run(["ip", "address", "add", "172.31.254.1/24", "dev", BRIDGE], check=True)
    places = {"data-root": "data", "exec-root": "exec", "pidfile": "pid", "config-file": "daemon.json"}
    command = ["dockerd", "-H", f"unix://{folder}/sock", f"--bridge={BRIDGE}"]
    command += [f"--{flag}={folder / name}" for flag, name in places.items()]
    command += ["--iptables=false", "--ip-forward=false", "--ip-masq=false"]
    with (folder / "log").open("w") as log:
        daemon = subprocess.Popen(command, stdout=log, stderr=log)

    def connected():
        assert daemon.poll() is None, (folder / "log").read_text()
        with suppress(docker.errors.DockerException):
            return docker.DockerClient(f"unix://{folder}/sock", timeout=300)

    try:
        client = wait_for(connected)
        client.url = f"unix://{folder}/sock"
        yield client
    finally:
        daemon.terminate()
        daemon.wait(60)
        subprocess.run(["ip", "link", "delete", BRIDGE])
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def docker_client(dockerd, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", dockerd.url)
    yield dockerd
    assert dockerd.containers.list(all=True) == [], "a container was left behind"


@pytest.fixture(scope="session")
def triton_image(dockerd, tmp_path_factory):
    from tritongen.server.embedded import Runtimes, prepare
    from tritongen.server.environment import server_python

    (server, backends, _), variables, _ = prepare(Runtimes())
    backends = Path(backends.partition("=")[2])
    python = server_python()
    environment = Path(variables["PATH"].partition(":")[0]).parent
    stdlib = Path(_ask(python.executable, "import os; print(os.path.dirname(os.__file__))"))
    rtx = sorted(Path(sysconfig.get_path("purelib")).glob("tensorrt_rtx*"))
    trees = {environment: environment, backends: backends, stdlib: stdlib}
    trees |= {path: environment / f"lib/python{python.version}/site-packages" / path.name for path in rtx}
    programs = [
        python.executable,
        python.library,
        *map(shutil.which, ["sh", "bash", "env", "cp", "mkdir", "rm", "sleep"]),
    ]
    loaded = [*programs, server, *backends.glob("python/*"), *stdlib.glob("lib-dynload/*.so")]
    loaded += [library for tree in [environment, *rtx] for library in tree.glob("**/*.so*")]
    archive = tmp_path_factory.mktemp("image") / "root.tar"
    with tarfile.open(archive, "w", dereference=True) as tar:
        skipped = {"site-packages", "dist-packages", "test", "idlelib", "__pycache__"}
        for tree, inside in trees.items():
            unwanted = skipped if tree == stdlib else {"lib64", "bin"} if tree == environment else set()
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
        script = f'#!/bin/sh\nexec {server} --backend-directory={backends} "$@"\n'
        _add(tar, "/opt/tritonserver/bin/tritonserver", script.encode(), mode=0o755)
    settings = [f"ENV PATH={environment}/bin:/opt/tritonserver/bin:/usr/bin:/bin"]
    settings.append(f"ENV LD_LIBRARY_PATH={variables['LD_LIBRARY_PATH']}")
    dockerd.api.import_image_from_file(str(archive), *IMAGE.split(":"), changes=settings)
    archive.unlink()
    return IMAGE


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
