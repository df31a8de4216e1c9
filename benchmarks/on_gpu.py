"""On a GPU, with TensorRT-RTX and timm: each precision's accuracy and speed, the embedded backend, and `tune`.

The models have timm's architectures and seeded weights. Name parts to run only those: precision, backend, tuning.
"""

import itertools
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import tensorrt_rtx as trt
from harness import heading, report, scratch
from cuda.bindings import driver
from timm_models import export

import tritongen
from tritongen.server.backends.cuda_memory import Buffer, call, open_device
from tritongen.targets.gpus import local_gpus
from tritongen.targets.releases import numbers

BATCH = 32
MODELS = ("resnet50", "vit_small_patch16_224")
LOGGER = trt.Logger(trt.Logger.ERROR)


class BareLoop:
    """TensorRT with nothing around it."""

    def __init__(self, plan):
        open_device(0)
        self.runtime, self.stream = trt.Runtime(LOGGER), call(driver.cuStreamCreate, 1)
        self.engine = self.runtime.deserialize_cuda_engine(plan.read_bytes())
        settings = self.engine.create_runtime_config()
        settings.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self.context = self.engine.create_execution_context(settings)
        self.image = np.random.default_rng(0).standard_normal((BATCH, 3, 224, 224), np.float32)
        self.context.set_input_shape("image", self.image.shape)
        self.buffers = {name: Buffer(np.float32) for name in ("image", "logits")}
        for name, buffer in self.buffers.items():
            buffer.reserve(self.image.nbytes)
            self.context.set_tensor_address(name, buffer.device)
        self.milliseconds(copies=True)

    def milliseconds(self, copies=False, runs=30):
        started = time.perf_counter()
        for _ in range(runs):
            if copies:
                self.buffers["image"].upload([self.image], self.stream)
            assert self.context.execute_async_v3(int(self.stream))
            logits = self.buffers["logits"].download((BATCH, 1000), self.stream) if copies else None
            call(driver.cuStreamSynchronize, self.stream)
            if logits is not None:
                logits.copy()
        return (time.perf_counter() - started) * 1000 / runs


def tritongen_json(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "tritongen", *map(str, arguments), "--format", "json"], capture_output=True, text=True
    )
    assert done.stdout, done.stderr[-2000:]
    return json.loads(done.stdout)


def built(folder, model, label, source=None, **settings):
    """The plan, and its cosine against FP32 on unseen samples; or None and the reason."""
    repository = folder / f"{model}-{label}"
    spec = {
        "source": str(source or folder / f"{model}.onnx"),
        "max_batch_size": BATCH,
        "data": str(folder / "data.npz"),
    }
    spec |= {
        "calibration": str(folder / "calibration.npz"),
        "tolerance": {"max_error": 100},
        "warmup": False,
        **settings,
    }
    repository.with_suffix(".yaml").write_text(json.dumps({"backend": "tensorrt_rtx", "models": {"m": spec}}))
    results = tritongen_json("build", repository.with_suffix(".yaml"), "-o", repository)
    if not results["exit_code"]:
        results = tritongen_json("validate", repository, "--reference", folder / f"{model}.onnx")
    if results["exit_code"]:
        return None, results["findings"][-1]["message"][:300]
    return next(repository.glob("m/1/*.plan")), results["validations"][0]["metrics"][0]["value"]


def modelopt(folder, model, precision):
    source, target = folder / f"{model}-{precision}-copy.onnx", folder / f"{model}-{precision}-modelopt.onnx"
    source.write_bytes((folder / f"{model}.onnx").read_bytes())  # It rewrites its input.
    options = {"onnx_path": source, "quantize_mode": precision, "calibration_data_path": folder / "calibration.npz"}
    options |= {"calibration_method": "max", "calibration_eps": "cpu", "output_path": target}
    if precision == "int8" and numbers(trt.__version__) < (1, 7):
        options["op_types_to_exclude"] = "Conv"
    command = [
        sys.executable,
        "-m",
        "modelopt.onnx.quantization",
        *(f"--{key}={value}" for key, value in options.items()),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    return (
        built(folder, model, f"modelopt-{precision}", target) if target.exists() else (None, done.stderr.strip()[-300:])
    )


def precision(folder):
    jobs = {}
    with ThreadPoolExecutor(8) as pool:
        for model in MODELS:
            for kind in ("fp32", "fp16", "bf16", "int8", "fp8"):
                jobs[model, kind] = pool.submit(built, folder, model, kind, precision=kind)
            for kind in ("int8", "fp8"):
                jobs[model, f"{kind}, ModelOpt"] = pool.submit(modelopt, folder, model, kind)
        for kind, attention in (("int8", True), ("fp8", False)):
            options = {"precision": kind, "quantization": {"attention": attention}}
            jobs[MODELS[1], f"{kind}, attention: {attention}"] = pool.submit(
                built, folder, MODELS[1], f"{kind}-other", **options
            )
        for key, job in jobs.items():
            print(f"Tried {' '.join(key)}: {job.result()[1]}", file=sys.stderr, flush=True)
    loops = {}
    for key, job in jobs.items():
        with suppress(AssertionError, AttributeError, RuntimeError):
            loops[key] = BareLoop(job.result()[0])
    turns = [{key: loop.milliseconds() for key, loop in loops.items()} for _ in range(5)]
    for key, job in jobs.items():
        if key in loops:
            report(
                f"{' '.join(key)}: cosine {job.result()[1]:.6f}; a batch of {BATCH}",
                statistics.median(t[key] for t in turns),
                "ms",
            )
        else:
            print(f"{' '.join(key)}: not run: {job.result()[1]}")


def resnet(folder):
    model = {"source": "resnet50.onnx", "precision": "fp16", "max_batch_size": BATCH}
    model["variants"] = {"one": {}, "two": {"instances": 2}}
    (folder / "served.yaml").write_text(json.dumps({"backend": "tensorrt_rtx", "models": {"resnet": model}}))
    tritongen.build(folder / "served.yaml", folder / "served")
    return folder / "served"


def backend(folder):
    repository = resnet(folder)
    bare = BareLoop(next(repository.glob("*/1/*.plan")))
    with tritongen.serve(repository) as endpoint:
        for instances, memory in itertools.product(("one", "two"), ("system", "cuda")):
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
            report("ResNet-50 FP16, a bare loop with the host copies", rate, "/s")
            what = f"  the embedded server, instances: {instances}, {memory} shared memory"
            report(what, results.measurements[0].throughput / rate, "x", at_least=0.7)
            print(" ", results.measurements[0].server_ms)


def tuning(folder):
    results = tritongen.tune(resnet(folder), name="resnet_one", bench={"max_p99_ms": 20, "shared_memory": "system"})
    (found,) = results.tunings
    assert results.passed, results.findings
    report("ResNet-50 FP16, one image a request, p99 within 20 ms: the default config", found.current.throughput, "/s")
    report(f"  tuned: {found.best.setting}", found.best.throughput / found.current.throughput, "x")


if __name__ == "__main__":
    heading(f"{local_gpus()[0].name}, TensorRT-RTX {trt.__version__}")
    with scratch() as scratch_folder:
        for name in MODELS:
            export(name, scratch_folder / f"{name}.onnx")
        for seed, name in enumerate(("calibration", "data")):
            np.savez(
                scratch_folder / f"{name}.npz",
                image=np.random.default_rng(seed).standard_normal((16, 3, 224, 224), np.float32),
            )
        for part in sys.argv[1:] or ("precision", "backend", "tuning"):
            globals()[part](scratch_folder)
