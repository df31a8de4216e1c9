"""The ONNX conformance cases with ragged batches. No answer depends on the order of the requests in a batch."""

import numpy as np
from conformance import Case, Step, tensor
from zoo import T, ints, io, model, op

_KINDS = {
    "count": ("ELEMENT_COUNT", ["requests"]),
    "ends": ("ACCUMULATED_ELEMENT_COUNT", ["requests"]),
    "offsets": ("ACCUMULATED_ELEMENT_COUNT_WITH_ZERO", ["more"]),
    "longest": ("MAX_ELEMENT_COUNT_AS_SHAPE", ["most"]),
    "shapes": ("ITEM_SHAPE", ["rows", 2]),
    "flat": ("ITEM_SHAPE_FLATTEN", ["sizes"]),
}
_NUMBERS = {
    "zero": np.int64(0),
    "first": ints(0),
    "one": ints(1),
    "last": ints(-1),
    "far": ints(99),
    "by2": ints(-1, 2),
}


def _every_kind():
    """Each request of one row gets its sum, its count twice, the longest count, and its shape twice."""
    nodes = [
        op("CumSum", "v zero", "running"),
        op("Concat", "nought running", "from_nought", axis=0),
        op("Slice", "offsets first last", "starts"),
        op("Gather", "from_nought starts", "before"),
        op("Gather", "from_nought ends", "after"),
        op("Sub", "after before", "total"),
        op("Slice", "offsets one far", "stops"),
        op("Sub", "stops starts", "span"),
        op("Shape", "count", "requests"),
        op("Shape", "longest", "width"),
        op("Expand", "width requests", "widths"),
        op("Reshape", "flat by2", "unflattened"),
        *(op("Unsqueeze", f"{name} one", f"{name}_column") for name in ("total", "count", "span", "widths")),
    ]
    columns = ["total_column", "count_column", "span_column", "widths_column", "shapes", "unflattened"]
    nodes += [op("Cast", name, f"{name}_float", to=T.FLOAT) for name in columns]
    nodes += [op("Concat", [f"{name}_float" for name in columns], "y", axis=1), op("Neg", "v", "negated")]
    inputs = [io("v", ["all"]), *(io(name, shape, T.INT32) for name, (_, shape) in _KINDS.items())]
    outputs = [io("y", ["n", 8]), io("negated", ["all"])]
    return model(nodes, inputs, outputs, _NUMBERS | {"nought": np.float32([0])})


MODELS = {
    "every_batch_input": _every_kind(),
    "running_sums": model(
        [
            op("Cast", "ends", "e", to=T.INT64),
            op("CumSum", "v zero", "c"),
            op("Sub", "e one", "at"),
            op("Gather", "c at", "g"),
            op("Unsqueeze", "g one", "y"),
        ],
        [io("v", ["total"]), io("ends", ["n"])],
        [io("y", ["n", 1])],
        {name: _NUMBERS[name] for name in ("zero", "one")},
    ),
    "item_shapes": model(
        [op("Identity", "shapes", "y")], [io("v", ["all"]), io("shapes", ["n", 2])], [io("y", ["n", 2])]
    ),
}
RAGGED = "allow_ragged_batch: true"


def batch_input(target, kind, data_type="FP32", source="v"):
    fields = f'kind: BATCH_{kind} target_name: "{target}" data_type: TYPE_{data_type} source_input: "{source}"'
    return f"batch_input {{ {fields} }}\n"


def batch_output(target, source="v"):
    return f'batch_output {{ kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "{target}" source_input: "{source}" }}\n'


def in_batches_of(rows):
    return f"dynamic_batching {{ preferred_batch_size: [{rows}] max_queue_delay_microseconds: 20000000 }}\n"


def _described(height, width, longest):
    v = np.arange(height * width, dtype=np.float32).reshape(1, height, width) + height
    return {"v": v}, {"y": np.float32([[v.sum(), v.size, v.size, longest, *v.shape[1:] * 2]]), "negated": -v}


def cases(config):
    line, sums = tensor("input", "v", [-1], more=RAGGED), tensor("output", "y", [1])
    plane = tensor("input", "v", [-1, -1], more=RAGGED)
    ones = {"v": np.ones((1, 3), np.float32)}, {"y": np.float32([[3]])}
    return {
        "ragged_valid": Case(
            "running_sums",
            config(8, line, sums, batch_input("ends", "ACCUMULATED_ELEMENT_COUNT"), "dynamic_batching {}"),
            [ones],
        ),
        "every_batch_input_and_a_batch_output": Case(
            "every_batch_input",
            config(
                4,
                plane + tensor("output", "y", [8]) + tensor("output", "negated", [-1, -1]),
                *(batch_input(name, kind, "INT32") for name, (kind, _) in _KINDS.items()),
                batch_output("negated"),
                in_batches_of(3),
            ),
            [_described(2, 3, 20), _described(4, 5, 20), _described(1, 1, 20)],
            joins=True,
        ),
        "ragged_requests_of_several_rows": Case(
            "item_shapes",
            config(4, plane, tensor("output", "y", [2]), batch_input("shapes", "ITEM_SHAPE"), in_batches_of(4)),
            [
                ({"v": np.ones((rows, *shape), np.float32)}, {"y": np.float32([shape] * rows)})
                for rows, *shape in ((3, 2, 5), (1, 4, 1))
            ],
            joins=True,
        ),
        "ragged_input_of_two_axes": Case(
            "plain_batch",
            config(2, tensor("input", "x", [-1], more=RAGGED), tensor("output", "y", [3])),
            refusal=r"shape \[-1\] +for ragged input 'x'|'x'.*`allow_ragged_batch` specifies \[-1\]",
        ),
        "batch_input_of_another_type": Case(
            "running_sums",
            config(8, line, sums, batch_input("ends", "ACCUMULATED_ELEMENT_COUNT", "INT32")),
            turns=[[Step(0, *ones)]],
            faulty="TYPE_INT32 for input 'ends'",
        ),
    }
