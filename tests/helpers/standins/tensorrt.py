"""Stands in for the `tensorrt` module, on top of NVIDIA's real bindings.

The bindings are real but their libraries are empty, so enums and callback classes are the real ones, and every
other object is a fake that admits only the attributes, and the numbers of arguments, of its real class.
"""

import ctypes
import json
import os
import re
import struct

import numpy as np
import onnx
import onnxruntime
import tensorrt_bindings as real
import wrong_plans
from tensorrt_bindings import *  # noqa: F403

__version__ = real.__version__
CALLS = []


class Fake:
    def __init__(self, kind, **answers):
        self.__dict__.update(_kind=getattr(real, kind), _answers=answers)

    def __getattr__(self, name):
        member, answer = getattr(self._kind, name), self._answers.get(name)
        if isinstance(member, property):
            return answer

        def method(*arguments):
            signatures = re.findall(rf"{name}\(self: (.*)\) ->", member.__doc__)
            flat = [re.sub(r"\[.*?\]+", "", signature) for signature in signatures]
            assert any(s.count(",") - s.count(" = ") <= len(arguments) <= s.count(",") for s in flat), member.__doc__
            CALLS.append(
                [
                    name,
                    *(
                        getattr(argument, "name", str(argument))
                        for argument in arguments
                        if not isinstance(argument, Fake)
                    ),
                ]
            )
            return answer(*arguments) if answer else None

        return method

    def __setattr__(self, name, value):
        assert getattr(self._kind, name).fset, f"{name} is read-only"
        CALLS.append([name, getattr(value, "name", str(value))])


def _tensors(arguments):
    wide = real.DataType.INT32 if __version__.startswith("8.") else real.DataType.INT64
    return [
        Fake(
            "ITensor",
            name=argument.name,
            shape=[size if isinstance(size, int) else -1 for size in argument.shape],
            dtype=wide if "int64" in argument.type else real.DataType.FLOAT,
        )
        for argument in arguments
    ]


def _session():
    from tritongen.graph.plugins import replace_plugins

    replace_plugins(model := onnx.load("model/model.onnx"))
    return onnxruntime.InferenceSession(model.SerializeToString())


def _plan(network, config):
    if "STANDIN_WRONG" in os.environ:
        level = next((int(call[1]) for call in CALLS if call[0] == "builder_optimization_level"), 3)
        CALLS.append(["graph", wrong_plans.compiled("model/model.onnx", level)])
    body = json.dumps(CALLS).encode()
    return struct.pack("<4sIQQ4B", b"ptrt", 0, 1, 28 + len(body), 0, 0, 0, 0) + body


def Builder(logger):
    inputs, outputs = _tensors(_session().get_inputs()), _tensors(_session().get_outputs())
    nodes = onnx.load("model/model.onnx").graph.node
    network = Fake(
        "INetworkDefinition",
        num_inputs=len(inputs),
        num_outputs=len(outputs),
        num_layers=len(nodes),
        get_input=inputs.__getitem__,
        get_output=outputs.__getitem__,
        get_layer=lambda index: Fake("ILayer", name=nodes[index].name),
    )
    timings = Fake("ITimingCache", serialize=lambda: b"timings")
    config = Fake(
        "IBuilderConfig",
        create_timing_cache=lambda content: timings,
        get_timing_cache=lambda: timings,
        get_tactic_sources=lambda: 0b11111,
    )
    return Fake(
        "Builder",
        create_network=lambda flags: network,
        create_builder_config=lambda: config,
        create_optimization_profile=lambda: Fake("IOptimizationProfile"),
        build_serialized_network=_plan,
    )


def OnnxParser(network, logger):
    logger.log(real.ILogger.Severity.INFO, "parsing")
    return Fake("OnnxParser", parse_from_file=lambda path: True)


def _context(graph, inputs):
    """For tensors in FP32."""
    shapes, addresses = {tensor.name: tensor.shape for tensor in inputs}, {}

    def at(name, shape):
        return np.ctypeslib.as_array(ctypes.cast(addresses[name], ctypes.POINTER(ctypes.c_float)), tuple(shape))

    def answers():
        return wrong_plans.answers(graph, {name: at(name, shape) for name, shape in shapes.items()})

    def execute(stream):
        for name, array in answers().items():
            at(name, array.shape)[...] = array
        return True

    return Fake(
        "IExecutionContext",
        set_input_shape=lambda name, shape: shapes.update({name: shape}) is None,
        set_tensor_address=lambda name, address: addresses.update({name: address}) is None,
        get_tensor_shape=lambda name: answers()[name].shape,
        execute_async_v3=execute,
    )


def _engine(plan):
    graph = next((call[1] for call in json.loads(plan[28:]) if call[0] == "graph"), None)
    session = wrong_plans.session(graph) if graph else _session()
    inputs = _tensors(session.get_inputs())
    tensors = inputs + _tensors(session.get_outputs())
    modes = dict.fromkeys((tensor.name for tensor in inputs), real.TensorIOMode.INPUT)
    return Fake(
        "ICudaEngine",
        num_io_tensors=len(tensors),
        get_tensor_name=lambda index: tensors[index].name,
        get_tensor_dtype={tensor.name: tensor.dtype for tensor in tensors}.get,
        get_tensor_shape={tensor.name: tensor.shape for tensor in tensors}.get,
        get_tensor_mode=lambda name: modes.get(name, real.TensorIOMode.OUTPUT),
        get_tensor_location=lambda name: real.TensorLocation.DEVICE,
        get_tensor_profile_shape=lambda name, index: [
            json.loads(end) for end in next(call for call in CALLS if call[:2] == ["set_shape", name])[2:]
        ],
        create_engine_inspector=lambda: Fake("EngineInspector", get_engine_information=lambda form: "{}"),
        create_execution_context=lambda: _context(graph, inputs),
    )


def Runtime(logger):
    return Fake("Runtime", deserialize_cuda_engine=_engine)
