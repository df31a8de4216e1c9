"""The conformance cases of the TensorRT backend, on the plans of `tiny_plans.py`."""

import numpy as np
from conformance import Case, floats, tensor
from ragged_cases import RAGGED, batch_input, batch_output, in_batches_of
from sequence_cases import IN_PAIRS, X4, Y4, alone, control, sequences, state, step


def config(size, *parts, profiles=()):
    listed = "".join(f' profile: "{index}"' for index in profiles)
    group = f"instance_group {{ kind: KIND_GPU count: 1 gpus: [0]{listed} }}\n"
    return f'platform: "tensorrt_plan"\nmax_batch_size: {size}\n{group}' + "".join(parts)


def answer(plan, feed):
    if plan == "doubled":
        return {"y": 2 * feed["x"]}
    if plan == "stateful":
        total = feed["x"] + feed["keep"] * feed["mem"]
        return {"y": 2 * total, "mem_next": total}
    if plan == "ragged":
        return {"y": 2 * feed["x"], "counts": feed["count"].reshape(-1, 1)}
    return {"y": np.broadcast_to(feed["x"].reshape(1, 1), feed["size"])}


def rows(count, length):
    return {"x": floats(count, length)}


def size(*values):
    return {"x": np.full((1, 1), sum(values), np.float32), "size": np.array(values, np.int32)}


X, Y = tensor("input", "x", [-1]), tensor("output", "y", [-1])
WHOLE = tensor("input", "x", [-1, -1]) + tensor("output", "y", [-1, -1])
ONE, FILLED = tensor("input", "x", [1, 1]), tensor("output", "y", [-1, -1])
MARK = "is_shape_tensor: true"
SIZE = tensor("input", "size", [2], "INT32", MARK)
GRAPHS = "optimization { cuda { graphs: true } }\n"
# The batch is run as soon as it has six rows, and not before.
SIX_ROWS = "dynamic_batching { preferred_batch_size: [6] max_queue_delay_microseconds: 20000000 }\n"
# A graph that is replayed must read the new values, also after a run at other shapes.
REPEATED = [{"x": floats(*shape) + turn} for turn in range(3) for shape in ((1, 4), (8, 4), (3, 4), (1, 5))]
KEEP = control("keep", "START", "fp32_false_true: [1, 0]")
COUNTED = tensor("output", "counts", [1]) + batch_input("count", "ELEMENT_COUNT", source="x") + batch_output("y", "x")

# In `doubled`, profile 0 takes 1x1 to 8x8, and profile 1 takes 1x9 to 2x32.
CASES = {
    "first_profile_by_default": Case(
        "doubled",
        config(8, X, Y),
        [rows(1, 1), rows(8, 8)],
        failing=[rows(1, 16)],
        serves=lambda served: served.HasField("dynamic_batching"),
    ),
    "second_profile_alone": Case("doubled", config(2, X, Y, profiles=[1]), [rows(2, 32)], failing=[rows(1, 4)]),
    "both_profiles": Case(
        "doubled",
        config(8, X, Y, profiles=[1, 0]),
        [rows(8, 4), rows(2, 16), rows(1, 8), rows(2, 16)],
        failing=[rows(4, 16)],
    ),
    "requests_joined_and_split": Case(
        "doubled", config(8, X, Y, SIX_ROWS), [rows(1, 4), rows(3, 4), rows(2, 4)], joins=True
    ),
    "cuda_graphs": Case("doubled", config(8, X, Y, GRAPHS), REPEATED),
    "cuda_graphs_without_batching": Case("doubled", config(0, WHOLE, GRAPHS), REPEATED),
    "absent_profile": Case("doubled", config(2, X, Y, profiles=[2]), refusal="invalid profile 2"),
    "batch_beyond_the_profile": Case("doubled", config(8, X, Y, profiles=[1]), refusal="only supports max-batch 2"),
    "dims_beyond_the_profile": Case(
        "doubled", config(8, tensor("input", "x", [16]), Y), refusal="invalid shape for input 'x'"
    ),
    "wrong_rank": Case("doubled", config(8, X, tensor("output", "y", [-1, -1, 1])), refusal="contradicting|tensor 'y'"),
    "wrong_type": Case("doubled", config(8, tensor("input", "x", [-1], "FP16"), Y), refusal="unexpected datatype"),
    "wrongly_marked_as_a_shape_tensor": Case(
        "expanded",
        config(0, tensor("input", "x", [1, 1], more=MARK), SIZE, FILLED),
        refusal="'x' is incorrectly specified as a shape tensor",
    ),
    "shape_tensor_not_marked": Case(
        "expanded",
        config(0, ONE, tensor("input", "size", [2], "INT32"), FILLED),
        refusal="'size' is incorrectly specified as an execution tensor",
    ),
    # Its values range from 1, 1 to 4, 6.
    "shape_tensor": Case(
        "expanded",
        config(0, ONE, SIZE, FILLED),
        [size(2, 3), size(4, 6), size(1, 1), size(2, 3)],
        failing=[size(5, 1), size(1, 7)],
    ),
    "states_joined_and_restarted": Case(
        "stateful",
        config(2, X4, Y4, sequences(IN_PAIRS, KEEP, state("mem", [4]))),
        turns=[
            [step(1, 1, 2, "S", 4), step(2, 10, 20, "S", 4)],
            [step(2, 10, 40, "", 4), step(1, 2, 6, "", 4)],
            [step(1, 5, 10, "S", 4), step(2, 1, 42, "", 4)],
            [step(1, 1, 12, "E", 4), step(2, 1, 44, "E", 4)],
        ],
    ),
    "state_listed_and_with_cuda_graphs": Case(
        "stateful",
        config(1, X4, Y4, tensor("output", "mem_next", [4]), GRAPHS, sequences(KEEP, state("mem", [4]))),
        turns=alone(*(step(1, 1, 2 * n, flags, 4, mem_next=n) for n, flags in ((1, "S"), (2, ""), (3, ""), (4, "E")))),
    ),
    "state_of_another_type": Case(
        "stateful", config(2, X4, Y4, sequences(KEEP, state("mem", [4], kind="FP16"))), refusal="unexpected datatype"
    ),
    "control_left_out": Case(
        "stateful",
        config(2, X4, Y4, sequences(state("mem", [4]))),
        refusal="expected configuration for input 'keep'|failed to specify the dimensions of all input bindings",
    ),
    "ragged_batch": Case(
        "ragged",
        config(4, tensor("input", "x", [-1], more=RAGGED), Y, COUNTED, in_batches_of(3)),
        [(rows(1, n), {"y": 2 * rows(1, n)["x"], "counts": np.float32([[n]])}) for n in (3, 9, 1)],
        joins=True,
    ),
    "ragged_input_of_two_axes": Case(
        "doubled", config(8, tensor("input", "x", [-1], more=RAGGED), Y), refusal="tensor 'x'.*ragged"
    ),
}
