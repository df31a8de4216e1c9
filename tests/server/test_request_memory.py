"""The embedded TensorRT backend's way to a request's bytes, inside the real Triton."""

import shutil

import numpy as np
import pytest
import tritonclient.grpc as grpc
from support import ROOT

import tritongen

pytestmark = pytest.mark.server
CONFIG = """
backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: [-1] }
output { name: "y" data_type: TYPE_FP32 dims: [-1] }
output { name: "facts" data_type: TYPE_INT64 dims: [3] }
instance_group { kind: KIND_CPU }
"""
MODEL = """
import ctypes, resource
import numpy as np
import triton_python_backend_utils as pb_utils
from request_memory import Located, SharedPool, keep_freed_memory

class TritonPythonModel:
    def initialize(self, args):
        self.pinned = []
        self.pool = SharedPool(lambda start, size: self.pinned.append(range(start, start + size)))
        keep_freed_memory()

    def execute(self, requests):
        part = Located(requests[0].inputs()[0])
        self.pool.pin_around(part.address)
        inside = any(part.address in each and part.address + 4 * len(part) <= each.stop for each in self.pinned)
        facts = np.array([inside, len(self.pinned), resource.getrusage(resource.RUSAGE_SELF).ru_minflt])
        y = np.frombuffer(ctypes.string_at(part.address, 4 * len(part)), np.float32)[::1000].copy()
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", y), pb_utils.Tensor("facts", facts)])]
"""


def test_inputs_are_read_in_place_from_a_pool_that_is_pinned_once_for_each_size(tmp_path):
    version = tmp_path / "repo/m/1"
    version.mkdir(parents=True)
    (version.parent / "config.pbtxt").write_text(CONFIG)
    (version / "model.py").write_text(MODEL)
    shutil.copy(ROOT / "tritongen/server/backends/request_memory.py", version)
    facts = []
    with tritongen.serve(tmp_path / "repo", server="embedded") as endpoint:
        client = grpc.InferenceServerClient(endpoint.grpc)
        for seed, size in enumerate([10, 10, *[9_000_000] * 4]):
            x = np.random.default_rng(seed).random(size, np.float32)
            reply = client.infer("m", [grpc.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)])
            assert np.array_equal(reply.as_numpy("y"), x[::1000])
            facts.append(reply.as_numpy("facts").tolist())
    inside, pins, faults = zip(*facts, strict=True)
    assert all(inside)
    assert pins == (1, 1, 2, 2, 2, 2)
    assert faults[-1] - faults[-2] < 30
