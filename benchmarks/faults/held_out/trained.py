"""The six held-out models as tasks, each with the score that its users would decide by. `train.py` made them."""

import numpy as np
from tasks import Task

from . import generators
from .generators import MODELS, QUANTILES, WORDS

_CALIBRATION = 256


def _generated(name, generate, score_against, count=1000):
    samples, truth = generate(count, seed=1)
    return Task(name, MODELS / f"{name}.onnx", samples, generate(_CALIBRATION, seed=2)[0], score_against(truth))


def _pinball_skill(futures):
    """The share of the pinball loss that is saved, against a flat forecast at each shop's true mean."""
    levels = futures.mean((1, 2), keepdims=True)

    def loss(forecast):
        errors = futures[:, :, None] - forecast[..., None]
        return (errors * (np.array(QUANTILES)[:, None] - (errors < 0))).mean()

    flat = loss(levels)
    return lambda outputs: float(1 - loss(outputs[0]) / flat)


def _losses_prevented(chances):
    """The expected share of fraud losses that is saved. A review costs a fifth of a fraud, so it starts at 0.2."""
    return lambda outputs: float(((outputs[0] > 0.2) * (chances - 0.2)).sum() / chances.sum())


def _micro_f1(chances):
    """F1 from expected counts. A tag is given where its logit is positive."""
    return lambda outputs: float(2 * chances[outputs[0] > 0].sum() / ((outputs[0] > 0).sum() + chances.sum()))


def _pose_quality(truth):
    """COCO's keypoint similarity, with a spread of one pixel. A quarter of the score is for what the arm holds."""
    joints, holds = truth

    def score(outputs):
        similarity = np.exp(-np.square(outputs[0] - joints).sum(-1) / 2).mean()
        return float(0.75 * similarity + 0.25 * ((outputs[1] > 0.5) == holds).mean())

    return score


def _commands_obeyed(chances):
    """The expected share of words that are understood. Below a confidence of 0.5, asking again earns half."""

    def score(outputs):
        right = chances[np.arange(len(chances)), outputs[1][:, 0].clip(0, WORDS - 1)]
        return float(np.where(outputs[0][:, 0] >= 0.5, right, 0.5).mean())

    return score


def forecaster():
    return _generated("forecaster", generators.sales, _pinball_skill)


def fraud():
    return _generated("fraud", generators.payments, _losses_prevented, count=3000)


def tagger():
    return _generated("tagger", generators.tickets, _micro_f1)


def pose():
    return _generated("pose", generators.arms, _pose_quality)


def spotter():
    return _generated("spotter", generators.utterances, _commands_obeyed)


def denoiser():
    patches = np.load(MODELS / "patches.npz")
    samples, clean = generators.noisy(patches["unseen"], seed=1)
    noise = np.square(samples["input_1:0"] - clean).mean()

    def noise_removed(outputs):
        return float(1 - np.square(outputs[0] - clean).mean() / noise)

    calibration = generators.noisy(patches["seen"], seed=2)[0]
    return Task("denoiser", MODELS / "denoiser.onnx", samples, calibration, noise_removed)


TASKS = {function.__name__: function for function in (forecaster, fraud, tagger, pose, spotter, denoiser)}
