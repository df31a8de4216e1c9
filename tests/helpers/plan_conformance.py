"""The conformance cases of the TensorRT backend, on the plans of `tiny_plans.py`."""

import numpy as np
from conformance import Case, floats, tensor


def config(size, *parts, profiles=()):
    listed = "".join(f' profile: "{index}"' for index in profiles)
    group = f"instance_group {{ kind: KIND_GPU count: 1 gpus: [0]{listed} }}\n"
    return f'platform: "tensorrt_plan"\nmax_batch_size: {size}\n{group}' + "".join(parts)


def answer(plan, feed):
    if plan == "doubled":
        return {"y": 2 * feed["x"]}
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
}
