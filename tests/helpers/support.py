"""What several test modules use."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock

from tritongen import pbtxt
from tritongen.files.cache import cache_dir

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "examples/digits"
TRITONGEN = [sys.executable, "-m", "tritongen"]
BRIEFLY = {"max_seconds": 0.2, "capacity": False}
"""The `bench` of a test that is not about speed."""
DOWNLOADS = cache_dir("test-downloads")
SHARED = {area: cache_dir(area) for area in ("environments", "pythons")}


def fresh_cache(folder):
    """Empty, but for the environments of the server and of each release, which take a download to make."""
    folder.mkdir(parents=True, exist_ok=True)
    for area, path in SHARED.items():
        (folder / area).symlink_to(path)
    return str(folder)


def downloaded(url, name):
    from tritongen.errors import TritongenError
    from tritongen.files.download import download

    with FileLock(DOWNLOADS / f"{name}.lock"):
        if not (DOWNLOADS / name).exists():
            try:
                download(url, DOWNLOADS / name)
            except TritongenError as error:
                pytest.skip(f"{name} cannot be downloaded: {error}")
    return DOWNLOADS / name


def checkout(project):
    """A clone of a GitHub project, whose files are not ours to ship."""
    folder = Path(os.environ.get("TRITONGEN_TEST_CHECKOUTS", "/nonexistent"), project.partition("/")[2])
    if not folder.is_dir():
        pytest.skip(f"TRITONGEN_TEST_CHECKOUTS does not name a folder with a clone of github.com/{project}")
    return folder


def rtx_python(version):
    home, uv = DOWNLOADS / f"rtx-{version}-{sys.version_info.minor}", [sys.executable, "-m", "uv", "-q"]
    with FileLock(f"{home}.lock"):
        subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, home], check=True)
        if subprocess.run([*uv, "pip", "install", "--python", home, f"tensorrt-rtx=={version}"]).returncode:
            pytest.skip(f"tensorrt-rtx {version} cannot be installed")
    return str(home / "bin/python")


def cli(*arguments, **options):
    return subprocess.run([*TRITONGEN, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options)


def cli_json(*arguments, **options):
    done = cli(*arguments, "--format", "json", **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, json.loads(done.stdout)


def config_of(folder):
    return pbtxt.parse((folder / "config.pbtxt").read_text())


def dims_of(config):
    return {tensor.name: list(tensor.dims) for tensor in [*config.input, *config.output]}


def codes(results, severity=None):
    return [finding.code for finding in results.findings if severity in (None, finding.severity)]


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def processes_with(text):
    """The ids of running processes whose command line holds `text`."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if str(text).encode() in path.read_bytes():
                found.append(int(path.parent.name))
        except OSError:
            continue
    return found


def heeding_ctrl_c():
    """As a `preexec_fn`: a shell's background job ignores SIGINT, and so would its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
