"""On a GPU, with classic TensorRT and timm: tritongen's ResNet-50 engines against plain trtexec's.

    python benchmarks/on_gpu_classic.py build FOLDER    # takes minutes
    python benchmarks/on_gpu_classic.py time FOLDER     # needs the GPU to itself

TRITONGEN_TEST_TRTEXEC names the trtexec. Each plain build starts from the timing cache of tritongen's FP16 or
implicit INT8 build. The two then choose their kernels from the same measurements, and differ in graph and flags alone.
"""

import os
import re
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from harness import heading, report
from timm_models import export

import tritongen
from tritongen.targets.gpus import local_gpus

TRTEXEC, BATCH = os.environ["TRITONGEN_TEST_TRTEXEC"], 32
LIBRARIES = ["cublas", "cublas_lt", "cudnn"]
OURS = {
    "implicit": {"precision": "int8", "quantization": {"mode": "implicit"}},
    "qdq": {"precision": "int8"},
    "fp16": {"precision": "fp16"},
}
PLAIN = {"fp16": ["--fp16"], "int8": ["--int8", "--fp16"]}
SHAPES = [f"--{end}Shapes=image:{rows}x3x224x224" for end, rows in (("min", 1), ("opt", BATCH), ("max", BATCH))]


def build_ours(folder, name):
    builder = {"trtexec": TRTEXEC, "disabled_tactic_sources": LIBRARIES, "timing_cache": folder / f"{name}-timings"}
    # The weights are not trained, so only the speed means anything.
    any_accuracy = {"max_drop": 1, "tolerance": {"max_error": 1e9, "min_cosine": -1, "max_channel_error": 1e9}}
    options = {
        "backend": "tensorrt",
        "builder": builder,
        "max_batch_size": BATCH,
        "calibration": folder / "samples.npz",
    }
    results = tritongen.build(folder / "resnet50.onnx", folder / name, **options, **any_accuracy, **OURS[name])
    assert results.passed, results.findings
    print(f"Built {name} in {results.builds[0].seconds:.0f} s", flush=True)


def build_plain(folder, name, ours):
    timings = folder / f"{name}.cache"
    timings.write_bytes(next(folder.glob(f"{ours}-timings/*.cache")).read_bytes())
    flags = [*PLAIN[name], *SHAPES, f"--timingCacheFile={timings}", "--duration=0"]
    flags.append(f"--tacticSources={','.join(f'-{library}' for library in LIBRARIES)}")
    files = [f"--onnx={folder}/resnet50.onnx", f"--saveEngine={folder}/plain_{name}.plan"]
    subprocess.run([TRTEXEC, *files, *flags], check=True, capture_output=True)


def build_pair(folder, ours, plain):
    build_ours(folder, ours)
    build_plain(folder, plain, ours)


def build(folder):
    folder.mkdir(exist_ok=True)
    if not (folder / "resnet50.onnx").exists():
        export("resnet50", folder / "resnet50.onnx")
    np.savez(folder / "samples.npz", image=np.random.default_rng(0).standard_normal((8, 3, 224, 224), np.float32))
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(build_pair, folder, *pair) for pair in (("implicit", "int8"), ("fp16", "fp16"))]
        build_ours(folder, "qdq")
    for job in jobs:
        job.result()


def milliseconds(plan):
    flags = [f"--loadEngine={plan}", f"--shapes=image:{BATCH}x3x224x224", "--noDataTransfers", "--duration=1"]
    log = subprocess.run([TRTEXEC, *flags], check=True, capture_output=True, text=True).stdout
    return float(re.search(r"GPU Compute Time: .*median = (\S+) ms", log)[1])


def time_all(folder, turns=3):
    plans = {name: plan for name in OURS for plan in folder.glob(f"{name}/*/1/*.plan")}
    plans |= {plan.stem: plan for plan in folder.glob("plain_*.plan")}
    taken = {name: [] for name in plans}
    for _ in range(turns):
        for name, plan in plans.items():
            taken[name].append(milliseconds(plan))
            print(f"  {name}: {taken[name][-1]:.4g} ms", flush=True)
    ms = {name: statistics.median(times) for name, times in taken.items()}
    report("FP16 against --fp16", ms["fp16"] / ms["plain_fp16"], "x", at_most=1.03)
    report("Implicit INT8 against --int8 --fp16", ms["implicit"] / ms["plain_int8"], "x", at_most=1.05)
    report("INT8 with Q/DQ against --int8 --fp16", ms["qdq"] / ms["plain_int8"], "x", at_most=1.05)


if __name__ == "__main__":
    heading(f"ResNet-50 at a batch of {BATCH}, on {local_gpus()[0].name}")
    {"build": build, "time": time_all}[sys.argv[1]](Path(sys.argv[2]).absolute())
