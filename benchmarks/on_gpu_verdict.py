"""On a GPU: the time to the verdict, the engine's reported speed, and `precision: auto`, for an ImageNet classifier.

    python benchmarks/on_gpu_verdict.py MODEL.onnx PHOTOS [engine] [auto] [auto_beside] [OPTIONS]

It always starts with a plain `run`, to which the parts compare. `engine` and `auto_beside` need TensorRT-RTX, and a
model from `image` to `logits`. Each run starts with an empty cache, but for the server's environment and the plans.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from harness import heading, report, scratch

from tritongen.files.cache import cache_dir

PREPROCESS = {"resize": 256, "crop": 224, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
CONVERTING = ("Converting", "Measuring the ranges", "Simulating net in", "Trying ranges")
PLANS = cache_dir("plans")


class Run(NamedTuple):
    results: dict
    stages: Counter
    """Seconds from each line of progress to the next one, by the line's step."""
    repository: Path

    def seconds(self, *left_out):
        return sum(seconds for stage, seconds in self.stages.items() if not stage.startswith(("Setting up", *left_out)))


def run(given, folder, name, precision):
    model = {"source": str(given.model), "data": str(given.photos), "preprocess": PREPROCESS, "max_batch_size": 32}
    model |= {"backend": "tensorrt_rtx", "precision": precision}
    if given.calibration and precision in ("auto", "int8", "fp8"):
        model["calibration"] = str(given.calibration)
    spec = folder / f"{name}.yaml"
    spec.write_text(json.dumps({"models": {"net": model | given.keys}}))
    command = [sys.executable, "-m", "tritongen", "run", spec, "-o", folder / name, "--server", given.server]
    print(f"\n{name}: run in {precision}", flush=True)
    with scratch() as own, tempfile.TemporaryFile() as output:
        (own / "cache/plans").symlink_to(PLANS)
        started = time.monotonic()
        lines = [(started, "Starting tritongen")]
        with subprocess.Popen([*command, "--format=json"], stdout=output, stderr=subprocess.PIPE, text=True) as process:
            for line in process.stderr:
                lines.append((time.monotonic(), line.strip()))
                print(f"  {lines[-1][0] - started:6.1f} {line.rstrip()[:150]}", flush=True)
        lines.append((time.monotonic(), ""))
        output.seek(0)
        results = json.loads(output.read())
    gaps = [(end - start, line) for (start, line), (end, _) in itertools.pairwise(lines)]
    stages = Counter()
    for seconds, line in gaps:
        stages[line.partition(":")[0]] += seconds
    for stage, seconds in stages.items():
        if seconds >= 0.5:
            report(f"  {stage[:70]}", seconds, "s")
    report(f"The longest silence, after '{max(gaps)[1][:40]}'", max(gaps)[0], "s", at_most=5)
    print(f"Exit code {process.returncode}", *(f["message"] for f in results["findings"] if f["severity"] == "error"))
    return Run(results, stages, folder / name)


def bare_loop(plain):
    from bare_loop import BareLoop

    return BareLoop(next(plain.repository.glob("net/1/*.plan")))


def engine(given, folder, plain):
    from bare_loop import BATCH

    loop = bare_loop(plain)
    bare = 1000 * BATCH / sorted(loop.milliseconds() for _ in range(5))[2]
    reported = plain.results["capacity"][0]["ladder"][-1]["throughput"]
    report("A bare loop", bare, "/s")
    report("The engine, as reported", reported, "/s")
    report("Their difference", 100 * abs(reported / bare - 1), "%", at_most=10)


def chosen(given, folder, name):
    found = run(given, folder, name, "auto")
    for choice in found.results.get("choices", ()):
        print(f"It chose {choice['precision']} at {choice['throughput'] or 0:.0f}/s; {given.precision} is expected.")
        for loss in choice["lost"]:
            print(f"  {loss['precision']}: {loss['reason']}. {loss['detail'][:300]}", flush=True)
    return found


def auto(given, folder, plain):
    found = chosen(given, folder, "auto")
    report("`auto` against a plain run, plans aside", found.seconds("Building") / plain.seconds("Building"), "x")
    builds = ("Building", *CONVERTING)
    report("The same, conversions aside too", found.seconds(*builds) / plain.seconds(*builds), "x", at_most=2)


def auto_beside(given, folder, plain):
    """Another process has the GPU in bursts, whose share of the time swings between a fifth and all of it."""
    loop, is_over = bare_loop(plain), threading.Event()

    def work():
        while not is_over.is_set():
            busy_ms = 50 * loop.milliseconds(runs=50)
            is_over.wait(4 * busy_ms / 1000 * (time.monotonic() % 20 > 10))

    thread = threading.Thread(target=work)
    thread.start()
    try:
        chosen(given, folder, "auto_beside")
    finally:
        is_over.set()
        thread.join()


if __name__ == "__main__":
    PARTS = {part.__name__: part for part in (engine, auto, auto_beside)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=lambda text: Path(text).absolute())
    parser.add_argument("photos", type=lambda text: Path(text).absolute())
    parser.add_argument("parts", nargs="*", type=PARTS.__getitem__)
    parser.add_argument("--calibration", type=lambda text: Path(text).absolute(), help="photos, for INT8 and FP8")
    parser.add_argument("--precision", default="fp16", help="of the plain run, and the one that `auto` should choose")
    parser.add_argument("--server", default="embedded")
    parser.add_argument("--keys", type=json.loads, default={}, help="JSON: more keys for the model in the spec")
    arguments = parser.parse_args()
    heading(f"{arguments.model.name} on the photos in {arguments.photos.name}")
    with tempfile.TemporaryDirectory() as temporary:
        plain_run = run(arguments, Path(temporary), "plain", arguments.precision)
        report("The time to the verdict; the target is for ResNet-50 on RTX", plain_run.seconds(), "s", at_most=45)
        for part in arguments.parts:
            part(arguments, Path(temporary), plain_run)
