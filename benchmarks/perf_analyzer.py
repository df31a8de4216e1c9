"""NVIDIA's load generator, as the peer of `bench`."""

import csv
import shutil
import subprocess
import sys
import time
import zipfile

from tritongen.files.cache import cache_dir


def perf_analyzer(folder):
    """The one on PATH. Otherwise, the last tritonclient wheel's, with two libraries from the Triton wheel."""
    if found := shutil.which("perf_analyzer"):
        return [found]
    options = ["-q", "--no-deps", "--only-binary=:all:", "--platform", "manylinux1_x86_64", "-d", folder]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, "tritonclient==2.51.0"], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        (folder / "perf_analyzer").write_bytes(wheel.read("tritonclient-2.51.0.data/data/bin/perf_analyzer"))
    (folder / "perf_analyzer").chmod(0o755)
    for name, pattern in {"libb64.so.0d": "libb64*", "libcudart.so.12": "libcudart*"}.items():
        (folder / name).symlink_to(
            next(cache_dir("environments").glob(f"*/env/lib/*/*/nvidia_pytriton.libs/{pattern}"))
        )
    return ["env", f"LD_LIBRARY_PATH={folder}", folder / "perf_analyzer"]


def one_figure(command, folder, concurrency, rows=1):
    """With windows of a second: the samples a second, or None if it did not settle, and the seconds that it took."""
    report, started = folder / "report.csv", time.perf_counter()
    report.unlink(missing_ok=True)
    load = ["-p", 1000, f"--concurrency-range={concurrency}", "-b", rows, "-f", report]
    subprocess.run([*map(str, [*command, *load])], capture_output=True)
    found = list(csv.DictReader(report.read_text().splitlines())) if report.exists() else []
    return float(found[0]["Inferences/Second"]) if found else None, time.perf_counter() - started
