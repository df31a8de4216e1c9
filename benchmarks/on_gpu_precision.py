"""On a GPU: pretrained ResNet-50 and ViT-Base in each precision, beside ModelOpt's graphs for them.

FOLDER holds ImageNet photos as `calibration/CLASS/*.jpg` and `validation/CLASS/*.jpg`, where CLASS is 0 to 999. The
exported models and ModelOpt's graphs are kept there. Making them needs transformers, nvidia-modelopt[onnx] and a
network, but no GPU: `--prepare` does only that. The rest needs TensorRT-RTX and torch.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tensorrt_rtx as trt
from harness import heading, report, scratch
from bare_loop import BATCH, BareLoop
from timm_models import to_onnx

from tritongen.data.images import read_image
from tritongen.records.checks import Preprocess
from tritongen.records.interface import Tensor
from tritongen.targets.gpus import local_gpus
from tritongen.targets.releases import numbers

MODELS = {
    "resnet-50": (
        "microsoft",
        {"resize": 256, "crop": 224, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
    ),
    "vit-base-patch16-224": ("google", {"resize": [224, 224], "mean": [0.5], "std": [0.5]}),
}
VARIANTS = ("fp32", "fp16", "bf16", "int8", "fp8", "modelopt-int8", "modelopt-fp8")


def export(folder, model):
    from transformers import AutoModelForImageClassification

    name = f"{MODELS[model][0]}/{model}"
    to_onnx(
        AutoModelForImageClassification.from_pretrained(name, attn_implementation="eager"), folder / f"{model}.onnx"
    )


def modelopt(folder, model, precision, temporary):
    """With its defaults, but for the calibration method, which is tritongen's, and what this TensorRT lacks."""
    steps, tensor = Preprocess(**MODELS[model][1]), Tensor(name="image", datatype="FP32", shape=(3, 224, 224))
    images = [read_image(path, steps, tensor) for path in sorted(folder.glob("calibration/*/*"))]
    np.savez(temporary / "images.npz", image=np.stack(images))
    options = {
        "onnx_path": shutil.copy(folder / f"{model}.onnx", temporary),  # It rewrites its input.
        "quantize_mode": precision,
        "calibration_data_path": temporary / "images.npz",
        "calibration_method": "max",
        "calibration_eps": "cpu",
        "output_path": temporary / f"{model}-modelopt-{precision}.onnx",
    }
    if precision == "int8" and numbers(trt.__version__) < (1, 7):
        options["op_types_to_exclude"] = "Conv"
    flags = [f"--{key}={value}" for key, value in options.items()]
    subprocess.run([sys.executable, "-m", "modelopt.onnx.quantization", *flags], check=True)
    shutil.move(options["output_path"], folder)


def prepare(folder, temporary):
    for model in MODELS:
        if not (folder / f"{model}.onnx").exists():
            export(folder, model)
        for precision in ("int8", "fp8"):
            if not (folder / f"{model}-modelopt-{precision}.onnx").exists():
                modelopt(folder, model, precision, temporary)


def tritongen_json(*arguments):
    command = [sys.executable, "-m", "tritongen", *map(str, arguments), "--format", "json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout, done.stderr[-2000:]
    return json.loads(done.stdout)


def accuracy(folder, model, variant, temporary):
    """Builds it, and scores it through Triton. No limit or budget is set, so that a poor result is still measured."""
    repository, is_ours = temporary / f"{model}-{variant}", "modelopt" not in variant
    spec = {
        "source": str(folder / (f"{model}.onnx" if is_ours else f"{model}-{variant}.onnx")),
        "max_batch_size": BATCH,
        "preprocess": MODELS[model][1],
        "tolerance": {"max_error": 100, "min_agreement": 0},
        "metrics": [{"kind": kind} for kind in ("top_k", "agreement", "cosine")],
        "warmup": False,
    } | ({"precision": variant, "calibration": str(folder / "calibration")} if is_ours else {})
    repository.with_suffix(".yaml").write_text(json.dumps({"backend": "tensorrt_rtx", "models": {"m": spec}}))
    results = tritongen_json("build", repository.with_suffix(".yaml"), "-o", repository)
    if not results["exit_code"]:
        given = ["--data", folder / "validation", "--reference", folder / f"{model}.onnx"]
        results = tritongen_json("validate", repository, *given, "--results", folder / "results")
    found = [
        "{name} {value:.4f}".format(**metric)
        + (" (lost {drop:.4f}, {0:.4f} to {1:.4f})".format(*metric["drop_interval"], **metric) if not index else "")
        for validation in results.get("validations", ())
        for index, metric in enumerate(validation["metrics"])
        if isinstance(metric["value"], float)
    ]
    found += [finding["message"][:300] for finding in results["findings"] if finding["severity"] == "error"]
    print(f"{model} {variant}: {'; '.join(found)}", flush=True)


def speed(model, temporary):
    plans = {variant: plan for variant in VARIANTS for plan in temporary.glob(f"{model}-{variant}/m/1/*.plan")}
    with ThreadPoolExecutor() as pool:
        loops = dict(zip(plans, pool.map(BareLoop, plans.values()), strict=True))
    turns = [{variant: loop.milliseconds() for variant, loop in loops.items()} for _ in range(5)]
    for variant in loops:
        report(f"{model} {variant}: a batch of {BATCH}", statistics.median(turn[variant] for turn in turns), "ms")
    for variant, loop in loops.items():
        print(f"{model} {variant}: ms in kernels {loop.kernels()}", flush=True)


def measure(folder, temporary):
    heading(f"{local_gpus()[0].name}, TensorRT-RTX {trt.__version__}")
    for variants in (VARIANTS[:1], VARIANTS[1:]):  # The first freezes the reference's answers for the others.
        with ThreadPoolExecutor(12) as pool:
            jobs = [
                pool.submit(accuracy, folder, model, variant, temporary) for model in MODELS for variant in variants
            ]
        for job in jobs:
            job.result()
    for model in MODELS:
        speed(model, temporary)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=lambda text: Path(text).absolute())
    parser.add_argument("--prepare", action="store_true")
    given = parser.parse_args()
    with scratch() as scratch_folder:
        prepare(given.folder, scratch_folder)
        if not given.prepare:
            measure(given.folder, scratch_folder)
