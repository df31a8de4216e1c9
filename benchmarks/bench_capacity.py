"""The capacity beside a full perf_analyzer sweep, the limits that it names, and the time to one figure.

Name parts to run only those: sweep, limits, drift, figure, pixels. `on_gpu_capacity.py` has the parts that need a GPU.
"""

import json
import statistics
import subprocess
import sys
import time
from contextlib import nullcontext

from harness import TRITONGEN, heading, minilm, report, scratch
from perf_analyzer import one_figure, perf_analyzer
from planted_limits import heavy_engine, large_requests, slow_client, write_slow_step
from timed_model import write_timed

import tritongen
from tritongen.processes import spawn
from tritongen.repository.listing import list_models

TOKENS = {"input_ids": list(range(1000, 1032)), "attention_mask": [1] * 32, "token_type_ids": [0] * 32}
NEIGHBOUR = """
import random, time
while True:
    end = time.time() + random.uniform(1, 8)
    while time.time() < end:
        pass
    time.sleep(random.uniform(0, 8))
"""


def bench(repository, name, endpoint, *options):
    """The command's record, and its seconds."""
    command = [TRITONGEN, "bench", repository, "--name", name, "--server", f"grpc://{endpoint.grpc}", "--format=json"]
    started = time.perf_counter()
    done = subprocess.run([*map(str, [*command, *options])], capture_output=True, check=True)
    return json.loads(done.stdout), time.perf_counter() - started


def against_a_sweep(program, repository, name, endpoint, folder, data=(), turns=3):
    """It sweeps powers of two: up to a full batch in a request, and up to eight full batches in flight."""
    full = list_models(repository, [name])[0].config.max_batch_size
    theirs = [*program, "-m", name, "-i", "grpc", "-u", endpoint.grpc, *(f"--input-data={path}" for path in data)]
    ours = [bench(repository, name, endpoint, *(f"--data={path}" for path in data))]
    powers = [2**power for power in range((8 * full).bit_length())]
    loads = [(count, rows) for rows in powers for count in powers if rows <= full and count * rows <= 8 * full]
    swept = {load: one_figure(theirs, folder, *load) for load in loads}
    for (count, rows), (rate, taken) in swept.items():
        print(f"  {count} requests of {rows}: {f'{rate:.0f}/s' if rate else 'not settled'}, in {taken:.1f} s")
    best = max(swept, key=lambda load: swept[load][0] or 0)
    again = []
    for _ in range(turns):  # The machine drifts during a sweep, so its winner is also measured in turns with ours.
        again.append(one_figure(theirs, folder, *best)[0])
        ours.append(bench(repository, name, endpoint, *(f"--data={path}" for path in data)))
    rate = statistics.median(found["capacity"][0]["throughput"] for found, _ in ours)
    seconds = sum(taken for _, taken in swept.values())
    report(f"{name}: the best of {len(loads)} loads, {best[0]} requests of {best[1]}", swept[best][0], "/s")
    report("  our capacity, as a multiple", rate / swept[best][0], "x", at_least=0.9)
    if settled := list(filter(None, again)):
        report("  the same, against that load measured again in turns", rate / statistics.median(settled), "x")
    report(
        f"  our time, as a share of its {seconds:.0f} s", statistics.median(s for _, s in ours) / seconds, at_most=0.25
    )


def two_models(folder):
    tritongen.build([minilm(), heavy_engine(folder / "tiny.onnx", 1, 4)], folder / "repo", backend="onnxruntime")
    tokens = {"data": [{name: {"content": content, "shape": [32]} for name, content in TOKENS.items()}]}
    (folder / "tokens.json").write_text(json.dumps(tokens))
    return {"tiny": [], "minilm": [folder / "tokens.json"]}


def sweep(folder):
    program, models = perf_analyzer(folder), two_models(folder)
    with tritongen.serve(folder / "repo") as endpoint:
        for name, data in models.items():
            against_a_sweep(program, folder / "repo", name, endpoint, folder, data)


def time_to_a_figure(program, repository, name, endpoint, folder, data=(), count=9):
    theirs = [*program, "-m", name, "-i", "grpc", "-u", endpoint.grpc, *(f"--input-data={path}" for path in data)]
    options = ["--concurrency=8", *(f"--data={path}" for path in data)]
    turns = [(bench(repository, name, endpoint, *options), one_figure(theirs, folder, 8)) for _ in range(count)]
    seconds = statistics.median(taken for _, (_, taken) in turns)
    share = statistics.median(taken for (_, taken), _ in turns) / seconds
    ratios = [found["measurements"][0]["throughput"] / rate for (found, _), (rate, _) in turns if rate]
    report(f"{name}: our time to one figure, as a share of its {seconds:.1f} s", share, at_most=0.75)
    report(
        f"  our rate, as a multiple, in the {len(ratios)} turns that it settled",
        statistics.median(ratios),
        "x",
        at_least=1,
    )


def figure(folder):
    program, models = perf_analyzer(folder), two_models(folder)
    with tritongen.serve(folder / "repo") as endpoint:
        for name, data in models.items():
            time_to_a_figure(program, folder / "repo", name, endpoint, folder, data)


def limits(folder):
    """Each is judged on single rows, since a client that sends full batches has no queue to fill."""
    sources = [heavy_engine(folder / "engine.onnx", 200), large_requests(folder / "bytes.onnx")]
    tritongen.build([*sources, heavy_engine(folder / "client.onnx", 1, 4)], folder / "repo", backend="onnxruntime")
    write_slow_step(write_timed(folder / "repo/queue", 0.01))
    right = 0
    for name, planted in {
        "engine": "engine",
        "bytes": "bytes",
        "queue": "queue",
        "whole": "step",
        "client": "client",
    }.items():
        with slow_client() if planted == "client" else nullcontext():
            (capacity,) = tritongen.bench(folder / "repo", name=name).capacity
        right += capacity.single_row.limited_by == planted
        print(f"  planted {planted}: {capacity.single_row.limited_by}; with the best batch, {capacity.limited_by}")
    report("Planted limits that are named rightly, of 5", right, at_least=5)


def drift(folder, runs=24):
    """A neighbour takes a core for seconds at a time, so that some loads are measured on a slower machine."""
    tritongen.build(heavy_engine(folder / "engine.onnx", 200), folder / "repo", backend="onnxruntime")
    with spawn([sys.executable, "-c", NEIGHBOUR], folder / "neighbour.log"):
        named = [tritongen.bench(folder / "repo").capacity[0].single_row.limited_by for _ in range(runs)]
    report(f"Beside a neighbour, runs that name a planted engine, of {runs}", named.count("engine"))


def pixels(folder):
    """The gain that the bottleneck analysis expects of UINT8 pixels, and the gain that they bring."""
    source = large_requests(folder / "m.onnx")
    (before,) = tritongen.run(source, folder / "floats", backend="onnxruntime").capacity
    remedy = next(r for stage in before.single_row.ladder for r in stage.remedies if "uint8" in (r.spec or ""))
    (folder / "spec.yaml").write_text(f"models:\n  m:\n    source: m.onnx\n    preprocess: {{}}\n    {remedy.spec}\n")
    (after,) = tritongen.run(folder / "spec.yaml", folder / "pixels", backend="onnxruntime").capacity
    report("Single images as UINT8: the gain that was expected", remedy.gain, "x")
    report("  the gain that was measured", after.single_row.throughput / before.single_row.throughput, "x")


if __name__ == "__main__":
    heading("Capacity")
    PARTS = {"sweep": sweep, "limits": limits, "drift": drift, "figure": figure, "pixels": pixels}
    for part in sys.argv[1:] or PARTS:
        with scratch() as scratch_folder:
            PARTS[part](scratch_folder)
