"""Damages a built model."""

import numpy as np
import onnx


def corrupt(path, factor=1.01):
    model = onnx.load(path)
    weight = max((t for t in model.graph.initializer if "embeddings" not in t.name), key=lambda t: len(t.raw_data))
    weight.raw_data = (np.frombuffer(weight.raw_data, np.float32) * np.float32(factor)).tobytes()
    onnx.save(model, path)
