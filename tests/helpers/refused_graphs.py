"""Small graphs that ONNX Runtime runs and TensorRT refuses, or that `--fix-graph` rewrites."""

import numpy as np
import onnx
import onnx.parser


def graph(body, x="float[n,4,4]", y="float[n,a,b]", opset=17, **weights):
    """From `x` to `y`, in ONNX's text format. A weight is its values, or as a tuple the shape of random ones."""
    header = f'<ir_version: 8, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} g ({x} x) => ({y} y) {{ {body} }}")
    random = np.random.default_rng(0)
    for name, given in weights.items():
        array = (random.normal(size=given) * 0.3).astype(np.float32) if isinstance(given, tuple) else given
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def in_a_branch(body, threshold=0, **weights):
    """The body makes `p` from `x`, and runs if an input is above the threshold."""
    branches = (
        f"then_branch = t () => (float[a,b,c] p) {{ {body} }}, else_branch = e () => (float[n,4,4] q) {{ q = Tanh(x) }}"
    )
    nodes = f"m = ReduceMax<keepdims=0>(x) above = Greater(m, threshold) [choice] y = If(above) <{branches}>"
    return graph(nodes, threshold=np.float32(threshold), **weights)


def bare_squeeze():
    return graph("z = Conv(x, w) [bare] y = Squeeze(z)", "float[n,3,4,4]", "float[n,5]", w=(5, 3, 4, 4))


def uint8_transpose():
    body = "[to_nchw] t = Transpose<perm=[0,3,1,2]>(x) f = Cast<to=1>(t) y = Conv(f, w)"
    return graph(body, "uint8[n,8,8,3]", "float[n,4,8,8]", w=(4, 3, 1, 1))


def nms_rows():
    body = """b0 = MatMul(x, wb) boxes = Abs(b0) raw = MatMul(x, ws) p = Sigmoid(raw) s = Transpose<perm=[0,2,1]>(p)
        [nms] sel = NonMaxSuppression<center_point_box=1>(boxes, s, most, iou, least)
        at = Gather<axis=1>(sel, cols) kept = GatherND(boxes, at) sf = Cast<to=1>(sel) y = Concat<axis=1>(sf, kept)"""
    limits = {"most": [10], "iou": np.float32([0.5]), "least": np.float32([0.6]), "cols": [0, 2]}
    return graph(body, "float[batch,20,8]", "float[batch,7]", wb=(8, 4), ws=(8, 2), **limits)


def bert_mask():
    """As PyTorch exports the indexing of a boolean attention mask."""
    body = """mask = Cast<to=9>(x) [flatten] flat = Flatten<axis=2>(mask) picked = Gather(flat, places)
        row = Reshape(picked, shape) both = And(row, mask) y = Cast<to=1>(both)"""
    return graph(body, "int64[n,4]", "float[n,4]", places=[3, 2, 1, 0], shape=[1, 4])


def deep(blocks=15):
    """TensorRT-RTX refuses the ConvTranspose in the middle, and does not say so."""
    layers = [f"a{n} = Mul(r{n}, w) r{n + 1} = Tanh(a{n})" for n in range(2 * blocks)]
    layers[blocks] = f"[middle] r{blocks + 1} = ConvTranspose<strides=[2,2], dilations=[2,2]>(r{blocks}, kernel)"
    body = f"r0 = Relu(x) {' '.join(layers)} y = Relu(r{2 * blocks})"
    return graph(body, "float[n,2,4,4]", "float[n,2,9,9]", w=(2, 1, 1), kernel=(2, 2, 2, 2))
