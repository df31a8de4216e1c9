"""Outputs as models give them."""

import numpy as np


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def half(array):
    return array.astype(np.float16).astype(np.float32)


HEAD = sigmoid(2 * normal(64, 50, 6)) * np.float32([640] * 4 + [1] * 2)
"""A detector's raw head: four coordinates in pixels, and two scores."""
