"""Daemons whose containers have users of their own: one that remaps users, and a rootless one."""

import grp
import os
import pwd
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import zoo
from docker_daemon import bridge, daemon, needs_docker, short_folder
from support import TRITONGEN

pytestmark = [pytest.mark.infrastructure, pytest.mark.xdist_group("docker")]
USER = pwd.getpwnam("nobody")
GROUP = grp.getgrgid(USER.pw_gid).gr_name
AS_USER = ["setpriv", f"--reuid={USER.pw_uid}", f"--regid={USER.pw_gid}", "--clear-groups"]
RTX = ["--backend", "tensorrt_rtx", "--runner", "docker", "--arch", "sm86"]


def with_spare_ids(folder):
    """Starts a command where USER has a range of ids to hand out. This machine's own lists stay as they are."""
    (folder / "ids").write_text("".join(f"{name}:500000:65536\n" for name in {USER.pw_name, GROUP}))
    script = f'mount --bind {folder}/ids /etc/subuid && mount --bind {folder}/ids /etc/subgid && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "sh"]


@contextmanager
def remapping(folder):
    """A daemon, and how its caller starts a command."""
    needs_docker("unshare", "docker")
    command = [*with_spare_ids(folder), "dockerd", f"--userns-remap={USER.pw_name}:{GROUP}"]
    with bridge("tritongen2", "172.31.252.1/24") as flag, daemon(folder, [*command, flag]) as client:
        yield client, []


@contextmanager
def rootless(folder):
    """Its caller is the user that runs it, who joins its network and may read this Python wherever that lies."""
    needs_docker("unshare", "nsenter", "setpriv", "rootlesskit", "newuidmap", "docker-proxy")
    os.chown(folder, USER.pw_uid, USER.pw_gid)
    script = 'rm -f /run/docker /run/containerd /run/xtables.lock; ip link set lo up && exec "$@"'
    command = [*with_spare_ids(folder), *AS_USER, "env", f"HOME={folder}", f"XDG_RUNTIME_DIR={folder}"]
    command += ["rootlesskit", f"--state-dir={folder}/kit", "--copy-up=/etc", "--copy-up=/run"]
    command += ["unshare", "--net", "sh", "-c", script, "sh", "dockerd"]
    command.append(f"--userland-proxy-path={shutil.which('docker-proxy')}")
    with daemon(folder, command) as client:
        reading = [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]
        yield (
            client,
            ["nsenter", f"--net=/proc/{client.pid}/ns/net", *AS_USER, "--securebits=+no_setuid_fixup", *reading],
        )


@pytest.fixture(scope="module", params=[remapping, rootless], ids=lambda start: start.__name__)
def host(request, import_image):
    with short_folder() as folder, request.param(folder) as (client, prefix):
        client.image, client.folder, client.as_caller = import_image(client), folder, prefix
        yield client


@pytest.fixture
def home(host):
    """A folder of the caller's, which nobody else may enter."""
    folder = Path(tempfile.mkdtemp(dir=host.folder))
    owner = host.folder.stat()
    os.chown(folder, owner.st_uid, owner.st_gid)
    yield folder
    assert host.containers.list(all=True) == [], "a container was left behind"


def as_caller(host, home, command):
    variables = {"DOCKER_HOST": host.url, "TRITONGEN_CACHE": str(home / "cache"), "HOME": str(home)}
    done = subprocess.run(
        [*host.as_caller, *map(str, command)],
        cwd=home,
        env=os.environ | variables,
        umask=0o077,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_plan_is_built_and_is_the_callers(host, home):
    source = zoo.write("external_one_file", home / "zoo")
    as_caller(host, home, [*TRITONGEN, "build", source, "-o", "repo", "--name", "m", *RTX, "--image", host.image])
    assert (home / "repo/m/1/model.sm86.plan").read_bytes()[:4] == b"vtrt"
    assert {path.stat().st_uid for path in (home / "cache").rglob("*")} == {home.stat().st_uid}


def test_the_command_that_repeats_a_job_can_write_its_folder(host, home):
    script = """
import pathlib, sys
from tritongen.runners.docker import DockerRunner
from tritongen.runners.jobs import Job, execute
runner, job = DockerRunner(sys.argv[1]), Job("j", pathlib.Path("job"), {"action": "describe"})
execute(runner, job)
(job.folder / "response.json").unlink()
print(runner.command(job))
"""
    as_caller(host, home, shlex.split(as_caller(host, home, [sys.executable, "-c", script, host.image])))
    assert (home / "job/response.json").stat().st_uid == home.stat().st_uid


def test_the_server_reads_a_private_repository_and_shared_memory(host, home):
    script = """
import sys, tritongen
options = {"server": "docker", "image": sys.argv[1]}
tritongen.build(sys.argv[2], "repo")
with tritongen.serve("repo", **options):
    pass
shared = {"shared_memory": "system", "max_seconds": 0.2}
(measured,) = tritongen.bench("repo", bench=shared, concurrency=1, **options).measurements
print(measured.throughput)
"""
    source = zoo.write("plain_batch", home / "zoo")
    assert float(as_caller(host, home, [sys.executable, "-c", script, host.image, source])) > 0
