"""A model that INT8 harms."""

import numpy as np
from zoo import io, model, op


def outlier_model():
    """Six layers; the input of the fourth has one value, the same in every row, that dwarfs the rest."""
    rng, nodes, weights = np.random.default_rng(0), [], {"spike": np.float32([3000] + [0] * 31)}
    for index in range(6):
        source = "x" if index == 0 else f"h{index - 1}"
        weights[f"w{index}"] = np.linalg.qr(rng.standard_normal((32, 32)))[0].astype(np.float32)
        if index == 3:
            nodes.append(op("Add", f"{source} spike", "spiked"))
            source, weights["w3"][0] = "spiked", 0
        nodes.append(op("MatMul", f"{source} w{index}", "y" if index == 5 else f"h{index}"))
    return model(nodes, [io("x", ["N", 32])], [io("y", ["N", 32])], weights)
