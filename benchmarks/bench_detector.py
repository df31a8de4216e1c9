"""A real detector through `run`: DETR with NMS, and with TensorRT's plugin in its place. Planted faults must fail.

`bench_detector.py FOLDER` only writes the models, the photographs and their specs there, as for a run on a GPU.
"""

import json
import shutil
import subprocess
import sys
import zipfile
from itertools import permutations
from pathlib import Path

import detr
import numpy as np
import onnx
from harness import TRITONGEN, cost, downloaded, heading, report, scratch
from PIL import Image, ImageOps

from tritongen.data.images import read_image
from tritongen.graph.session import Session
from tritongen.records.checks import Preprocess

SUBJECTS = {"astronaut.png": 1, "camera.png": 1, "chelsea.png": 17, "coffee.png": 47, "motorcycle_left.png": 4}
"""Photographs that ship with scikit-image, each with the COCO class of what it shows."""
PREPROCESS = {"resize": [detr.SIDE] * 2, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
ENDINGS = {"nms": detr.with_nms, "plugin": detr.with_plugin}
FAULTS = {
    "an IoU threshold of 0.7 for 0.5": {"iou": 0.7},
    "an IoU threshold of 0.3 for 0.5": {"iou": 0.3},
    "centres read as corners": {"has_centres": 0},
    "classes shifted by one": {"class_shift": 1},
}


def write_photographs(folder):
    """Each alone and mirrored, and then in fours, so that an image has many objects."""
    options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--dest", folder]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, "scikit-image==0.26.0"], check=True)
    with zipfile.ZipFile(next(folder.glob("scikit_image-*.whl"))) as wheel:
        photographs = {name: Image.open(wheel.open(f"skimage/data/{name}")).convert("RGB") for name in SUBJECTS}
    (folder / "images").mkdir(exist_ok=True)
    for name, photograph in photographs.items():
        photograph.save(folder / "images" / name)
        ImageOps.mirror(photograph).save(folder / "images" / f"mirrored_{name}")
    for number, four in enumerate(list(permutations(photographs.values(), 4))[::5][:22]):
        mosaic = Image.new("RGB", (512, 512))
        for place, photograph in enumerate(four):
            mosaic.paste(photograph.resize((256, 256)), (place % 2 * 256, place // 2 * 256))
        mosaic.save(folder / "images" / f"mosaic_{number}.png")


def write_inputs(folder, weights):
    write_photographs(folder)
    for name, ending in ENDINGS.items():
        onnx.save(ending(weights), folder / f"{name}.onnx")
        model = {"source": f"{name}.onnx", "data": "images", "preprocess": PREPROCESS}
        (folder / f"{name}.yaml").write_text(json.dumps({"models": {"detr": model}}))


def check_subjects(folder):
    """The graph is written here, so this shows that it is the detector that was trained."""
    session = Session(folder / "plugin.onnx", "detr")
    images = [read_image(folder / "images" / name, Preprocess(**PREPROCESS), session.inputs[0]) for name in SUBJECTS]
    found = session.run({"images": np.stack(images)})
    sure = np.where(found["det_scores"] > 0.8, found["det_classes"], -1)
    hits = sum(subject in classes for subject, classes in zip(SUBJECTS.values(), sure, strict=True))
    report("Photographs whose subject is found", hits, at_least=len(SUBJECTS))


def validation(results):
    (record,) = results.glob("*.json")
    (found,) = json.loads(record.read_text())["validations"]
    shutil.rmtree(results)
    return found


def prove(folder, weights, name, precision):
    """ONNX Runtime serves the plugin as standard operators. A faulty model has the right one as its reference."""
    repository, results = folder / f"{name}-{precision}", folder / "results"
    options = ["--backend", "onnxruntime", "--fix-graph", "--precision", precision, "--results", results]
    taken = cost(TRITONGEN, "run", folder / f"{name}.yaml", "-o", repository, *options)
    report(f"{name}, {precision}: the whole run", taken.seconds, "s", at_most=180)
    report("  validations that passed", validation(results)["status"] == "passed", at_least=1)
    for fault, changes in FAULTS.items() if precision == "fp32" else ():
        onnx.save(ENDINGS[name](weights, **changes), folder / "faulty.onnx")
        faulty = ["-o", folder / "faulty", "--reference", folder / f"{name}.onnx"]
        spec = (folder / f"{name}.yaml").read_text()
        (folder / "faulty.yaml").write_text(spec.replace(f"{name}.onnx", "faulty.onnx"))
        cost(TRITONGEN, "run", folder / "faulty.yaml", *faulty, *options, "--time-budget", 30, status=1)
        print(f"  {fault}: {next(c['detail'] for c in validation(results)['checks'] if c['status'] == 'failed')}")


if __name__ == "__main__":
    published = detr.read_weights(downloaded(detr.WEIGHTS, "detr-resnet-50.safetensors"))
    if sys.argv[1:]:
        Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
        sys.exit(write_inputs(Path(sys.argv[1]), published))
    heading(f"DETR with ResNet-50 at {detr.SIDE} x {detr.SIDE}, on 32 images")
    for ending in ENDINGS:
        for precision in ("fp32", "fp16"):
            with scratch() as home:
                write_inputs(home, published)
                if (ending, precision) == ("nms", "fp32"):
                    check_subjects(home)
                prove(home, published, ending, precision)
