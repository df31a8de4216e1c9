"""Stands in for the `tensorrt` module, on top of NVIDIA's real bindings.

The bindings are real but their libraries are empty, so enums and callback classes are the real ones, and every
other object is a fake that admits only the attributes, and the numbers of arguments, of its real class.
"""

import json
import re
import struct

import onnx
import onnxruntime
import tensorrt_bindings as real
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


def Runtime(logger):
    tensors = _tensors(_session().get_inputs() + _session().get_outputs())
    engine = Fake(
        "ICudaEngine",
        num_io_tensors=len(tensors),
        get_tensor_name=lambda index: tensors[index].name,
        get_tensor_dtype={tensor.name: tensor.dtype for tensor in tensors}.get,
        get_tensor_shape={tensor.name: tensor.shape for tensor in tensors}.get,
        get_tensor_profile_shape=lambda name, index: [
            json.loads(end) for end in next(call for call in CALLS if call[:2] == ["set_shape", name])[2:]
        ],
        create_engine_inspector=lambda: Fake("EngineInspector", get_engine_information=lambda form: "{}"),
    )
    return Fake("Runtime", deserialize_cuda_engine=lambda plan: engine)
