"""Runs the embedded TensorRT backend in this process, with stand-ins for the stub, the driver and TensorRT.

The stand-in engine holds the plans of `tiny_plans.py`. "Device" memory is the host's.
"""

import ctypes
import importlib.util
import json
import shutil
import sys
from types import SimpleNamespace as Names

import numpy as np
from conformance import Step
from google.protobuf import json_format
from plan_conformance import answer
from support import ROOT

from tritongen import pbtxt
from tritongen.targets.backends import TENSORRT

_PLANS = {
    "doubled": ({"x": (-1, -1)}, [{"x": [(1, 1), (4, 4), (8, 8)]}, {"x": [(1, 9), (2, 16), (2, 32)]}]),
    "expanded": (
        {"x": (1, 1), "size": (2,)},
        [{"size": [(1, 1), (2, 3), (4, 6)]}, {"size": [(1, 8), (2, 8), (4, 9)]}],
    ),
    "stateful": (
        {"x": (-1, 4), "mem": (-1, 4), "keep": (-1, 1)},
        [{name: [(1, width), (2, width), (4, width)] for name, width in (("x", 4), ("mem", 4), ("keep", 1))}],
    ),
    "ragged": ({"x": (-1,), "count": (-1,)}, [{"x": [(1,), (8,), (32,)], "count": [(1,), (2,), (4,)]}]),
}
_OUTPUTS = {"stateful": {"y": (-1, 4), "mem_next": (-1, 4)}, "ragged": {"y": (-1,), "counts": (-1, 1)}}


class Driver:
    CUresult = Names(CUDA_SUCCESS=0)
    CUstreamCaptureMode = Names(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL=0)
    CUdevice_attribute = Names(
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR=0, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR=0
    )

    def __init__(self):
        self.blocks, self.captured, self.replays = [], None, 0
        self.cuMemAllocHost, self.cuMemcpyDtoHAsync = self.cuMemAlloc, self.cuMemcpyAsync

    def __getattr__(self, name):
        return lambda *_: (0, 1)

    def cuMemAlloc(self, size):
        self.blocks.append(ctypes.create_string_buffer(size))
        return 0, ctypes.addressof(self.blocks[-1])

    def cuMemcpyAsync(self, to, source, size, stream):
        return 0, ctypes.memmove(to, source, size)

    def cuStreamBeginCapture(self, *_):
        self.captured = []
        return (0,)

    def cuStreamEndCapture(self, stream):
        graph, self.captured = self.captured, None
        return 0, graph

    def cuGraphInstantiate(self, graph, flags):
        return 0, graph

    def cuGraphLaunch(self, graph, stream):
        self.replays += 1
        return 0, [work() for work in graph]


def _at(address, shape, kind=ctypes.c_float):
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(kind)), shape)


class _Context:
    def __init__(self, engine):
        self.engine, self.profile, self.shapes, self.addresses = engine, 0, {}, {}

    def set_optimization_profile_async(self, index, stream):
        self.profile = index

    def _admits(self, name, sizes):
        low, _, high = self.engine.profiles[self.profile].get(name, [self.engine.inputs[name]] * 3)
        return all(a <= size <= b for a, size, b in zip(low, sizes, high, strict=True))

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape
        return self._admits(name, shape)

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def get_tensor_shape(self, name):
        if name == "counts":
            return (*self.shapes["count"], 1)
        return self.shapes.get("size") or self.shapes["x"]

    def execute_async_v3(self, stream):
        feed = {name: _at(self.addresses[name], self.shapes[name]) for name in self.engine.inputs if name != "size"}
        outputs = {name: _at(self.addresses[name], self.get_tensor_shape(name)) for name in self.engine.outputs}
        if "size" in self.addresses:
            feed["size"] = _at(self.addresses["size"], (2,), ctypes.c_int32)

        def work():
            for name, array in answer(self.engine.plan, feed).items():
                outputs[name][...] = array

        work() if self.engine.driver.captured is None else self.engine.driver.captured.append(work)
        return True


class _Context8(_Context):
    def set_shape_input(self, binding, values):
        self.shapes["size"] = tuple(values)
        return binding == 3 * self.profile + 1 and self._admits("size", values)


class _Context10(_Context):
    def infer_shapes(self):
        self.shapes["size"] = tuple(_at(self.addresses["size"], (2,), ctypes.c_int32).tolist())


class _Engine:
    def __init__(self, plan, driver):
        self.plan, self.driver = plan.decode(), driver
        self.inputs, self.profiles = _PLANS[self.plan]
        self.outputs = _OUTPUTS.get(self.plan, {"y": (-1, -1)})
        self.num_io_tensors, self.num_optimization_profiles = len(self.inputs | self.outputs), len(self.profiles)

    def get_tensor_name(self, index):
        return [*self.inputs, *self.outputs][index]

    def get_tensor_mode(self, name):
        return Names(name="INPUT" if name in self.inputs else "OUTPUT")

    def get_tensor_dtype(self, name):
        return Names(name="INT32" if name == "size" else "FLOAT")

    def get_tensor_format(self, name):
        return Names(name="LINEAR")

    def get_tensor_shape(self, name):
        return (self.inputs | self.outputs)[name]

    def get_tensor_profile_shape(self, name, index):
        return self.profiles[index].get(name, [self.inputs[name]] * 3)

    def is_shape_inference_io(self, name):
        return name == "size"


class _Engine8(_Engine):
    num_bindings = property(lambda self: self.num_io_tensors * len(self.profiles))

    def get_binding_index(self, name):
        return list(self.inputs).index(name)

    def get_profile_shape_input(self, index, binding):
        """Like the real one, it gives as many values as the tensor has axes."""
        return [values[:1] for values in self.profiles[index]["size"]]

    def create_execution_context(self):
        return _Context8(self)


class _Engine10(_Engine):
    def get_tensor_profile_values(self, index, name):
        return self.profiles[index][name]

    def create_execution_context(self):
        return _Context10(self)


def _request(feed, config):
    """For a step of a sequence, it adds the state and the START control as Triton does."""
    sequence, flags = 0, 0
    if isinstance(feed, Step):
        sequence, flags, start, feed = feed.sequence, feed.start + 2 * feed.end, feed.start, dict(feed.feed)
        for state in config.sequence_batching.state:
            feed[state.input_name] = np.zeros([1, *state.dims], np.float32)
        for entry in config.sequence_batching.control_input:
            feed[entry.name] = np.float32([[entry.control[0].fp32_false_true[start]]])
    tensors = [
        Names(
            name=lambda name=name: name,
            shape=lambda array=array: array.shape,
            is_cpu=lambda: True,
            as_numpy=array.copy,
            to_dlpack=array.__dlpack__,
        )
        for name, array in feed.items()
    ]
    return Names(inputs=lambda: tensors, correlation_id=lambda: sequence, flags=lambda: flags)


class Backend:
    """The backend as it is installed, for the major version 8 or 10."""

    def __init__(self, folder, monkeypatch, major):
        self.folder, self.driver = folder, Driver()
        engine = {8: _Engine8, 10: _Engine10}[major]
        runtime = Names(deserialize_cuda_engine=lambda plan: engine(plan, self.driver))
        modules = {
            "tensorrt": Names(
                __name__="tensorrt",
                ILogger=object,
                IOutputAllocator=object,
                Runtime=lambda logger: runtime,
                init_libnvinfer_plugins=lambda *_: True,
            ),
            "cuda.bindings": Names(driver=self.driver),
            "triton_python_backend_utils": Names(
                TritonModelException=RuntimeError,
                TritonError=str,
                Tensor=lambda name, array: (name, array.copy()),
                InferenceResponse=lambda tensors=(), error=None: error or dict(tensors),
            ),
        }
        for name, module in modules.items():
            monkeypatch.setitem(sys.modules, name, module)
        installed = shutil.copytree(ROOT / "tritongen/server/backends", folder / "tensorrt")
        for file in [*TENSORRT.embedded_files[1:], TENSORRT.embedded_files[0]]:
            spec = importlib.util.spec_from_file_location(file.removesuffix(".py"), installed / file)
            self.module = importlib.util.module_from_spec(spec)
            monkeypatch.setitem(sys.modules, spec.name, self.module)
            spec.loader.exec_module(self.module)
        self.module.keep_freed_memory = lambda: None  # It would change the allocator of the tests' own process.

    def load(self, plan, text):
        """Returns a function from the feeds of one batch to their answers, with a message for each that fails."""
        (self.folder / "1").mkdir(exist_ok=True)
        (self.folder / "1/model.plan").write_text(plan)
        fields = json_format.MessageToDict(pbtxt.parse(text), preserving_proto_field_name=True)
        defaults = {"max_batch_size": 0, "input": [], "output": [], "cc_model_filenames": {}}
        place = {"model_repository": str(self.folder), "model_version": "1", "model_name": "m"}
        instance = {"model_instance_kind": "GPU", "model_instance_device_id": "0", "model_instance_name": "m_0_0"}
        self.model = model = self.module.TritonPythonModel()
        config = json.dumps(defaults | {"default_model_filename": ""} | fields)
        model.initialize({"model_config": config, **place, **instance})
        return lambda *feeds: model.execute([_request(feed, pbtxt.parse(text)) for feed in feeds])
