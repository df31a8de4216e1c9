"""Graphs that ONNX Runtime does not load. Each verdict is also held to the native backend's, where there is one."""

import native
import numpy as np
import onnx
import onnxruntime
import pytest
import zoo
from conformance import native_server
from mutants import refusal
from onnx import helper, numpy_helper
from zoo import T, io, model, op

import tritongen
from tritongen.server.client import Client

AUTO = 'backend: "onnxruntime"\n'
CPU, GPU = (f"{AUTO}instance_group {{ kind: KIND_{kind} }}\n" for kind in ("CPU", "GPU"))
LIBRARY = 'model_operations { op_library_filename: "libown.so" }\n'
TENSORRT = 'optimization { execution_accelerators { gpu_execution_accelerator { name: "tensorrt" } } }\n'
WEIGHT = np.ones((4, 8192), np.float32)


def graph(nodes, kind=T.FLOAT, weights=None, functions=(), inputs=(), shape=("n", 4), **domains):
    made = model(nodes, [io("x", ["n", 4], kind), *inputs], [io("y", list(shape), kind)], weights)
    used = {node.domain: 1 for node in nodes if node.domain} | {k.replace("_", "."): v for k, v in domains.items()}
    made.opset_import.extend(helper.make_opsetid(*each) for each in used.items())
    made.functions.extend(functions)
    return made


def single(name, kind=T.FLOAT, **attributes):
    return graph([op(name, "x", "y", **attributes)], kind)


def branching(nodes_of_branch, kind=T.FLOAT, weights=(), **domains):
    branches = {
        f"{name}_branch": helper.make_graph(nodes_of_branch(name), name, [], [io(name, None, kind)], weights)
        for name in ("then", "else")
    }
    return graph([op("If", "c", "y", **branches)], kind, inputs=[io("c", [1], T.BOOL)], **domains)


def with_function(inner, kind=T.FLOAT, is_called=True):
    imports = [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]
    function = helper.make_function("local", "Block", ["a"], ["b"], [inner], imports)
    node = op("Block", "x", "y", domain="local") if is_called else op("Relu", "x", "y")
    return graph([node], kind, functions=[function], local=1, own=1)


def lowering(action="LOWER", **attributes):
    nodes = [op("StringNormalizer", "x", "y", case_change_action=action, **attributes)]
    return model(nodes, [io("x", ["n"], T.STRING)], [io("y", ["k"], T.STRING)])


def heavy(*nodes, kind=T.FLOAT):
    """It is large enough for lint to leave the weight in the file."""
    return graph([op("MatMul", "x w", "h"), *nodes], kind, {"w": WEIGHT}, shape=("n", 8192))


def forest():
    """Its thresholds are one large tensor attribute."""
    trees = 20_000
    ids, zeros = list(range(trees)), [0] * trees
    node = op(
        "TreeEnsembleRegressor",
        "x",
        "y",
        domain="ai.onnx.ml",
        n_targets=1,
        nodes_modes=["LEAF"] * trees,
        nodes_values_as_tensor=numpy_helper.from_array(np.zeros(trees, np.float32)),
        target_weights=[1.0] * trees,
        **dict.fromkeys(("nodes_treeids", "target_treeids"), ids),
        **dict.fromkeys(("nodes_nodeids", "nodes_featureids", "nodes_truenodeids", "nodes_falsenodeids"), zeros),
        **dict.fromkeys(("target_nodeids", "target_ids"), zeros),
    )
    return graph([node], shape=("n", 1), ai_onnx_ml=3)


def dead_branch():
    """Optimising removes the node that has no kernel."""
    made = branching(lambda name: [op("Identity" if name == "then" else "Relu", "x", name)], T.INT16)
    made.graph.input.pop()
    made.graph.initializer.append(numpy_helper.from_array(np.array([True]), "c"))
    return made


NMS = single("EfficientNMS_TRT", domain="TRT")
BF16_INSIDE = graph([op("Cast", "x", "a", to=T.BFLOAT16), op("Erf", "a", "b"), op("Cast", "b", "y", to=T.FLOAT)])
MIXED = heavy(op("Cast", "h", "i", to=T.INT64), op("Add", "h i", "y"))
# The model, its config, and the severity, the code and a part of the message of its one finding.
REFUSED = {
    "efficient_nms_lint": (NMS, AUTO + "max_batch_size: 4", "error operator-unknown TensorRT plugin"),
    "plugin without a domain": (single("BatchedNMS_TRT"), AUTO, "error operator-unknown TensorRT plugin"),
    "plugin with an accelerator on the CPU": (NMS, CPU + TENSORRT, "error operator-unknown TensorRT plugin"),
    "other domain": (single("Warp", domain="mmcv"), AUTO, "error operator-unknown 'mmcv'"),
    "later opset": (single("Gelu"), AUTO, "error operator-unknown needs opset 20"),
    "in a body": (
        branching(lambda name: [op("Warp", "x", name, domain="own")], own=1),
        AUTO,
        "error operator-unknown Warp",
    ),
    "in a function": (with_function(op("Warp", "a", "b", domain="own")), AUTO, "error operator-unknown Warp"),
    "integer without a kernel": (single("Relu", T.INT16), AUTO, "error kernel-missing 'Relu_y', which takes int16"),
    "no kernel in a body": (
        branching(lambda name: [op("Relu", "x", name)], T.INT16),
        AUTO,
        "error kernel-missing int16",
    ),
    "no kernel in a function": (with_function(op("Relu", "a", "b"), T.INT16), CPU, "error kernel-missing Relu"),
    "float without a kernel": (BF16_INSIDE, CPU, "error kernel-missing bfloat16"),
    "float that a GPU may have": (BF16_INSIDE, AUTO, "warning kernel-missing only on a GPU"),
    "type outside the schema": (single("Sqrt", T.INT64), AUTO, "error onnx-invalid types conflict"),
    "mixed types beside weights": (MIXED, AUTO, "error onnx-invalid types conflict"),
    "mixed types after a contrib node": (
        graph([op("Gelu", "x", "g", domain="com.microsoft"), op("Add", "g i", "y")], weights={"i": np.int64(1)}),
        AUTO,
        "error onnx-invalid types conflict",
    ),
    "output of another type": (single("Cast", to=T.INT32), AUTO, "error onnx-invalid types conflict"),
    "shapes that do not multiply": (heavy(op("MatMul", "h w", "y")), AUTO, "error onnx-invalid Incompatible dim"),
    "input that nothing makes": (heavy(op("Add", "h lost", "y")), AUTO, "error onnx-invalid 'lost'"),
    "unknown attribute": (single("Relu", slope=2), AUTO, "error onnx-invalid slope"),
    "absent locale": (lowering(locale="xx_XX.UTF-8"), AUTO, "warning locale-needed xx_XX.UTF-8"),
}
UNTRIED = {
    "string_locale_lint": (lowering(), AUTO, "warning locale-needed en_US.UTF-8"),
    "plugin in a domain that the accelerator ignores": (NMS, GPU + TENSORRT, "warning operator-unknown plugin"),
    "no CPU kernel, on a GPU": (single("Relu", T.INT16), GPU, "warning kernel-missing int16"),
    "operator from a library": (single("Warp", domain="own"), AUTO + LIBRARY, None),
    "plugin for the accelerator": (single("EfficientNMS_TRT", domain="trt.plugins"), AUTO + TENSORRT, None),
}
LOADED = {
    "contrib operator": single("Gelu", domain="com.microsoft"),
    "half precision, which is cast": single("Erf", T.FLOAT16),
    "operator that is a function": single("HardSwish"),
    "function": with_function(op("Relu", "a", "b")),
    "function that nothing calls": with_function(op("Warp", "a", "b", domain="own"), is_called=False),
    "dead branch": dead_branch(),
    "weights": heavy(op("Relu", "h", "y")),
    "weight in a Constant": graph(
        [op("Constant", "", "w", value=numpy_helper.from_array(WEIGHT)), op("MatMul", "x w", "y")], shape=("n", 8192)
    ),
    "forest": forest(),
    "no use for a locale": lowering("NONE", is_case_sensitive=1),
    "built-in locale": lowering(locale="C.UTF-8"),
}
TRIED = REFUSED | {name: (proto, CPU, None) for name, proto in LOADED.items()}
CASES = TRIED | UNTRIED


def write(root, proto, config=AUTO, name="m", **options):
    (root / name / "1").mkdir(parents=True)
    onnx.save(proto, root / name / "1/model.onnx", **options)
    (root / name / "config.pbtxt").write_text(config)
    return root


def described(root, **options):
    return [(f.severity, f.code, f.message) for f in tritongen.lint(root, **options).findings]


@pytest.mark.server
@pytest.mark.parametrize("name", CASES)
def test_findings(name, tmp_path, monkeypatch):
    monkeypatch.delattr(onnxruntime.capi.onnxruntime_inference_collection.Session, "run")
    proto, config, expected = CASES[name]
    found = described(write(tmp_path, proto, config), triton="25.06")
    if expected is None:
        assert found == []
        return
    severity, code, words = expected.split(" ", 2)
    assert [each[:2] for each in found] == [(severity, code)], found
    assert words in found[0][2]


@pytest.mark.server
def test_the_native_backend_gives_the_same_verdicts(tmp_path):
    program = native.tritonserver()
    for index, (proto, config, _) in enumerate(TRIED.values()):
        write(tmp_path, proto, config, f"m{index}")
    with native_server(program, tmp_path) as endpoint, Client(endpoint) as client:
        assert [name for index, name in enumerate(TRIED) if refusal(client, f"m{index}")] == list(REFUSED)


def test_every_unknown_operator_is_named_once(tmp_path):
    nodes = [op(kind, a, b, domain="own") for kind, a, b in (("P", "x", "a"), ("Q", "a", "b"), ("P", "b", "y"))]
    assert [message[:10] for _, _, message in described(write(tmp_path, graph(nodes)))] == ["The P node", "The Q node"]


@pytest.mark.parametrize(("operator", "codes"), [("Identity", []), ("Not", ["onnx-invalid"])])
def test_bodies_with_external_weights_of_one_name_are_judged(operator, codes, tmp_path):
    weights = [numpy_helper.from_array(np.ones((4, 4), np.float32), "w")]
    proto = branching(lambda name: [op("MatMul", "x w", f"{name}_h"), op(operator, f"{name}_h", name)], weights=weights)
    write(tmp_path, proto, save_as_external_data=True, size_threshold=0, location="weights")
    assert [code for _, code, _ in described(tmp_path)] == codes


@pytest.mark.server
def test_operators_and_ml_opsets_that_an_old_release_lacks(tmp_path):
    inputs = [io("at", ["n", 1], T.INT64), io("cos", [8, 2]), io("sin", [8, 2])]
    nodes = [op("RotaryEmbedding", "x at cos sin", "y", domain="com.microsoft")]
    rotary = model(nodes, [io("x", ["n", 1, 4]), *inputs], [io("y", ["n", 1, 4])])
    rotary.opset_import.extend([helper.make_opsetid("com.microsoft", 1), helper.make_opsetid("ai.onnx.ml", 4)])
    write(tmp_path, rotary)
    found = {name: [code for _, code, _ in described(tmp_path, triton=name)] for name in ("23.10", "23.11", "24.04")}
    assert found == {"23.10": ["operator-unknown", "onnx-too-new"], "23.11": ["onnx-too-new"], "24.04": []}


@pytest.mark.server
def test_an_opset_that_no_onnx_runtime_has_is_one_finding(tmp_path):
    write(tmp_path, model([op("Novel", "x", "y")], [io("x", [4])], [io("y", [4])], opset=99))
    for release in (None, "25.06"):
        assert [each[:2] for each in described(tmp_path, triton=release)] == [("error", "onnx-too-new")]


def test_a_damaged_operator_name_is_a_finding(tmp_path):
    (write(tmp_path, NMS) / "m/1/model.onnx").write_bytes(NMS.SerializeToString().replace(b"NMS", b"N\xffS"))
    assert [each[:2] for each in described(tmp_path)] == [("error", "onnx-invalid")]


def test_no_model_of_the_zoo_gets_a_finding_about_its_operators(tmp_path):
    for name in zoo.CASES:
        (tmp_path / "repo" / name).mkdir(parents=True)
        zoo.write(name, tmp_path / "zoo").parent.rename(tmp_path / "repo" / name / "1")
    found = described(tmp_path / "repo")
    assert [each for each in found if each[1] in ("operator-unknown", "kernel-missing", "onnx-invalid")] == []
