"""The conformance cases of the ONNX Runtime backend. Each load takes the embedded server most of a second."""

import shutil

import numpy as np
import onnx
import onnxruntime
import ragged_cases
import sequence_cases
import zoo
from conformance import Case, floats, tensor, write_repository
from onnx import TensorProto as T
from zoo import io, model, op

_TYPES = {"BOOL": bool, "INT8": "i1", "UINT8": "u1", "INT16": "i2", "UINT32": "u4", "INT64": "i8", "DOUBLE": "f8"}
_MODELS = (
    sequence_cases.MODELS
    | ragged_cases.MODELS
    | {
        "every_type": model(
            [op("Identity", kind, f"{kind}_out") for kind in _TYPES],
            [io(kind, ["N", 2], getattr(T, kind)) for kind in _TYPES],
            [io(f"{kind}_out", ["N", 2], getattr(T, kind)) for kind in _TYPES],
        ),
        "summed": model(
            [op("Relu", "x", "y"), op("ReduceSum", "x", "total", keepdims=0)],
            [io("x", ["N", 4])],
            [io("y", ["N", 4]), io("total", [])],
        ),
    }
)


def config(size, *parts):
    return f'backend: "onnxruntime"\nmax_batch_size: {size}\ninstance_group {{ kind: KIND_CPU count: 1 }}\n' + "".join(
        parts
    )


def parameters(**values):
    return "".join(f'parameters {{ key: "{key}" value {{ string_value: "{v}" }} }}\n' for key, v in values.items())


def strings(*rows):
    return np.array([[text.encode() for text in row] for row in rows], object)


X, Y = tensor("input", "x", [4]), tensor("output", "y", [3])
WHOLE_X = tensor("input", "x", [-1, 4])
WHOLE_16 = tensor("input", "x", [-1, 16]) + tensor("output", "y", [-1, 8])
HITS = tensor("input", "scores", [6]) + tensor("output", "hits", [2], "INT64")
# The batch is run as soon as it has six rows, and not before.
SIX_ROWS = "dynamic_batching { preferred_batch_size: [6] max_queue_delay_microseconds: 20000000 }\n"
TWO = {"x": floats(2, 4)}
IDS = np.arange(6).reshape(2, 3)
ODD_NAMES = ["serving/input:0", "left image, raw", 'the "gain"', "größe_入力"]

_SERVED = {
    "requests_joined_and_split": Case(
        "plain_batch", config(8, X, Y, SIX_ROWS), [{"x": floats(rows, 4)} for rows in (1, 3, 2)], joins=True
    ),
    "strings_joined_and_split": Case(
        "string_io",
        config(8, SIX_ROWS),
        [
            {"text": strings(["größe", ""]), "tag": strings(["入力"])},
            {"text": strings(*[["a", "b c"]] * 4), "tag": strings(*[["d"]] * 4)},
            ({"text": strings(["a\0b", "c"]), "tag": strings(["d"])}, {"tagged": strings(["a", "c", "d"])}),
        ],
        joins=True,
    ),
    "no_config": Case(
        "odd_names",
        None,
        [{name: floats(3, 4) + index for index, name in enumerate(ODD_NAMES)}],
        failing=[{name: floats(5, 4) for name in ODD_NAMES}],
        serves=lambda served: served.max_batch_size == 4 and served.HasField("dynamic_batching"),
    ),
    "completed_with_one_value_a_row": Case(
        "rank1_batch_only",
        config(0),
        [({"x": np.zeros((2, 4), "f"), "length": np.zeros((2, 1), "i8")}, {"label": np.zeros((2, 1), "i8")})],
        serves=lambda served: served.output[0].HasField("reshape"),
    ),
    "completed_with_a_scalar": Case(
        "scalar_input",
        config(0),
        [(TWO | {"gain": np.array([3], "f")}, {"y": 3 * TWO["x"]})],
        serves=lambda served: served.max_batch_size == 0,
    ),
    "outputs_completed_by_inference": Case(
        "output_undeclared", config(1, X), [{"x": floats(1, 4)}], serves=lambda served: served.output[0].dims == [3]
    ),
    "every_type": Case("every_type", config(2), [{kind: IDS[:, :2].astype(to) for kind, to in _TYPES.items()}]),
    "half_precision": Case("fp16_io", config(2), [{"x": floats(2, 4, dtype=np.float16)}]),
    "reshaped": Case(
        "summed",
        config(
            2,
            tensor("input", "x", [2, 2], more="reshape { shape: [4] }"),
            tensor("output", "y", [4, 1], more="reshape { shape: [4] }"),
        ),
        [({"x": floats(2, 2, 2)}, {"y": np.maximum(floats(2, 2, 2), 0).reshape(2, 4, 1)})],
    ),
    "scalar_output": Case(
        "summed",
        config(0, WHOLE_X, tensor("output", "total", [1, 1])),
        [(TWO, {"total": TWO["x"].sum().reshape(1, 1)})],
    ),
    "optional_weight": Case(
        "initializers_as_inputs",
        config(0, WHOLE_16, tensor("input", "fc1.bias", [32], more="optional: true")),
        [{"x": floats(2, 16)}, {"x": floats(2, 16), "fc1.bias": floats(32)}],
    ),
    "a_request_that_the_graph_refuses": Case(
        "token_ids_gather", config(2), [{"input_ids": IDS}], failing=[{"input_ids": IDS + 50}]
    ),
    "empty_answer": Case(
        "nonzero_output",
        config(0, tensor("input", "scores", [-1, 6]), tensor("output", "hits", [-1, 2], "INT64")),
        [{"scores": np.zeros((2, 6), "f")}, {"scores": floats(3, 6)}],
    ),
    "other_rows_out_than_in": Case(
        "nonzero_output",
        config(4, HITS),
        [({"scores": np.ones((2, 6), "f")}, {"hits": np.array([[0, 0], [0, 1]])})],
        failing=[{"scores": np.zeros((2, 6), "f")}],
    ),
    "folder_with_external_data": Case(
        "external_one_file", config(0, WHOLE_16), [{"x": floats(2, 16)}], file="model.onnx/model.onnx"
    ),
    "named_file_and_parameters": Case(
        "plain_batch",
        config(
            2,
            X + Y,
            'default_model_filename: "net.bin"\ncc_model_filenames { key: "8.6" value: "absent.onnx" }\n',
            "optimization { graph { level: -1 } }\n",
            parameters(execution_mode=1, intra_op_thread_count=-1, inter_op_thread_count=1.5, enable_mem_arena="OFF"),
        ),
        [TWO],
        file="net.bin",
    ),
}
_REFUSED = {
    "only_a_file_for_a_gpu": Case(
        "plain_batch",
        config(2, X, Y, 'cc_model_filenames { key: "8.6" value: "a.onnx" }'),
        refusal="model.onnx",
        file="a.onnx",
    ),
    "wrong_type": Case("fp16_io", config(2, X, Y), refusal="TYPE_FP32 for input 'x', model provides TYPE_FP16"),
    "any_size_on_a_fixed_axis": Case("plain_batch", config(2, tensor("input", "x", [-1]), Y), refusal="tensor 'x'"),
    "fixed_size_on_a_dynamic_output": Case(
        "plain_batch", config(0, tensor("input", "x", [2, 4]), tensor("output", "y", [2, 3])), refusal="tensor 'y'"
    ),
    "fixed_batch_axis": Case("static_batch_1", config(1, X, Y), refusal="tensor 'x'"),
    "fixed_batch_axis_completed": Case("output_wrongly_static", config(2), refusal="does not support batching"),
    "scalar_of_two": Case("summed", config(0, WHOLE_X, tensor("output", "total", [2])), refusal="tensor 'total'"),
    "input_left_out": Case("unused_input", config(2, X, Y), refusal="expects 1 inputs, model provides 2"),
    "unknown_output": Case("plain_batch", config(2, X, tensor("output", "z", [3])), refusal="inference output 'z'"),
    "optional_with_batching": Case(
        "initializers_as_inputs",
        config(
            2,
            tensor("input", "x", [16]) + tensor("input", "fc1.bias", [32], more="optional: true"),
            tensor("output", "y", [8]),
        ),
        refusal="optional input 'fc1.bias'",
    ),
    "unlisted_sequence_output": Case("sequence_output", config(2, X, Y), refusal="Unsupported ONNX Type"),
    "unknown_execution_mode": Case(
        "plain_batch", config(2, X, Y, parameters(execution_mode=2)), refusal="execution_mode"
    ),
    "parameter_that_is_no_boolean": Case(
        "plain_batch", config(2, X, Y, parameters(enable_mem_pattern="yes")), refusal="failed to convert 'yes'"
    ),
    "unknown_accelerator": Case(
        "plain_batch",
        config(2, X, Y, 'optimization { execution_accelerators { cpu_execution_accelerator { name: "fast" } } }'),
        refusal="Execution Accelerator 'fast'",
    ),
    "absent_operator_library": Case(
        "plain_batch", config(2, X, Y, 'model_operations { op_library_filename: "libabsent.so" }'), refusal="libabsent"
    ),
}
_TENSORRT = 'optimization { execution_accelerators { gpu_execution_accelerator { name: "tensorrt" } } }'
_UNIMPLEMENTED = {
    "tensorrt_accelerator": Case("plain_batch", config(2, X, Y, _TENSORRT), unimplemented="Accelerator 'tensorrt'"),
}
CASES = _SERVED | _REFUSED | _UNIMPLEMENTED | sequence_cases.cases(config) | ragged_cases.cases(config)


class Models:
    """The cases' models as files, and what ONNX Runtime itself answers for them."""

    def __init__(self, folder):
        self.folder = folder
        for name in {case.model for case in CASES.values()} - set(_MODELS):
            zoo.write(name, folder)
        for name, proto in _MODELS.items():
            (folder / name).mkdir()
            onnx.save(proto, folder / name / "model.onnx")

    def repository(self, root):
        return write_repository(root, CASES, "model.onnx", self._place)

    def _place(self, name, path):
        shutil.copytree(self.folder / name, path.parent, dirs_exist_ok=True)
        (path.parent / "model.onnx").rename(path)

    def answer(self, name, feed):
        session = onnxruntime.InferenceSession(self.folder / name / "model.onnx", providers=["CPUExecutionProvider"])
        answers = session.run(None, {key: _each(array, bytes.decode) for key, array in feed.items()})
        return {out.name: _each(array, str.encode) for out, array in zip(session.get_outputs(), answers, strict=True)}


def _each(array, convert):
    """Triton carries strings as bytes, and ONNX Runtime as text."""
    return np.frompyfunc(convert, 1, 1)(array) if array.dtype == object else array
