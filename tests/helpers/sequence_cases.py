"""The ONNX conformance cases with implicit state and control inputs."""

import numpy as np
from conformance import Case, Step, tensor
from zoo import T, io, model, op

_ONE = ["n", 1]


def _two_states(first, second):
    nodes = [op("Add", f"{first} x", f"{first}_next"), op("Sub", f"{second} x", f"{second}_next")]
    nodes.append(op("Concat", f"{first}_next {second}_next", "y", axis=1))
    outputs = [io("y", ["n", 2]), io(f"{first}_next", _ONE), io(f"{second}_next", _ONE)]
    return model(nodes, [io(name, _ONE) for name in ("x", first, second)], outputs)


MODELS = {
    "summing": model(
        [op("Add", "mem x", "mem_next"), op("Relu", "mem_next", "y")],
        [io("x", ["n", 4]), io("mem", ["n", 4])],
        [io("y", ["n", 4]), io("mem_next", ["n", 4])],
    ),
    "growing": model(
        [op("Concat", "mem x", "mem_next", axis=1), op("Identity", "mem_next", "y")],
        [io("x", _ONE), io("mem", ["n", "past"])],
        [io("y", ["n", "total"]), io("mem_next", ["n", "total"])],
    ),
    "controlled": model(
        [
            op("Add", "mem x", "sum"),
            op("Where", "start x sum", "mem_next"),
            *(op("Cast", name, f"{name}_float", to=T.FLOAT) for name in ("end", "id")),
            op("Concat", "mem_next ready end_float id_float", "y", axis=1),
        ],
        [
            *(io(name, _ONE) for name in ("x", "mem", "ready")),
            *(io(name, _ONE, kind) for name, kind in (("start", T.BOOL), ("end", T.INT32), ("id", T.UINT64))),
        ],
        [io("y", ["n", 4]), io("mem_next", _ONE)],
    ),
    "echoing": model(
        [op("Identity", "x", "mem_next"), op("Identity", "mem", "y")],
        [io("x", _ONE, T.STRING), io("mem", _ONE, T.STRING)],
        [io("y", _ONE, T.STRING), io("mem_next", _ONE, T.STRING)],
    ),
    "two_states": _two_states("mem", "mem_len"),
}


def state(name, dims, first="zero_data: true", kind="FP32", first_dims=None, more="", output=None):
    initial = f'initial_state {{ name: "first" data_type: TYPE_{kind} dims: {first_dims or dims} {first} }}'
    names = f'input_name: "{name}" output_name: "{output or name + "_next"}"'
    return f"state {{ {names} data_type: TYPE_{kind} dims: {dims} {initial if first else ''} {more} }}\n"


def control(name, kind, values):
    return f'control_input {{ name: "{name}" control {{ kind: CONTROL_SEQUENCE_{kind} {values} }} }}\n'


def sequences(*parts):
    return f"sequence_batching {{ max_sequence_idle_microseconds: 60000000\n{''.join(parts)} }}\n"


def step(sequence, x, y, flags="", width=1, **more):
    """`flags` holds S for START and E for END. `y` is None if the request must fail."""
    rows = {name: np.float32([np.broadcast_to(row, np.shape(row) or width)]) for name, row in {"y": y, **more}.items()}
    answer = None if y is None else rows
    return Step(sequence, {"x": np.full((1, width), x, np.float32)}, answer, "S" in flags, "E" in flags)


def alone(*steps):
    return [[each] for each in steps]


def _texts(*turns):
    return alone(*(Step(1, {"x": np.array([[x]], object)}, {"y": np.array([[y]], object)}, *at) for x, y, *at in turns))


# Each batch is run as soon as it has two requests, and not before.
IN_PAIRS = "oldest { max_candidate_sequences: 4 preferred_batch_size: [2] max_queue_delay_microseconds: 20000000 }\n"
SAME_BUFFER = "use_same_buffer_for_input_output: true"
CONTROLS = (
    control("start", "START", "bool_false_true: [false, true]")
    + control("ready", "READY", "fp32_false_true: [-1, 0.5]")
    + control("end", "END", "int32_false_true: [3, 7]")
    + control("id", "CORRID", "data_type: TYPE_UINT64")
)
X1, X4, Y4 = tensor("input", "x", [1]), tensor("input", "x", [4]), tensor("output", "y", [4])
ANY_Y = tensor("output", "y", [-1])
GROWING = state("mem", [-1], first_dims=[1])
_FIRST_STEP = alone(step(1, 1, 1, "SE", 4))
_TWO_STEPS = alone(step(1, 1, [1, -1], "S"), step(1, 2, [3, -3], "E"))
_GROWN = alone(step(1, 1, [0, 1], "S"), step(1, 2, [0, 1, 2], "E"))


def cases(config):
    two = X1 + tensor("output", "y", [2])
    return {
        "state_not_carried": Case(
            "summing",
            config(4, X4, Y4, sequences(state("mem", [4]))),
            turns=alone(step(1, 1, 1, "S", 4), step(1, 1, 2, "", 4), step(1, 1, 3, "E", 4), step(1, 1, None, "", 4)),
        ),
        "states_joined_and_restarted": Case(
            "summing",
            config(2, X4, Y4, sequences(IN_PAIRS, state("mem", [4], 'data_file: "first"'))),
            side_files={"initial_state/first": np.full(4, 100, np.float32).tobytes()},
            turns=[
                [step(key, x, y, flags, 4) for key, x, y, flags in turn]
                for turn in (
                    [("a", 1, 101, "S"), ("7", 10, 110, "S")],
                    [(7, 20, 120, "S"), ("a", 2, 103, "")],
                    [("7", 10, 120, "E"), ("a", 5, 105, "S")],
                    [("a", 1, 106, "E"), (7, 20, 140, "E")],
                )
            ],
        ),
        # The second slot runs alone, so Triton fills the first with a request of its own.
        "growing_state_beside_an_empty_slot": Case(
            "growing",
            config(2, X1, ANY_Y, sequences(GROWING)),
            turns=alone(
                step(1, 1, [0, 1], "S"),
                step(2, 5, [0, 5], "S"),
                step(2, 6, [0, 5, 6]),
                step(2, 7, [0, 5, 6, 7], "E"),
                step(1, 2, [0, 1, 2], "E"),
            ),
        ),
        "growing_state_listed_and_without_batching": Case(
            "growing",
            config(
                0,
                tensor("input", "x", [1, 1]) + tensor("output", "y", [-1, -1]) + tensor("output", "mem_next", [-1, -1]),
                sequences("oldest { max_candidate_sequences: 2 }", state("mem", [1, -1], first_dims=[1, 1])),
            ),
            turns=[
                [step(key, y[-1], y, flags, mem_next=y)]
                for key, y, flags in ((1, [0, 1], "S"), (2, [0, 5], "S"), (1, [0, 1, 2], "E"), (2, [0, 6], "SE"))
            ],
        ),
        "controls_and_no_initial_state": Case(
            "controlled",
            config(2, X1, Y4, sequences(CONTROLS, state("mem", [1], first=None))),
            turns=alone(
                step(8, 1, [1, 0.5, 3, 8], "S"),
                step(9, 10, [10, 0.5, 3, 9], "S"),
                step(9, 10, [20, 0.5, 7, 9], "E"),
                step(8, 2, [3, 0.5, 7, 8], "E"),
            ),
        ),
        "state_of_strings": Case(
            "echoing",
            config(
                2,
                tensor("input", "x", [1], "STRING") + tensor("output", "y", [1], "STRING"),
                sequences(state("mem", [1], kind="STRING")),
            ),
            turns=_texts(("größe".encode(), b"", True), (b"b", "größe".encode()), (b"c", b"b", False, True)),
        ),
        "state_order": Case(
            "two_states",
            config(2, two, sequences(state("mem", [1]), state("mem_len", [1]))),
            turns=_TWO_STEPS,
            faulty="would feed 'mem_len_next' to 'mem'",
        ),
        "state_order_with_one_buffer": Case(
            "two_states",
            config(2, two, sequences(*(state(name, [1], more=SAME_BUFFER) for name in ("mem", "mem_len")))),
            turns=_TWO_STEPS,
        ),
        "growing_state_in_one_buffer": Case(
            "growing",
            config(1, X1, ANY_Y, sequences(state("mem", [-1], first_dims=[1], more=SAME_BUFFER))),
            turns=_GROWN,
            faulty="never updates the shape of the state 'mem'",
        ),
        "state_that_starts_empty": Case(
            "growing",
            config(1, X1, ANY_Y, sequences(state("mem", [-1], first_dims=[0]))),
            turns=alone(step(1, 1, [1], "SE")),
            faulty="starts each -1 of the state 'mem' at the size 1",
        ),
        "state_that_the_model_lacks": Case(
            "summing",
            config(2, X4, Y4, sequences(state("mem", [4], output="absent"))),
            turns=_FIRST_STEP,
            faulty=r"output 'absent' \(`state`\)",
        ),
        "control_of_another_shape": Case(
            "summing",
            config(2, X4, Y4, sequences(control("mem", "START", "fp32_false_true: [0, 1]"))),
            refusal=r"'mem'.*\[1\]|'mem'.*\[-1, 1\]",
        ),
    }
