"""Timing whole commands, and reporting each figure beside its target."""

import compileall
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tritongen.files.cache import cache_dir
from tritongen.files.download import download

ROOT = Path(__file__).parent.parent
TRITONGEN = Path(sys.executable).with_name("tritongen")
MINILM = "https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/main/"
MINILM_SHAPE = "input_ids=1x1:8x64:32x256"
_DOWNLOADS, _ENVIRONMENTS = cache_dir("test-downloads"), cache_dir("environments")

compileall.compile_dir(ROOT / "tritongen", quiet=1)  # As an installation would.
sys.path += [str(ROOT / "tests/helpers")]  # For the zoo and other small models.
sys.path.append(str(ROOT / "benchmarks/faults"))


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def downloaded(url, name):
    if not (_DOWNLOADS / name).exists():
        download(url, _DOWNLOADS / name)
    return _DOWNLOADS / name


def minilm(remote="onnx/model.onnx", name="minilm.onnx"):
    return downloaded(MINILM + remote, name)


@contextmanager
def scratch():
    """A folder, and a cache that holds only the embedded server's environment."""
    with tempfile.TemporaryDirectory() as name:
        cache = Path(name, "cache")
        cache.mkdir()
        (cache / "environments").symlink_to(_ENVIRONMENTS)
        previous, os.environ["TRITONGEN_CACHE"] = os.environ.get("TRITONGEN_CACHE", ""), str(cache)
        try:
            yield Path(name)
        finally:
            os.environ["TRITONGEN_CACHE"] = previous


def cost(*command, status=0):
    """Wall time, and the peak resident memory of the largest process."""
    with tempfile.TemporaryFile() as output, tempfile.NamedTemporaryFile("r") as peak:
        # Through a fresh, small parent: a child starts from the peak of the process that forked it.
        measure = (
            "import resource, subprocess, sys, time; t = time.perf_counter(); s = subprocess.call(sys.argv[2:]);"
            "print(time.perf_counter() - t, resource.getrusage(-1).ru_maxrss, file=open(sys.argv[1], 'w')); sys.exit(s)"
        )
        done = subprocess.run(
            [sys.executable, "-c", measure, peak.name, *map(str, command)], stdout=output, stderr=output
        )
        if done.returncode != status:
            output.seek(0)
            sys.exit(output.read().decode()[-3000:])
        seconds, kilobytes = map(float, peak.read().split())
    return Cost(seconds, kilobytes / 1000)


def median(costs):
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def report(what, value, unit="", at_most=None, at_least=None):
    verdict = ""
    if at_most is not None:
        verdict = f"(at most {at_most:g}: {'met' if value <= at_most else 'MISSED'})"
    if at_least is not None:
        verdict = f"(at least {at_least:g}: {'met' if value >= at_least else 'MISSED'})"
    print(f"{what:<72} {value:>10.5g} {unit:<6} {verdict}", flush=True)


def heading(title):
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next((line.partition(": ")[2] for line in lines if "model name" in line), platform.machine())
    print(f"\n{title}\n{len(os.sched_getaffinity(0))} cores of {processor}, Python {platform.python_version()}")
