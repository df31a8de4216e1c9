"""On a GPU: the capacity on Triton's native TensorRT backend, and its remedies.

    python benchmarks/on_gpu_capacity.py FOLDER [PART...]

The parts are build, sweep, figure, remedies and instances; the four after `build` need it.
The native stack comes from the environment, as for `make test-native`. FOLDER holds ImageNet photos, as for
`on_gpu_precision.py`. A model that is not there yet is downloaded and exported, which needs timm.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import heading, report
from bench_capacity import against_a_sweep, time_to_a_figure
from native import builder, tritonserver
from perf_analyzer import perf_analyzer
from planted_limits import heavy_engine
from proven import shown
from timm_models import export_trained

import tritongen
from tritongen.targets.gpus import local_gpus

BATCH = 32
RESNET = "resnet50.tv_in1k"
PREPROCESS = {
    RESNET: {"resize": 256, "crop": 224, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
}
# Instances, and the batcher's delay in microseconds.
SCHEDULES = [(1, 0), (2, 0), (4, 0), (1, 500), (2, 500)]


def classic(folder):
    return {"backend": "tensorrt", "builder": builder(timing_cache=folder / "timings")}


def classifier(folder, name):
    source = folder / f"{name}.onnx"
    if not source.exists():
        export_trained(name, source)
    samples = {"data": "validation", "calibration": "calibration", "preprocess": PREPROCESS[name]}
    return {"source": source, "max_batch_size": BATCH, "quantization": {"repair": True}, **samples}


def models(folder):
    floats = classifier(folder, RESNET) | classic(folder) | {"precision": "fp16"}
    tiny = {"source": heavy_engine(folder / "tiny.onnx", 1, 4), **classic(folder)}
    return {"tiny": tiny, "floats": floats, "pixels": floats | {"tensor_types": {"image": "uint8"}}}


def spec(folder, repository, entries):
    path = folder / f"{repository}.yaml"
    path.write_text(json.dumps({"output": repository, "models": entries}, default=str))
    return path


def passed(results):
    assert shown(results).passed, results.findings
    return results


def build(folder):
    """Each model gets a repository of its own name."""

    def prove(name, model):
        passed(tritongen.build(spec(folder, name, {name: model})))
        passed(tritongen.validate(folder / name, server=tritonserver()))

    with ThreadPoolExecutor() as pool:
        for job in [pool.submit(prove, *entry) for entry in models(folder).items()]:
            job.result()


def beside_perf_analyzer(folder, compare, **options):
    program = perf_analyzer(folder)
    for name in ("floats", "tiny"):
        with tritongen.serve(folder / name, server=tritonserver()) as endpoint:
            compare(program, folder / name, name, endpoint, folder, **options)


def sweep(folder):
    beside_perf_analyzer(folder, against_a_sweep, turns=1)


def figure(folder):
    beside_perf_analyzer(folder, time_to_a_figure, count=3)


def remedies(folder):
    before, after = (passed(tritongen.bench(folder / name, server=tritonserver())) for name in ("floats", "pixels"))
    today, rate = before.measurements[-1].throughput, after.capacity[0].single_row.throughput
    report("Single UINT8 images over gRPC, against FP32 at concurrency 8", rate / today, "x", at_least=3)
    report("  against the capacity for single FP32 images", rate / before.capacity[0].single_row.throughput, "x")
    (shared,) = passed(
        tritongen.bench(folder / "pixels", server=tritonserver(), bench={"shared_memory": "cuda"})
    ).capacity
    (engine,) = tritongen.explain(folder / "pixels", builder=builder()).explanations
    alone = 1000 * BATCH / engine.ms
    report(f"With CUDA shared memory, against the engine's {alone:.0f}", shared.throughput / alone, "x", at_least=0.95)


def instances(folder):
    """Single rows at three loads, and then full batches."""
    variants = {
        f"{count}_{delay}": {
            "instances": count,
            "config": {"dynamic_batching": {"max_queue_delay_microseconds": delay}},
        }
        for count, delay in SCHEDULES
    }
    entries = {name: model | {"variants": variants} for name, model in models(folder).items()}
    built = tritongen.build(spec(folder, "schedules", entries))
    with tritongen.serve(folder / "schedules", server=tritonserver()) as endpoint:
        for model in built.models:
            for rows, loads in ((1, [1, 8, 64]), (model.max_batch_size, [8])):
                bench = {"batch_size": rows, "max_seconds": 1}
                options = {
                    "name": model.name,
                    "server": f"grpc://{endpoint.grpc}",
                    "concurrency": loads,
                    "bench": bench,
                }
                for taken in tritongen.bench(folder / "schedules", **options).measurements:
                    what = f"{model.name}: {taken.concurrency} requests of {rows}, p99 {taken.latency_ms.p99:.2f} ms"
                    report(what, taken.throughput, "/s")


if __name__ == "__main__":
    heading(f"Capacity on {local_gpus()[0].name}")
    PARTS = {part.__name__: part for part in (build, sweep, figure, remedies, instances)}
    for part in sys.argv[2:] or PARTS:
        PARTS[part](Path(sys.argv[1]).absolute())
