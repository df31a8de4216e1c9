"""Tiny models with seeded weights, for tests that plant a fault."""

import numpy as np
import onnx
from zoo import io, model, op


def weights(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def linear(path, matrix, **saving):
    tensors = [io("x", ["N", matrix.shape[0]])], [io("y", ["N", matrix.shape[1]])]
    onnx.save(model([op("MatMul", "x w", "y")], *tensors, {"w": matrix}), path, **saving)
    return path


def samples(path, **arrays):
    np.savez(path, **arrays)
    return path


def written(path, text):
    path.write_text(text)
    return path
