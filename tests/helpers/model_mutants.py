"""Seeded configs that are well formed, and may or may not fit their ONNX model. They test the backend, not the core."""

import copy
import random
import re
from functools import partial

import numpy as np
import tritonclient.grpc
import zoo
from conformance import native_server
from google.protobuf import text_format
from mutants import verdicts_on
from onnx import TensorProto as T
from onnx import printer
from tritonclient.utils import InferenceServerException, triton_to_np_dtype
from zoo import io, model, op

from tritongen import pbtxt

# This rule foresees wrong answers from a model that loads, so a load cannot confirm it.
_NOT_ABOUT_LOADING = ("batching-unsafe",)
_UNFED = r"Missing Input|for input: [sn]\b|Unexpected input data type|Invalid output name"


def _entry(name, dims, kind="FP32", **more):
    return {"name": name, "data_type": f"TYPE_{kind}", "dims": list(dims), **more}


def _config(size, inputs, outputs, **more):
    return {"max_batch_size": size, "input": inputs, "output": outputs, **more}


def _zoo(name):
    return zoo.CASES[name](np.random.default_rng(0))


def _beside(*extra, shape=("N", 4)):
    """y = x, with more inputs that no node reads."""
    return model([op("Relu", "x", "y")], [io("x", list(shape)), *extra], [io("y", list(shape))])


def _control(name, kind, **values):
    return {"name": name, "control": [{"kind": f"CONTROL_SEQUENCE_{kind}", **values}]}


def _seeds():
    x, y3, y4, per_row = _entry("x", [4]), _entry("y", [3]), _entry("y", [4]), {"reshape": {"shape": []}}
    whole_x, whole_y = _entry("x", [-1, 4]), _entry("y", [-1, 4])
    texts = [_entry("text", [2], "STRING"), _entry("tag", [1], "STRING")]
    lengths, labels = _entry("length", [1], "INT64", **per_row), _entry("label", [1], "INT64", **per_row)
    summed = model(
        [op("Relu", "x", "y"), op("ReduceSum", "x", "total", keepdims=0)],
        [io("x", ["N", 4])],
        [io("y", ["N", 4]), io("total", [])],
    )
    stateful = model(
        [op("Add", "x s", "y"), op("Identity", "y", "t")],
        [io("x", ["N", 4]), io("s", ["N", 4])],
        [io("y", ["N", 4]), io("t", ["N", 4])],
    )
    state = {"input_name": "s", "output_name": "t", "data_type": "TYPE_FP32", "dims": [4]}
    controls = [_control("start", "START", fp32_false_true=[0, 1]), _control("id", "CORRID", data_type="TYPE_INT64")]
    counted = {"kind": "BATCH_ELEMENT_COUNT", "target_name": ["n"], "data_type": "TYPE_INT32", "source_input": ["x"]}
    scattered = {"kind": "BATCH_SCATTER_WITH_INPUT_SHAPE", "target_name": ["y"], "source_input": ["x"]}
    ragged = [_entry("x", [-1], allow_ragged_batch=True)]
    return [
        (_zoo("plain_batch"), _config(8, [x], [y3])),
        (_zoo("plain_batch"), _config(0, [whole_x], [_entry("y", [-1, 3])])),
        (_zoo("static_batch_1"), _config(0, [_entry("x", [1, 4])], [_entry("y", [1, 3])])),
        (_zoo("output_undeclared"), _config(8, [x], [y3])),
        (_zoo("output_wrongly_static"), _config(0, [_entry("x", [1, 4])], [_entry("y", [1, 3])])),
        (_zoo("reshape_baked_batch"), _config(0, [_entry("x", [1, 2, 2])], [_entry("y", [1, 3])])),
        (_zoo("rank1_batch_only"), _config(4, [x, lengths], [labels])),
        (_zoo("scalar_input"), _config(0, [whole_x, _entry("gain", [1])], [whole_y])),
        (_zoo("nonzero_output"), _config(0, [_entry("scores", [-1, 6])], [_entry("hits", [-1, 2], "INT64")])),
        (_zoo("unused_input"), _config(8, [x, _entry("token_type_ids", [4], "INT64")], [y3])),
        (_zoo("token_ids_gather"), _config(8, [_entry("input_ids", [-1], "INT64")], [_entry("y", [-1, 8])])),
        (_zoo("uint8_image"), _config(2, [_entry("image", [-1, -1, 3], "UINT8")], [y4])),
        (_zoo("fp16_io"), _config(8, [_entry("x", [4], "FP16")], [_entry("y", [3], "FP16")])),
        (_zoo("string_io"), _config(8, texts, [_entry("tagged", [3], "STRING")])),
        (
            _zoo("initializers_as_inputs"),
            _config(0, [_entry("x", [-1, 16]), _entry("fc1.bias", [32], optional=True)], [_entry("y", [-1, 8])]),
        ),
        (summed, _config(0, [whole_x], [whole_y, _entry("total", [1])])),
        (stateful, _config(4, [x], [y4], sequence_batching={"state": [state]})),
        (
            _beside(io("start", ["N", 1]), io("id", ["N", 1], T.INT64)),
            _config(4, [x], [y4], sequence_batching={"control_input": controls}),
        ),
        (
            _beside(io("n", ["B"], T.INT32), shape=["K"]),
            _config(4, ragged, [_entry("y", [-1])], batch_input=[counted], batch_output=[scattered]),
        ),
    ]


SEEDS = _seeds()
_TYPES = ["FP32", "FP16", "FP64", "INT32", "INT64", "UINT8", "BOOL", "STRING"]
_PARAMETERS = {
    "execution_mode": ["0", "1", "2", "parallel"],
    "intra_op_thread_count": ["1", "-1", "two", "", "1.5"],
    "inter_op_thread_count": ["1", "auto"],
    "enable_mem_arena": ["0", "true", "OFF", "yes"],
    "enable_mem_pattern": ["1", "False", "no"],
}


def _change_size(pick, graph, config, entry):
    entry["dims"][pick.randrange(len(entry["dims"]))] = pick.choice([-1, -1, 1, 2, 3, 4])


def _change_rank(pick, graph, config, entry):
    dims = entry["dims"]
    entry["dims"] = pick.choice([[-1, *dims], [1, *dims], [*dims, 1], dims[1:] or [1, 1]])


def _change_type(pick, graph, config, entry):
    entry["data_type"] = f"TYPE_{pick.choice(_TYPES)}"


def _rename(pick, graph, config, entry):
    values = [*graph.input, *graph.output, *graph.initializer]
    entry["name"] = pick.choice([entry["name"].upper(), *(value.name for value in values)])


def _reshape(pick, graph, config, entry):
    """It keeps the number of elements, so that the core lets it through."""
    dims = entry["dims"]
    if entry.pop("reshape", None) is None:
        entry["dims"], shape = pick.choice([(dims, [1, *dims]), ([*dims, 1], dims), ([1, *dims], dims)])
        entry["reshape"] = {"shape": list(shape)}


def _flag_input(pick, graph, config, entry):
    for chosen in pick.sample(config["input"], min(1, len(config["input"]))):
        flag = pick.choice(["optional", "allow_ragged_batch"])
        chosen[flag] = not chosen.get(flag)


def _drop_or_repeat(pick, graph, config, entry):
    listed = config["input"] if entry in config["input"] else config["output"]
    pick.choice([listed.remove, listed.remove, listed.append])(copy.deepcopy(entry))


def _leave_to_autocomplete(pick, graph, config, entry):
    for role in pick.choice([["input"], ["output"], ["input", "output"]]):
        config[role] = []


def _change_batching(pick, graph, config, entry):
    config["max_batch_size"] = pick.choice([0, 0, 1, 16] if config["max_batch_size"] else [1, 4])


def _move_batch_axis(pick, graph, config, entry):
    """Turns batching on or off, and changes every tensor to match."""
    config["max_batch_size"] = 0 if config["max_batch_size"] else 4
    for each in config["input"] + config["output"]:
        each["dims"] = (each["dims"][1:] or [1]) if config["max_batch_size"] else [-1, *each["dims"]]


def _redeclare(pick, graph, config, entry):
    """The model changes instead: one size becomes dynamic, a batch axis becomes fixed, or an output loses its shape."""
    value = pick.choice([*graph.input, *graph.output])
    dims, choice = value.type.tensor_type.shape.dim, pick.randrange(3)
    if choice == 0 and value in graph.output:
        value.type.tensor_type.ClearField("shape")
    elif dims and choice == 1:
        pick.choice(dims).dim_param = "free"
    elif dims and dims[0].dim_param:
        dims[0].dim_value = 1


def _change_supplied(pick, graph, config, entry):
    """The inputs that Triton supplies itself: controls, state and batch inputs."""
    sequences = config.get("sequence_batching", {})
    if (controls := sequences.get("control_input")) and pick.random() < 0.8:
        name = controls[0]["name"]
        controls[0] = pick.choice(
            [
                _control("begin", "START", fp32_false_true=[0, 1]),
                _control(name, "START", int32_false_true=[0, 1]),
                _control(name, "END", fp32_false_true=[0, 1]),
                _control(name, "READY", bool_false_true=[False, True]),
            ]
        )
    elif (supplied := sequences.get("state") or config.get("batch_input")) and pick.random() < 0.8:
        changes = [("dims", [3]), ("output_name", "u")] if "state" in sequences else [("kind", "BATCH_ITEM_SHAPE")]
        other = "TYPE_INT32" if "state" in sequences else "TYPE_FP32"
        supplied[0].update([pick.choice([*changes, ("data_type", other)])])
    elif sequences or "batch_input" in config:
        config.pop("sequence_batching" if sequences else "batch_input")
    else:
        config["sequence_batching"] = {"control_input": [_control("start", "START", fp32_false_true=[0, 1])]}


def _set_parameter(pick, graph, config, entry):
    key = pick.choice(list(_PARAMETERS))
    config["parameters"] = {key: {"string_value": pick.choice(_PARAMETERS[key])}}


_CHANGES = [
    *(_change_size, _change_size, _change_rank, _change_type, _rename, _reshape, _flag_input, _drop_or_repeat),
    *(_leave_to_autocomplete, _change_batching, _move_batch_axis, _redeclare, _change_supplied, _set_parameter),
]


def _mutants(count, pick):
    """Distinct pairs of a model's bytes and a config's text. The unchanged seeds come first."""
    found, seeds = {}, iter(SEEDS)
    while len(found) < count + len(SEEDS):
        unchanged = next(seeds, None)
        proto, config = copy.deepcopy(unchanged or pick.choice(SEEDS))
        for _ in range(0 if unchanged else pick.choice([1, 1, 2])):
            if entries := config["input"] + config["output"]:
                pick.choice(_CHANGES)(pick, proto.graph, config, pick.choice(entries))
        config |= {"backend": "onnxruntime", "instance_group": [{"kind": "KIND_CPU", "count": 1}]}
        text = text_format.MessageToString(pbtxt.from_mapping(config), as_one_line=True)
        found[proto.SerializeToString(), text] = printer.to_text(proto.graph).partition("\n")[0]
    return found


def _unfed_input(client, name):
    """The backend only counts states and batch inputs. With one that does not fit, it loads and can never answer."""
    config, inputs = client.config(name), []
    if not config.sequence_batching.state and not config.batch_input:
        return None
    for entry in config.input:
        kind = pbtxt.type_name(entry).removeprefix("TYPE_")
        array = np.zeros(
            [1] * bool(config.max_batch_size) + [abs(size) for size in entry.dims], triton_to_np_dtype(kind)
        )
        inputs.append(tritonclient.grpc.InferInput(entry.name, array.shape, kind).set_data_from_numpy(array))
    sequence = {"sequence_id": 1, "sequence_start": True, "sequence_end": True}
    with tritonclient.grpc.InferenceServerClient(client.endpoint.grpc) as direct:
        try:
            direct.infer(name, inputs, client_timeout=15, **sequence)
        except InferenceServerException as error:
            return error.message() if re.search(_UNFED, error.message()) else None
    return None


def compare_with_models(folder, count, seed, program):
    """For each mutant: its description, the refusal of that `tritonserver` or None, and lint's errors."""
    mutants = _mutants(count, random.Random(seed))
    for index, (content, text) in enumerate(mutants):
        (folder / f"repo/m{index}/1").mkdir(parents=True)
        (folder / f"repo/m{index}/1/model.onnx").write_bytes(content)
        (folder / f"repo/m{index}/config.pbtxt").write_text(text)
    descriptions = [f"{' '.join(signature.split())}\n{text}" for (_, text), signature in mutants.items()]
    return verdicts_on(folder / "repo", descriptions, partial(native_server, program), _NOT_ABOUT_LOADING, _unfed_input)
