"""Answers questions about the ONNX Runtime of the Python that runs it. It never runs a model.

As a script, it reads requests until its input closes. A request is a line of JSON, followed by `size` bytes of model.
It runs in old environments, so it keeps to Python 3.8 and imports nothing of tritongen's.
"""

from __future__ import annotations

import json
import os
import sys
from typing import Any

import onnxruntime


def answer(request: dict[str, Any], content: bytes) -> dict[str, Any]:
    if request["action"] == "operators":
        bindings = onnxruntime.capi._pybind_state
        schemas = bindings.get_all_operator_schema() if hasattr(bindings, "get_all_operator_schema") else []
        return {"operators": [[schema.domain, schema.name, schema.since_version] for schema in schemas]}
    return _load(request.get("path") or content, request["level"])


def _load(model: str | bytes, level: str) -> dict[str, Any]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    try:
        session = onnxruntime.InferenceSession(
            model, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
        return {"outputs": {output.name: [_size(size) for size in output.shape] for output in session.get_outputs()}}
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        return {"error": str(error)}


def _size(size: object) -> int:
    return size if isinstance(size, int) and size >= 0 else -1


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What ONNX Runtime prints must not get between the replies.
    for line in sys.stdin.buffer:
        request = json.loads(line)
        print(json.dumps(answer(request, sys.stdin.buffer.read(request["size"]))), file=replies, flush=True)


if __name__ == "__main__":
    main()
