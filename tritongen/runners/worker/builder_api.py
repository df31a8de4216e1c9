"""Builds a plan through TensorRT's Python API. Every difference between 8.5, 8.6, 10, 11 and RTX is here."""

from __future__ import annotations

import ctypes
import importlib
import zipfile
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
        # A build for another machine's GPU needs no driver, but TensorRT-RTX still logs that it found none.
        lines = [line for line in [*str(refusal).splitlines(), *errors] if line]
        said = [line for line in lines if request["needs_gpu"] or "catchCudaError" not in line]
        reason = next((line for line in said if not line.startswith("Invalid Node - ")), "TensorRT gave no reason.")
        return {"error": reason, "node": refusal.node}


def profile(request: dict[str, Any]) -> dict[str, Any]:
    trt = importlib.import_module(request["library"])
    errors: list[str] = []
    logger = _logger(trt, errors)
    _load_plugins(trt, logger, request)
    try:
        _runtime, engine = _open(trt, logger, Path("model.plan").read_bytes(), request)
    except Refused:
        return {"error": next(iter(errors), "TensorRT gave no reason.")}
    return {
        "version": trt.__version__,
        **importlib.import_module("profiler").time_engine(trt, engine, request["shapes"]),
    }


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """Write the bytes of each run's outputs into answers.zip."""
    trt = importlib.import_module(request["library"])
    errors: list[str] = []
    logger = _logger(trt, errors)
    _load_plugins(trt, logger, request)
    answers = []
    try:
        _runtime, engine = _open(trt, logger, Path("model.plan").read_bytes(), request)
        session = importlib.import_module("answering").Session(trt, engine)
        with zipfile.ZipFile("answers.zip", "w") as archive:
            for number, run in enumerate(request["runs"]):
                outputs = {}
                for index, (name, (shape, content)) in enumerate(session.run(run["inputs"], run["profile"]).items()):
                    file, datatype = f"{number}.{index}", _datatype(engine.get_tensor_dtype(name))
                    archive.writestr(file, content)
                    outputs[name] = {"file": file, "shape": shape, "datatype": datatype}
                answers.append(outputs)
    except (Refused, RuntimeError) as error:
        return {"error": " ".join([str(error), *errors[:1]]).strip() or "TensorRT gave no reason."}
    return {"answers": answers}


def _logger(trt: Any, errors: list[str]) -> Any:
    """Return a logger that prints every level, since only the verbose one tells which layers got sparse kernels."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            level = "E" if int(severity) <= int(trt.ILogger.Severity.ERROR) else severity.name[0]
            if level == "E":
                errors.append(message)
            print(f"[TRT] [{level}] {message}".encode("ascii", "backslashreplace").decode(), flush=level != "V")

    return Logger()


def _load_plugins(trt: Any, logger: Any, request: dict[str, Any]) -> None:
    for name in request["plugins"]:
        ctypes.CDLL(f"./{name}", ctypes.RTLD_GLOBAL)
    if request["library"] == "tensorrt":
        trt.init_libnvinfer_plugins(logger, "")


def _build(trt: Any, logger: Any, request: dict[str, Any]) -> dict[str, Any]:
    _load_plugins(trt, logger, request)
    builder = trt.Builder(logger)
    network, _parser = _parse(trt, builder, logger, request)  # The network's weights live in the parser.
    config = builder.create_builder_config()
    _set_options(trt, config, request)
    _set_precision(trt, config, network, request)
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    _add_profiles(builder, config, inputs, request)
    timings = Path("timing.cache")
    if request["timing_cache"]:
        cache = config.create_timing_cache(timings.read_bytes() if timings.exists() else b"")
        config.set_timing_cache(cache, False)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise Refused("")
    Path("model.plan").write_bytes(plan)
    if request["timing_cache"]:
        timings.write_bytes(config.get_timing_cache().serialize())
    if request["needs_gpu"]:
        return _inspect(trt, logger, plan, request)
    datatypes = {tensor.name: _datatype(tensor.dtype) for tensor in inputs + outputs}
    shapes = {tensor.name: list(tensor.shape) for tensor in inputs + outputs}
    return {"datatypes": datatypes, "bindings": list(datatypes), "shapes": shapes}


def _set_options(trt: Any, config: Any, request: dict[str, Any]) -> None:
    options = request["options"]
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if request["library"] == "tensorrt_rtx":
        target = "CURRENT" if request["needs_gpu"] else request["arch"].upper()
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, target), 0)
    if "workspace_mb" in options:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options["workspace_mb"] << 20)
    if "optimization_level" in options:
        config.builder_optimization_level = options["optimization_level"]
    if not options.get("tf32", True):
        config.clear_flag(trt.BuilderFlag.TF32)
    for source in options.get("disabled_tactic_sources", ()):
        if source.upper() in getattr(getattr(trt, "TacticSource", None), "__members__", ()):
            config.set_tactic_sources(
                config.get_tactic_sources() & ~(1 << int(getattr(trt.TacticSource, source.upper())))
            )
    if "hardware_compatibility" in options:
        level = options["hardware_compatibility"].upper()
        config.hardware_compatibility_level = getattr(trt.HardwareCompatibilityLevel, level)
    if "dla_core" in options:
        config.default_device_type = trt.DeviceType.DLA
        config.DLA_core = options["dla_core"]
    switches = {"sparsity": "SPARSE_WEIGHTS", "version_compatible": "VERSION_COMPATIBLE", "dla_core": "GPU_FALLBACK"}
    for flag in [*(flag for key, flag in switches.items() if key in options), *options.get("flags", ())]:
        if flag not in trt.BuilderFlag.__members__:
            raise Refused(f"{flag} is not a BuilderFlag of {trt.__version__}: {', '.join(trt.BuilderFlag.__members__)}")
        config.set_flag(getattr(trt.BuilderFlag, flag))


def _set_precision(trt: Any, config: Any, network: Any, request: dict[str, Any]) -> None:
    """Set the precision by flags. Only a weakly typed network has any, and 11 and RTX have no such networks."""
    for flag in request["precision_flags"]:
        config.set_flag(getattr(trt.BuilderFlag, flag))
    output_types = request.get("output_types", {})
    if request["fp32_layers"] or output_types:
        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
        for layer in map(network.get_layer, range(network.num_layers)):
            if layer.name in request["fp32_layers"]:
                layer.precision = trt.float32
            for index, kind in enumerate(output_types.get(layer.name, ())):
                layer.set_output_type(index, trt.int32 if kind == "int32" else trt.float32)
    if request["calibration"]:
        config.int8_calibrator = _calibrator(trt, Path(request["calibration"]).read_bytes())


def _calibrator(trt: Any, cache: bytes) -> Any:
    """Return a calibrator that gives TensorRT the cache and never any data, so that it calibrates on nothing else."""
    # TensorRT ignores a cache whose first line names another algorithm than the calibrator's.
    kinds = {"MinMaxCalibration": trt.IInt8MinMaxCalibrator, "EntropyCalibration": trt.IInt8EntropyCalibrator}
    base: Any = kinds.get(cache.split()[0].decode().rpartition("-")[2], trt.IInt8EntropyCalibrator2)

    class Calibrator(base):  # type: ignore[misc]
        def get_batch_size(self) -> int:
            return 1

        def get_batch(self, names: list[str]) -> None:
            return None

        def read_calibration_cache(self) -> bytes:
            return cache

        def write_calibration_cache(self, written: bytes) -> None:
            return None

    return Calibrator()


def _parse(trt: Any, builder: Any, logger: Any, request: dict[str, Any]) -> tuple[Any, Any]:
    kinds, is_8 = trt.NetworkDefinitionCreationFlag, trt.__version__.startswith("8.")
    kind = None
    if is_8:
        kind = kinds.EXPLICIT_BATCH
    elif request["strongly_typed"]:
        kind = kinds.STRONGLY_TYPED
    network = builder.create_network(0 if kind is None else 1 << int(kind))
    parser = trt.OnnxParser(network, logger)
    if is_8 and {"version_compatible", "hardware_compatibility"} & set(request["options"]):
        parser.set_flag(trt.OnnxParserFlag.NATIVE_INSTANCENORM)  # Its plugin is not portable; 10 does this itself.
    # By path, so that external data is found beside the file.
    if not parser.parse_from_file("model/model.onnx"):
        if not parser.num_errors:
            raise Refused("")
        first = parser.get_error(0)
        name = first.node_name() if hasattr(first, "node_name") else ""  # 8.x names the node only in its log.
        raise Refused(first.desc(), f"{first.node_operator()} node '{name}'" if name else None)
    return network, parser


def _add_profiles(builder: Any, config: Any, inputs: list[Any], request: dict[str, Any]) -> None:
    for tensor in inputs:
        if tensor.is_shape_tensor and tensor.name not in request["shape_tensors"]:
            raise Refused(f"The values of input '{tensor.name}' decide a shape; make it a constant at export.")
    ranged = [tensor for tensor in inputs if tensor.is_shape_tensor or -1 in tuple(tensor.shape)]
    for ranges in request["profiles"] if ranged else []:
        profile = builder.create_optimization_profile()
        for tensor in ranged:
            set_range = profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape
            set_range(tensor.name, *(ranges[tensor.name][end] for end in ("min", "opt", "max")))
        config.add_optimization_profile(profile)


def _inspect(trt: Any, logger: Any, plan: Any, request: dict[str, Any]) -> dict[str, Any]:
    """Return the plan's tensors as the loaded engine reports them, which may differ from the network's. Needs a GPU."""
    _runtime, engine = _open(trt, logger, plan, request)
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    shapes = {name: list(engine.get_tensor_shape(name)) for name in names}
    ranges = [
        {
            name: [list(end) for end in engine.get_tensor_profile_shape(name, index)]
            for name in asked
            if -1 in shapes.get(name, ())
        }
        for index, asked in enumerate(request["profiles"])
    ]
    datatypes = {name: _datatype(engine.get_tensor_dtype(name)) for name in names}
    return {"datatypes": datatypes, "bindings": names, "shapes": shapes, "ranges": ranges}


def _open(trt: Any, logger: Any, plan: Any, request: dict[str, Any]) -> tuple[Any, Any]:
    """Load a plan and write layers.json. Return the runtime, which must outlive the engine, and the engine."""
    runtime = trt.Runtime(logger)
    if hasattr(runtime, "engine_host_code_allowed"):  # A version-compatible plan holds code. 8.5 has no such plans.
        runtime.engine_host_code_allowed = True
    if "dla_core" in request["options"]:
        runtime.DLA_core = request["options"]["dla_core"]
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        raise Refused("")
    layers = engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)
    Path("layers.json").write_text(layers, encoding="utf-8")
    return runtime, engine


def _datatype(dtype: Any) -> str:
    return _DATATYPES.get(dtype.name, str(dtype.name))
