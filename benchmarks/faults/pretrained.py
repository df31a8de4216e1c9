"""Four pretrained models as tasks. They are exported on first use, in a separate environment that has torch.

TRITONGEN_FAULTS_PYTHON may name a Python that already has the packages. Otherwise uv installs them into the cache.
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from scores import entity_f1, expected_hit_rate, expected_reciprocal_rank, expected_top_1
from storage import cache_root, filled
from tasks import Task
from texts import PASSAGES_A_QUERY

PACKAGES = ["torch>=2.5", "transformers>=5", "onnx", "onnxruntime", "scikit-image", "scikit-learn"]
_EXPORTER = Path(__file__).with_name("export.py")


def torch_python():
    def install(folder):
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
        subprocess.run([*uv, "pip", "install", "--python", folder / "bin/python", *PACKAGES], check=True)

    return os.environ.get("TRITONGEN_FAULTS_PYTHON") or filled(cache_root() / "torch", install) / "bin/python"


def exported(name, script=_EXPORTER):
    """The cached folder that `python SCRIPT NAME FOLDER` fills, with a Python that has torch."""
    return filled(
        cache_root() / "exports" / name,
        lambda folder: subprocess.run([torch_python(), script, name, folder], check=True),
    )


def _task(name, score_against, faults_a_precision, *favoured, count=None):
    folder = exported(name)
    samples, calibration = (dict(np.load(folder / f"{part}.npz")) for part in ("samples", "calibration"))
    samples = {name: array[:count] for name, array in samples.items()}
    shapes = {name: f"1x1:8x{array.shape[1]}:8x64" for name, array in samples.items() if array.ndim == 2}
    score = score_against(np.load(folder / "truth.npy")[:count])
    options = {"shapes": shapes, "faults_a_precision": faults_a_precision, "favoured": favoured}
    return Task(name, folder / "model.onnx", samples, calibration, score, **options)


def resnet18():
    return _task("resnet18", expected_top_1, 2, "swapped colours", "weak shortcut", "stale calibration")


def minilm():
    return _task("minilm", expected_hit_rate, 2, "ignored mask", "wrong epsilon", "long texts cut short")


def reranker():
    score = partial(expected_reciprocal_rank, passages=PASSAGES_A_QUERY)
    return _task("reranker", score, 2, "ignored token types", "wrong attention scale", "wrong embedding rows")


def ner():
    return _task("ner", entity_f1, 1, "last positions unwritten", "long texts cut short", count=200)


TASKS = {function.__name__: function for function in (resnet18, minilm, reranker, ner)}
