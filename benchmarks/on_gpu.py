"""On a GPU, with TensorRT-RTX and timm: the embedded backend against a bare loop, and the gain from `tune`.

The models are ResNet-50 and six wide MatMuls, in FP16. Name a part to run only that: backend, tuning.
"""

import json
import sys

import numpy as np
import onnx
import tensorrt_rtx as trt
from harness import heading, report, scratch
from bare_loop import BATCH, BareLoop
from timm_models import export
from zoo import io, op
from zoo import model as model_of

import tritongen
from tritongen.targets.gpus import local_gpus


def resnet(folder):
    source = export("resnet50", folder / "resnet50.onnx")
    model = {"source": str(source), "precision": "fp16", "max_batch_size": BATCH}
    model["config"] = {"parameters": {"FORCE_CPU_ONLY_INPUT_TENSORS": {"string_value": "no"}}}
    model["variants"] = {"one": {}, "two": {"instances": 2}}
    (folder / "served.yaml").write_text(json.dumps({"backend": "tensorrt_rtx", "models": {"resnet": model}}))
    tritongen.build(folder / "served.yaml", folder / "served")
    return folder / "served"


def backend(folder):
    repository = resnet(folder)
    bare = BareLoop(next(repository.glob("*/1/*.plan")))
    report(f"A batch of {BATCH} on the GPU, with no copies", bare.milliseconds(), "ms")
    with tritongen.serve(repository) as endpoint:
        for instances, memory in (("one", "cuda"), ("one", "system"), ("two", "system")):
            before = bare.milliseconds(copies=True, runs=100)
            results = tritongen.bench(
                repository,
                name=f"resnet_{instances}",
                server=f"grpc://{endpoint.grpc}",
                concurrency=4,
                bench={"batch_size": BATCH, "shared_memory": memory, "max_seconds": 3},
            )
            rate = 2000 * BATCH / (before + bare.milliseconds(copies=True, runs=100))
            assert results.passed, results.findings
            report("A bare loop with the host copies", rate, "/s")
            what = f"  the embedded server, instances: {instances}, {memory} shared memory"
            report(what, results.measurements[0].throughput / rate, "x", at_least=0.7)
            print(" ", results.measurements[0].server_ms)


def tuning(folder):
    rng, nodes, weights = np.random.default_rng(0), [], {}
    for index in range(6):
        weights[f"w{index}"] = rng.standard_normal((1024, 1024), np.float32) / 23
        nodes += [op("MatMul", f"h{index} w{index}", f"m{index}"), op("Relu", f"m{index}", f"h{index + 1}")]
    ends = ([io(name, ["batch", 128, 1024])] for name in ("h0", "h6"))
    onnx.save(model_of(nodes, *ends, weights), folder / "model.onnx")
    repository = folder / "tuned"
    tritongen.build(folder / "model.onnx", repository, backend="tensorrt_rtx", precision="fp16", max_batch_size=BATCH)
    budget = {"max_p99_ms": 50, "shared_memory": "system"}
    results = tritongen.tune(repository, concurrency=64, bench=budget)
    (found,) = results.tunings
    assert results.passed, results.findings
    report("64 requests of one row in flight, p99 within 50 ms: the default config", found.current.throughput, "/s")
    report(f"  tuned: {found.best.setting}", found.best.throughput / found.current.throughput, "x")
    print(f"  {len(found.trials)} trials; p99 {found.current.p99_ms:.3g} and {found.best.p99_ms:.3g} ms")


if __name__ == "__main__":
    heading(f"{local_gpus()[0].name}, TensorRT-RTX {trt.__version__}")
    with scratch() as scratch_folder:
        for part in sys.argv[1:] or ("backend", "tuning"):
            {"backend": backend, "tuning": tuning}[part](scratch_folder)
