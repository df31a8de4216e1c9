"""What publishing a 2 GB model sends to an object store: at first, again unchanged, and with only a new config."""

import json
import time
from pathlib import Path

import numpy as np
import onnx
from harness import heading, report, scratch
from object_store import object_store
from zoo import io, model, op

import tritongen
from tritongen.files.stores import FileStore

SIDE, LAYERS = 8192, 8


def large_model(folder):
    nodes = [op("MatMul", f"h{index} w{index}", f"h{index + 1}") for index in range(LAYERS)]
    graph = model(nodes, [io("h0", [1, SIDE])], [io(f"h{LAYERS}", [1, SIDE])])
    for index in range(LAYERS):
        (np.random.default_rng(index).random((SIDE, SIDE), np.float32) / SIDE).tofile(folder / f"w{index}")
        tensor = graph.graph.initializer.add(name=f"w{index}", dims=[SIDE, SIDE], data_type=onnx.TensorProto.FLOAT)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=f"w{index}")
    (folder / "large.onnx").write_bytes(graph.SerializeToString())
    return folder / "large.onnx"


def published(folder, **settings):
    """The megabytes sent, and the seconds taken."""
    spec = {"backend": "onnxruntime", "models": {"m": {"source": "large.onnx", **settings}}}
    (folder / "spec.yaml").write_text(json.dumps(spec))
    assert tritongen.build(folder / "spec.yaml", folder / "repo").passed
    sent, put = [], FileStore.put

    def counting(place, key, content):
        sent.append(content.stat().st_size if isinstance(content, Path) else len(content))
        put(place, key, content)

    FileStore.put, started = counting, time.monotonic()
    assert tritongen.publish(folder / "repo", "s3://store/live", unvalidated=True).passed
    FileStore.put = put
    return sum(sent) / 1e6, time.monotonic() - started


heading("Publishing")
with scratch() as scratch_folder, object_store(scratch_folder, "127.0.0.1"):
    large_model(scratch_folder)
    for what, changes, most in (("First", {}, None), ("Unchanged", {}, 0.01), ("New config", {"instances": 2}, 0.1)):
        megabytes, seconds = published(scratch_folder, **changes)
        report(f"{what}: sent", megabytes, "MB", at_most=most)
        report("  in", seconds, "s")
