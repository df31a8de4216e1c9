"""Models whose capacity has one known limit each."""

import time
from contextlib import contextmanager
from unittest import mock

import numpy as np
import onnx
from bundled import hand_written, python_model, tensors
from zoo import io, model, op

from tritongen.benchmarking.load.driver import Driver

ENSEMBLE = f"""platform: "ensemble"
max_batch_size: 8
{tensors("x", "y")}
ensemble_scheduling {{
  step {{ model_name: "prepare" model_version: -1 input_map {{ key: "x" value: "x" }}
    output_map {{ key: "y" value: "t" }} }}
  step {{ model_name: "finish" model_version: -1 input_map {{ key: "x" value: "t" }}
    output_map {{ key: "y" value: "y" }} }}
}}
"""


def heavy_engine(path, layers=40, width=512):
    names = ["x", *(f"h{index}" for index in range(layers - 1)), "y"]
    nodes = [op("MatMul", [names[index], "w"], [names[index + 1]]) for index in range(layers)]
    matrix = np.linalg.qr(np.random.default_rng(0).standard_normal((width, width)))[0].astype(np.float32)
    onnx.save(model(nodes, [io("x", ["N", width])], [io("y", ["N", width])], {"w": matrix}), path)
    return path


def large_requests(path, side=224):
    """It reads a few pixels of each image."""
    nodes = [op("Slice", "image starts ends axes", "corner"), op("Flatten", "corner", "y")]
    sizes = {"starts": np.array([0, 0]), "ends": np.array([2, 2]), "axes": np.array([2, 3])}
    onnx.save(model(nodes, [io("image", ["N", 3, side, side])], [io("y", ["N", 12])], sizes), path)
    return path


def write_slow_step(root):
    """The ensemble `whole`, whose step `prepare` takes 5 ms a row."""
    batching = "max_batch_size: 8\ndynamic_batching {}"
    python_model(root / "prepare", config=batching, expression="time.sleep(0.005 * len(a)) or a", imports="import time")
    python_model(root / "finish", config=batching)
    (hand_written(root / "whole", ENSEMBLE, {}) / "1").mkdir()
    return root


@contextmanager
def slow_client(seconds=0.002):
    """The load generator of this process computes for that long before each request."""
    send = Driver._send

    def slowly(self, due):
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            pass
        send(self, due)

    with mock.patch.object(Driver, "_send", slowly):
        yield
