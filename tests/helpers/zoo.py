"""Tiny ONNX models that are ordinary to export but awkward to serve.

Each case's docstring gives the right Triton configuration for the ONNX Runtime
backend, or the right refusal. With max_batch_size > 0, "dims" leave out the
batch axis; with max_batch_size 0 they are the whole shape. Tensors are
TYPE_FP32 unless stated. Models use IR version 9 and opset 17 unless stated,
and their weights are seeded, so every run writes the same bytes.
"""

import zlib
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto as T
from onnx import helper, numpy_helper

CASES = {}

# Case name -> (tensor name -> file beside model.onnx that holds its bytes).
EXTERNAL = {
    "external_one_file": lambda tensor: "weights.onnx_data",
}


def case(fn):
    CASES[fn.__name__] = fn
    return fn


def io(name, shape, dtype=T.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def op(kind, inputs, outputs, **attrs):
    """A node; inputs and outputs are lists or space-separated names."""
    inputs, outputs = (v.split() if isinstance(v, str) else v for v in (inputs, outputs))
    return helper.make_node(kind, inputs, outputs, name=f"{kind}_{outputs[0]}", **attrs)


def model(nodes, inputs, outputs, weights=None, ir=9, opset=17):
    tensors = [numpy_helper.from_array(np.asarray(v), k) for k, v in (weights or {}).items()]
    graph = helper.make_graph(nodes, "graph", inputs, outputs, tensors)
    return helper.make_model(graph, ir_version=ir, opset_imports=[helper.make_opsetid("", opset)], producer_name="zoo")


def rand(rng, *shape):
    return (0.25 * rng.standard_normal(shape)).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def dense(rng, x_shape, y_shape, **versions):
    """y = x @ w, from 4 features to 3, with the shapes declared as given."""
    return model([op("MatMul", "x w", "y")], [io("x", x_shape)], [io("y", y_shape)], {"w": rand(rng, 4, 3)}, **versions)


def two_layers(rng):
    nodes = [op("Gemm", "x fc1.weight fc1.bias", "h"), op("Relu", "h", "r"), op("MatMul", "r fc2.weight", "y")]
    weights = {"fc1.weight": rand(rng, 16, 32), "fc1.bias": rand(rng, 32), "fc2.weight": rand(rng, 32, 8)}
    return model(nodes, [io("x", ["N", 16])], [io("y", ["N", 8])], weights)


def prune_2_of_4(w, axis):
    """Zero the two smallest of every four consecutive weights along axis."""
    moved = np.moveaxis(w, axis, -1)
    groups = moved.reshape(-1, 4).copy()
    np.put_along_axis(groups, np.argsort(np.abs(groups), axis=1)[:, :2], 0, axis=1)
    return np.ascontiguousarray(np.moveaxis(groups.reshape(moved.shape), -1, axis))


def weighted(kind, w, x_shape, y_shape, qdq_axis=None, **attrs):
    """One Conv or MatMul; qdq_axis adds symmetric INT8 Q/DQ, per channel on w."""
    nodes, weights, operands = [], {"w": w}, "x w"
    if qdq_axis is not None:
        others = tuple(a for a in range(w.ndim) if a != qdq_axis)
        scale = (np.abs(w).max(axis=others) / 127).astype(np.float32)
        weights.update(
            x_scale=np.float32(4 / 127), x_zero=np.int8(0), w_scale=scale, w_zero=np.zeros(scale.shape, np.int8)
        )
        nodes = [
            op("QuantizeLinear", "x x_scale x_zero", "xq"),
            op("DequantizeLinear", "xq x_scale x_zero", "xd"),
            op("QuantizeLinear", "w w_scale w_zero", "wq", axis=qdq_axis),
            op("DequantizeLinear", "wq w_scale w_zero", "wd", axis=qdq_axis),
        ]
        operands = "xd wd"
    nodes.append(op(kind, operands, "y", **attrs))
    return model(nodes, [io("x", x_shape)], [io("y", y_shape)], weights)


# Where the batch axis is, if there is one


@case
def plain_batch(rng):
    """Control: x [N,4] -> y [N,3], rows independent.

    Answer: max_batch_size > 0; x dims [4], y dims [3]; no warnings.
    """
    return dense(rng, ["N", 4], ["N", 3])


@case
def static_batch_1(rng):
    """Exported without dynamic axes.

    Answer: max_batch_size 0 (not 1); x dims [1,4], y dims [1,3]. Refuse a
    request for batching and advise re-export.
    """
    return dense(rng, [1, 4], [1, 3])


@case
def rank1_batch_only(rng):
    """One length in and one label out per row, both shaped [N].

    Answer: max_batch_size > 0; x dims [4]; length and label TYPE_INT64 with
    dims [1] and reshape { shape: [] }. Clients send and receive [N,1].
    """
    nodes = [
        op("Cast", "length", "lf", to=T.FLOAT),
        op("Unsqueeze", "lf axis", "column"),
        op("Add", "x column", "h"),
        op("MatMul", "h w", "logits"),
        op("ArgMax", "logits", "label", axis=1, keepdims=0),
    ]
    return model(
        nodes,
        [io("x", ["N", 4]), io("length", ["N"], T.INT64)],
        [io("label", ["N"], T.INT64)],
        {"axis": ints(1), "w": rand(rng, 4, 3)},
    )


@case
def scalar_input(rng):
    """A rank-0 gain beside a batched input.

    Answer: max_batch_size 0; x dims [-1,4], gain dims [1] with no reshape (an
    empty reshape is rejected without batching), y dims [-1,4]. Needs a backend
    with scalar support, added in late 2023; refuse for older ones.
    """
    return model([op("Mul", "x gain", "y")], [io("x", ["N", 4]), io("gain", [])], [io("y", ["N", 4])])


@case
def nonzero_output(rng):
    """Detector-like: one output row (batch index, anchor) per score over 0.5.

    Answer: max_batch_size 0; scores dims [-1,6], hits TYPE_INT64 dims [-1,2].
    The first axis of hits counts detections, not rows; all-zero input gives a
    valid empty result.
    """
    nodes = [
        op("Greater", "scores threshold", "keep"),
        op("NonZero", "keep", "found"),
        op("Transpose", "found", "hits", perm=[1, 0]),
    ]
    return model(nodes, [io("scores", ["N", 6])], [io("hits", ["K", 2], T.INT64)], {"threshold": np.float32(0.5)})


# Shapes say batchable, behaviour says otherwise


@case
def rows_mixed(rng):
    """Subtracts the mean over the batch; the shapes look perfectly batchable.

    Answer: max_batch_size 0; x and y dims [-1,4]; say that rows depend on each
    other. Batching would load and silently blend different requests.
    """
    nodes = [op("ReduceMean", "x", "mean", axes=[0]), op("Sub", "x mean", "y")]
    return model(nodes, [io("x", ["N", 4])], [io("y", ["N", 4])])


@case
def reshape_baked_batch(rng):
    """Declared [N,2,2] -> [N,3], but a Reshape to [1,4] fails for any N but 1.

    Answer: max_batch_size 0; x dims [1,2,2], y dims [1,3] (ONNX Runtime infers
    the 1). Refuse batching and name the Reshape node.
    """
    nodes = [op("Reshape", "x shape", "flat"), op("MatMul", "flat w", "y")]
    return model(nodes, [io("x", ["N", 2, 2])], [io("y", ["N", 3])], {"shape": ints(1, 4), "w": rand(rng, 4, 3)})


# Declarations that are wrong, missing or unusual


@case
def output_wrongly_static(rng):
    """Dynamic axes were set on the input only: y says [1,3] but has N rows.

    Answer: as shipped, max_batch_size 0; x dims [1,4], y dims [1,3], with a
    warning about y. After redeclaring y as [N,3] in a copy: max_batch_size > 0,
    x dims [4], y dims [3].
    """
    return dense(rng, ["N", 4], [1, 3])


@case
def output_undeclared(rng):
    """The output has a type but no shape. It is not a scalar.

    Answer: infer [N,3]; max_batch_size > 0; x dims [4], y dims [3]. The ONNX
    checker rejects this file but ONNX Runtime runs it, so do not refuse it.
    """
    return dense(rng, ["N", 4], None)


@case
def dim_zero(rng):
    """The batch axis is an explicit dim_value 0, meant as "any size".

    Answer: refuse as shipped: ONNX Runtime accepts only empty input and Triton
    rejects a 0 in dims. After renaming the axis in a copy: max_batch_size > 0,
    x dims [4], y dims [3]. Writing -1 in the config alone does not help.
    """
    return dense(rng, [0, 4], [0, 3])


@case
def initializers_as_inputs(rng):
    """The weights also appear in the graph's input list.

    Answer: max_batch_size > 0; the only input is x, dims [16]; y dims [8].
    """
    m = two_layers(rng)
    m.graph.input.extend(io(w.name, list(w.dims)) for w in m.graph.initializer)
    return m


@case
def unused_input(rng):
    """No node reads token_type_ids.

    Answer: max_batch_size > 0; x dims [4], token_type_ids TYPE_INT64 dims [4],
    y dims [3]. Keep the input and warn. For a plan, take the input list from
    the built engine.
    """
    m = dense(rng, ["N", 4], ["N", 3])
    m.graph.input.append(io("token_type_ids", ["N", 4], T.INT64))
    return m


@case
def odd_names(rng):
    """Names with colons, slashes, spaces, commas, quotes, a backslash, non-ASCII.

    Answer: max_batch_size > 0; every tensor dims [4]. Names must survive
    config.pbtxt escaping, builder arguments and sample files unchanged.
    """
    ins = ["serving/input:0", "left image, raw", 'the "gain"', "größe_入力"]
    outs = ["/head/Add_output_0", "onnx::it's\\out"]
    nodes = [op("Sum", ins, outs[:1]), op("Relu", outs[:1], outs[1:])]
    return model(nodes, [io(n, ["N", 4]) for n in ins], [io(n, ["N", 4]) for n in outs])


# Types


@case
def token_ids_gather(rng):
    """INT64 ids index a 50-row table; arbitrary integers are out of range.

    Answer: max_batch_size > 0; input_ids TYPE_INT64 dims [-1], y dims [-1,8].
    Generated ids must lie in [0,50). A plan needs a stated range for the
    sequence axis, and binds TYPE_INT32 on TensorRT 8.6 but TYPE_INT64 on 10.
    """
    return model(
        [op("Gather", "table input_ids", "y")],
        [io("input_ids", ["N", "S"], T.INT64)],
        [io("y", ["N", "S", 8])],
        {"table": rand(rng, 50, 8)},
    )


@case
def uint8_image(rng):
    """Raw NHWC pixels of any size, scaled inside the graph.

    Answer: max_batch_size > 0; image TYPE_UINT8 dims [-1,-1,3], y dims [4].
    Height and width must be at least 3, so a 1x1 sample or profile fails.
    """
    nodes = [
        op("Cast", "image", "f", to=T.FLOAT),
        op("Div", "f full", "unit"),
        op("Transpose", "unit", "nchw", perm=[0, 3, 1, 2]),
        op("Conv", "nchw w", "maps"),
        op("GlobalAveragePool", "maps", "pooled"),
        op("Flatten", "pooled", "y"),
    ]
    return model(
        nodes,
        [io("image", ["N", "H", "W", 3], T.UINT8)],
        [io("y", ["N", 4])],
        {"full": np.float32(255), "w": rand(rng, 4, 3, 3, 3)},
    )


@case
def fp16_io(rng):
    """Half precision at the interface.

    Answer: max_batch_size > 0; x dims [4], y dims [3], both TYPE_FP16. Clients
    must use binary tensor data, and comparisons need FP16 tolerances.
    """
    return model(
        [op("MatMul", "x w", "y")],
        [io("x", ["N", 4], T.FLOAT16)],
        [io("y", ["N", 3], T.FLOAT16)],
        {"w": rand(rng, 4, 3).astype(np.float16)},
    )


@case
def string_io(rng):
    """Appends a string to a row of strings.

    Answer: max_batch_size > 0; text dims [2], tag dims [1], tagged dims [3],
    all TYPE_STRING (BYTES to clients), compared exactly. Refuse a TensorRT plan.
    """
    return model(
        [op("Concat", "text tag", "tagged", axis=1)],
        [io("text", ["N", 2], T.STRING), io("tag", ["N", 1], T.STRING)],
        [io("tagged", ["N", 3], T.STRING)],
    )


@case
def sequence_output(rng):
    """One tensor output and one sequence-of-tensors output.

    Answer: refuse, naming "parts". The backend inspects every model output, so
    leaving it out of the config does not help; it must leave the graph.
    """
    m = dense(rng, ["N", 4], ["N", 3])
    m.graph.node.append(op("SplitToSequence", "y", "parts", axis=0))
    m.graph.output.append(helper.make_tensor_sequence_value_info("parts", T.FLOAT, None))
    return m


# Files and versions


@case
def external_one_file(rng):
    """All weights are in weights.onnx_data, at different offsets.

    Answer: max_batch_size > 0; x dims [16], y dims [8]. Copy the data file
    under its own name; refuse if it is missing or too short.
    """
    return two_layers(rng)


@case
def ir_version_11(rng):
    """A plain opset-17 model stamped IR version 11 by a newer exporter.

    Answer: refuse for a runtime whose limit is lower, naming both versions and
    offering a restamped copy (nothing here needs 11). Otherwise max_batch_size
    > 0; x dims [4], y dims [3].
    """
    return dense(rng, ["N", 4], ["N", 3], ir=11)


# Precision and sparsity


@case
def fp16_overflow_layernorm(rng):
    """A spelled-out LayerNorm whose squares pass 65504 on unit-scale input.

    Answer: max_batch_size > 0; x and y dims [16]. Warn before an FP16 build and
    keep Pow through Sqrt in FP32. Computed in FP16, rows collapse to zero, so a
    NaN check passes and only comparison with FP32 fails. A builder that fuses
    the pattern may avoid the overflow.
    """
    nodes = [
        op("Mul", "x gain", "big"),
        op("ReduceMean", "big", "mean", axes=[-1]),
        op("Sub", "big mean", "centred"),
        op("Pow", "centred two", "squares"),
        op("ReduceMean", "squares", "variance", axes=[-1]),
        op("Add", "variance eps", "safe"),
        op("Sqrt", "safe", "spread"),
        op("Div", "centred spread", "y"),
    ]
    weights = {"gain": 2000 + 100 * rand(rng, 16), "two": np.float32(2), "eps": np.float32(1e-5)}
    return model(nodes, [io("x", ["N", 16])], [io("y", ["N", 16])], weights)


def conv_24(qdq_axis):
    w = prune_2_of_4(rand(np.random.default_rng(24), 32, 32, 3, 3), axis=1)
    return weighted("Conv", w, ["N", 32, 8, 8], ["N", 32, 8, 8], qdq_axis, pads=[1] * 4)


def matmul_24(qdq_axis, axis=0):
    w = prune_2_of_4(rand(np.random.default_rng(24), 64, 64), axis)
    return weighted("MatMul", w, ["N", 64], ["N", 64], qdq_axis)


@case
def sparse_conv(rng):
    """Conv weights pruned 2:4 along input channels.

    Answer: max_batch_size > 0; x and y dims [32,8,8]. Report one 2:4 layer.
    Whether a sparse kernel is chosen is a separate fact, unlikely at this size.
    """
    return conv_24(None)


@case
def sparse_conv_qdq(rng):
    """The weights of sparse_conv behind INT8 Q/DQ.

    Answer: as sparse_conv, found through the Q/DQ pair. Quantization is
    explicit, so no calibration is needed.
    """
    return conv_24(0)


@case
def sparse_matmul(rng):
    """MatMul weights [K,M] pruned 2:4 along K, the summed axis.

    Answer: max_batch_size > 0; x and y dims [64]. Report one 2:4 layer.
    """
    return matmul_24(None)


@case
def sparse_wrong_axis(rng):
    """Half the MatMul weights are zero, but in groups along the output axis.

    Answer: max_batch_size > 0; x and y dims [64]. Report no 2:4 layer.
    """
    return matmul_24(None, axis=1)


def move_weights_out(m, folder, file_for):
    files = {}
    for tensor in m.graph.initializer:
        location = file_for(tensor.name)
        data = files.setdefault(location, bytearray())
        entries = {"location": location, "offset": len(data), "length": len(tensor.raw_data)}
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value))
        data.extend(tensor.raw_data)
        tensor.ClearField("raw_data")
        tensor.data_location = T.EXTERNAL
    for location, data in files.items():
        (folder / location).write_bytes(data)


def write(name, outdir):
    """Write one case under outdir and return the path of its model.onnx."""
    m = CASES[name](np.random.default_rng(zlib.crc32(name.encode())))
    m.graph.name = name
    folder = Path(outdir) / name
    folder.mkdir(parents=True, exist_ok=True)
    if name in EXTERNAL:
        move_weights_out(m, folder, EXTERNAL[name])
    path = folder / "model.onnx"
    onnx.save(m, str(path))
    return path
