"""Repositories as teams write them by hand, and what it means for a copy to be the same."""

import struct

import numpy as np
import zoo
from small_models import linear, weights
from support import config_of

import tritongen

TENSORS = """
input { name: "x" data_type: TYPE_FP32 dims: [4] }
output { name: "y" data_type: TYPE_FP32 dims: [3] }
"""
TUNED = """# Tuned by hand.
name: "scorer"
backend: "onnxruntime"
max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: [4] }
output { name: "y" data_type: TYPE_FP32 dims: [3] label_filename: "names.txt" }
version_policy { all {} }
dynamic_batching { preferred_batch_size: [2, 4] max_queue_delay_microseconds: 2000 }
instance_group { count: 2 kind: KIND_CPU }
model_warmup { name: "w" batch_size: 1 inputs { key: "x" value { data_type: TYPE_FP32 dims: 4 input_data_file: "x" } } }
"""
CHAIN = f"""platform: "ensemble" max_batch_size: 4 {TENSORS}
ensemble_scheduling {{ step {{ model_name: "scorer" model_version: 1
  input_map {{ key: "x" value: "x" }} output_map {{ key: "y" value: "y" }} }} }}
"""


def put(path, content=b""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def scorer(path, seed=0, **saving):
    return linear(put(path), weights(4, 3, seed=seed), **saving)


def plan(path):
    """Only the header, which is all that can be read of a plan without a GPU."""
    return put(path, struct.pack("<4sIQQ4B", b"ftrt", 0, 0, 28, 10, 11, 0, 33))


def tuned_repository(root):
    """Two versions of a tuned model, and an ensemble that is pinned to the older one."""
    put(root / "scorer/config.pbtxt", TUNED)
    put(root / "scorer/names.txt", "cat\ndog\nbird")
    put(root / "scorer/warmup/x", np.ones(4, np.float32).tobytes())
    scorer(root / "scorer/1/model.onnx", 1)
    scorer(root / "scorer/3/model.onnx", 3)
    put(root / "chain/config.pbtxt", CHAIN)
    put(root / "chain/1/.gitkeep")
    return root


def mixing_model(folder, config):
    put(folder / "1/model.onnx", zoo.CASES["rows_mixed"](None).SerializeToString())
    if config:
        put(folder / "config.pbtxt", config)


def files_of(root):
    """With links followed, and without tritongen's records."""
    found = {}
    for path in sorted(root.iterdir()):
        if path.is_dir():
            found |= {f"{path.name}/{name}": content for name, content in files_of(path).items()}
        elif path.is_file() and path.name != "tritongen.json":
            found[path.name] = path.read_bytes()
    return found


def taken_over(root):
    """Runs `init` and `build`, and returns their results and the new repository."""
    spec = root.with_name("spec.yaml")
    written = tritongen.init(root, spec, force=True)
    return written, tritongen.build(spec), root.with_name(f"{root.name}-built")


def configs_of(root):
    return {path.parent.name: config_of(path.parent) for path in root.glob("*/config.pbtxt")}
