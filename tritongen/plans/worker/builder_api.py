"""Builds a plan through TensorRT's Python API. Every difference between 8.6, 10, 11 and RTX is here."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

_DATATYPES = {"FLOAT": "FP32", "HALF": "FP16"}


class Refused(Exception):
    def __init__(self, message: str, node: str | None = None) -> None:
        super().__init__(message)
        self.node = node


def probe(request: dict[str, Any]) -> dict[str, Any]:
    trt = importlib.import_module(request["library"])
    offered = getattr(getattr(trt, "ComputeCapability", None), "__members__", ())
    archs = [name.lower() for name in offered if name.startswith("SM")]
    return {"version": trt.__version__, "file": trt.__file__, "archs": archs}


def build(request: dict[str, Any]) -> dict[str, Any]:
    trt = importlib.import_module(request["library"])
    errors: list[str] = []
    try:
        return {"version": trt.__version__, **_build(trt, _logger(trt, errors), request)}
    except Refused as refusal:
        return {"error": str(refusal) or next(iter(errors), "TensorRT gave no reason."), "node": refusal.node}


def _logger(trt: Any, errors: list[str]) -> Any:
    """Writes every level, since only the verbose one tells which layers got sparse kernels."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            level = "E" if int(severity) <= int(trt.ILogger.Severity.ERROR) else severity.name[0]
            if level == "E":
                errors.append(message)
            print(f"[TRT] [{level}] {message}".encode("ascii", "backslashreplace").decode(), flush=level != "V")

    return Logger()


def _build(trt: Any, logger: Any, request: dict[str, Any]) -> dict[str, Any]:
    builder = trt.Builder(logger)
    network = _parse(trt, builder, logger, request)
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if request["library"] == "tensorrt_rtx":
        target = "CURRENT" if request["needs_gpu"] else request["arch"].upper()
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, target), 0)
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    _add_profiles(builder, config, inputs, request["profiles"])
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise Refused("")
    Path("model.plan").write_bytes(plan)
    if request["needs_gpu"]:
        return _inspect(trt, logger, plan)
    return {role: {t.name: _datatype(t.dtype) for t in ts} for role, ts in [("inputs", inputs), ("outputs", outputs)]}


def _parse(trt: Any, builder: Any, logger: Any, request: dict[str, Any]) -> Any:
    kinds = trt.NetworkDefinitionCreationFlag
    network = builder.create_network(1 << int(kinds.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    # By path, so that external data is found beside the file.
    if not parser.parse_from_file("model/model.onnx"):
        if not parser.num_errors:
            raise Refused("")
        first = parser.get_error(0)
        name = first.node_name() if hasattr(first, "node_name") else ""  # 8.6 gives only the index.
        raise Refused(first.desc(), f"{first.node_operator()} node '{name}'" if name else f"node {first.node()}")
    return network


def _add_profiles(builder: Any, config: Any, inputs: list[Any], profiles: list[dict[str, Any]]) -> None:
    for tensor in inputs:
        if tensor.is_shape_tensor:
            raise Refused(f"The values of input '{tensor.name}' decide a shape; make it a constant at export.")
    dynamic = [tensor.name for tensor in inputs if -1 in tuple(tensor.shape)]
    for shapes in profiles if dynamic else []:
        profile = builder.create_optimization_profile()
        for name in dynamic:
            profile.set_shape(name, shapes[name]["min"], shapes[name]["opt"], shapes[name]["max"])
        config.add_optimization_profile(profile)


def _inspect(trt: Any, logger: Any, plan: Any) -> dict[str, Any]:
    """The engine has the last word on its tensors. Loading it takes a GPU."""
    runtime = trt.Runtime(logger)
    runtime.engine_host_code_allowed = True  # A version-compatible plan holds code; this one is ours.
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        raise Refused("")
    layers = engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)
    Path("layers.json").write_text(layers, encoding="utf-8")
    tensors: dict[str, Any] = {"inputs": {}, "outputs": {}}
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        role = "inputs" if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT else "outputs"
        tensors[role][name] = _datatype(engine.get_tensor_dtype(name))
    return tensors


def _datatype(dtype: Any) -> str:
    return _DATATYPES.get(dtype.name, str(dtype.name))
