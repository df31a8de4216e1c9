"""Trains the held-out models, and writes them into models/. Run `python -m held_out.train` in benchmarks/faults.

Needs torch, onnx, onnxruntime and scikit-image. The denoiser's patches are cut from photographs that scikit-image
ships: "camera" by Lav Varshney (CC0), "coffee" by Rachel Michetti (CC0), "chelsea" by Stefan van der Walt (CC0) and
"astronaut" by NASA (public domain).
"""

import sys

import numpy as np
import torch
from skimage import data

from . import generators, networks
from .generators import MODELS, PATCH


def cut_patches(count, half):
    """Cuts distinct patches from the left (0) or the right (1) half of each photograph."""
    found = []
    for photograph in (data.camera(), data.coffee(), data.chelsea(), data.astronaut()):
        grey = np.array_split(np.atleast_3d(photograph).mean(2).round().astype(np.uint8), 2, axis=1)[half]
        found.append(np.lib.stride_tricks.sliding_window_view(grey, (PATCH, PATCH))[::8, ::8].reshape(-1, PATCH, PATCH))
    return np.random.RandomState(0).permutation(np.unique(np.concatenate(found), axis=0))[:count]


def photographs(count, seed):
    """Returns noisy patches to train on, and saves unseen ones for the task."""
    seen = cut_patches(count, half=0)
    np.savez_compressed(MODELS / "patches.npz", seen=seen[:128], unseen=cut_patches(1000, half=1))
    return generators.noisy(seen, seed)


RECIPES = {
    "forecaster": (networks.Forecaster, generators.sales, 16000, 64, 900),
    "fraud": (networks.Fraud, generators.payments, 200000, 512, 1200),
    "tagger": (networks.Tagger, generators.tickets, 20000, 48, 700),
    "pose": (networks.Pose, generators.arms, 3000, 24, 600),
    "spotter": (networks.Spotter, generators.utterances, 20000, 64, 700),
    "denoiser": (networks.Denoiser, photographs, 6000, 24, 900),
}
"""A model's network, its data, and the numbers of samples, of samples in a step and of steps."""


def train(name):
    torch.manual_seed(0)
    network, generate, count, rows_a_step, steps = RECIPES[name]
    model, (feed, truth) = network(), generate(count, seed=0)
    inputs = [torch.from_numpy(array) for array in feed.values()]
    truths = [torch.from_numpy(array) for array in (truth if isinstance(truth, tuple) else [truth])]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, steps)
    for rows in torch.randint(len(inputs[0]), (steps, rows_a_step)):
        optimizer.zero_grad()
        model.loss([array[rows] for array in inputs], *(array[rows] for array in truths)).backward()
        optimizer.step()
        schedule.step()
    axes = {tensor: {0: "batch"} for tensor in (*feed, *model.outputs)}
    options = {"input_names": list(feed), "output_names": list(model.outputs), "dynamic_axes": axes}
    example = tuple(array[:1] for array in inputs)
    torch.onnx.export(model.eval(), example, MODELS / f"{name}.onnx", opset_version=17, dynamo=False, **options)


if __name__ == "__main__":
    torch.set_num_threads(1)
    MODELS.mkdir(exist_ok=True)
    for name in sys.argv[1:] or RECIPES:
        train(name)
