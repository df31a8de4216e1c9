"""On a GPU, with timm: the capacity on Triton's native TensorRT backend, its remedies, and `precision: auto`.

    python benchmarks/on_gpu_capacity.py FOLDER [PART...]    # sweep, remedies, instances, auto_classic, auto_rtx

The parts of the native stack come from the environment, as for `make test-native`. FOLDER keeps the models between
runs. The weights are not trained, so the accuracy budget is that of the outputs, and not of a task.
"""

import json
import sys
from pathlib import Path

import numpy as np
from harness import heading, report
from bench_capacity import against_a_sweep, time_to_a_figure
from native import builder, rtx_python, tritonserver
from perf_analyzer import perf_analyzer
from planted_limits import heavy_engine
from timm_models import export

import tritongen
from tritongen.targets.gpus import local_gpus

BATCH = 32
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def spec(folder, name, architecture="resnet50", **keys):
    source = folder / f"{architecture}.onnx"
    if not source.exists():
        export(architecture, source)
    for seed, samples in enumerate(("data", "calibration")):
        pixels = np.random.default_rng(seed).integers(0, 256, (BATCH, 3, 224, 224), np.uint8)
        np.savez(folder / f"{samples}.npz", image=pixels)
    model = {"source": source, "max_batch_size": BATCH, "preprocess": IMAGENET, "precision": "fp16"}
    model |= {"data": "data.npz", "calibration": "calibration.npz"} | keys
    if "backend" not in keys:
        model |= {"backend": "tensorrt", "builder": builder(timing_cache=folder / "timings")}
    path = folder / f"{name}.yaml"
    path.write_text(json.dumps({"output": name, "models": {"net": model}}, default=str))
    return path


def run(path, **options):
    results = tritongen.run(path, **{"server": tritonserver()} | options)
    assert results.passed, results.findings
    return results


def sweep(folder):
    tritongen.build(spec(folder, "plain"))
    tiny = heavy_engine(folder / "tiny.onnx", 1, 4)
    tritongen.build(tiny, folder / "plain", backend="tensorrt", builder=builder())
    program = perf_analyzer(folder)
    with tritongen.serve(folder / "plain", server=tritonserver()) as endpoint:
        for name in ("tiny", "net"):
            against_a_sweep(program, folder / "plain", name, endpoint, folder)
            time_to_a_figure(program, folder / "plain", name, endpoint, folder)


def remedies(folder):
    before = run(spec(folder, "plain"))
    today = max(measured.throughput for measured in before.measurements)
    print(f"Single images are limited by {before.capacity[0].single_row.limited_by}.")
    pixels = spec(folder, "pixels", tensor_types={"image": "uint8"})
    after = run(pixels)
    rate = after.capacity[0].single_row.throughput
    report("Single UINT8 images over gRPC, against FP32 at concurrency 8", rate / today, "x", at_least=3)
    (shared,) = run(pixels, bench={"shared_memory": "cuda"}).capacity
    alone = 1000 * BATCH / after.explanations[0].ms
    report("With CUDA shared memory, against the engine alone", shared.throughput / alone, "x", at_least=0.95)


def instances(folder):
    for count in (1, 2, 4):
        (found,) = run(spec(folder, "pixels", tensor_types={"image": "uint8"}, instances=count)).capacity
        report(f"Instances: {count}. Single images", found.single_row.throughput, "/s")
        report("  the best batch", found.throughput, "/s")


def chosen(results, expected):
    (choice,) = results.choices
    print(f"It chose {choice.precision}, and {expected} is expected:", *choice.lost, sep="\n  ")


def auto_classic(folder):
    chosen(run(spec(folder, "auto_classic", precision="auto")), "int8")


def auto_rtx(folder):
    keys = {"backend": "tensorrt_rtx", "precision": "auto", "builder": {"python": rtx_python()}}
    chosen(run(spec(folder, "auto_rtx", "vit_small_patch16_224", **keys), server="embedded"), "fp16")


heading(f"Capacity on {local_gpus()[0].name}")
PARTS = {part.__name__: part for part in (sweep, remedies, instances, auto_classic, auto_rtx)}
home = Path(sys.argv[1]).absolute()
home.mkdir(exist_ok=True)
for part in sys.argv[2:] or PARTS:
    PARTS[part](home)
