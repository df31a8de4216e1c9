"""What a failed build says. TensorRT-RTX really refuses these graphs."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from refused_graphs import bert_mask, deep, graph, in_a_branch, nms_rows, uint8_transpose
from support import codes

import tritongen
from tritongen.graph.cutting import Cutter
from tritongen.plans import narrowing
from tritongen.plans.causes import NodeFacts, causes, known_cause
from tritongen.records.model import ModelRecord, Toolchain
from tritongen.targets.tensorrt import Feature

pytestmark = pytest.mark.server
SCATTER = 'ScatterElements<reduction="add", axis=1>(a, places, updates)'
SCATTERED = {"places": np.zeros((1, 1, 4), np.int64), "updates": (1, 1, 4)}
LOOP = f"""[loop] y = Loop(count, go, x) <body = b (int64 i, bool c, float[n,4,4] v) => (bool d, float[n,4,4] w) {{
    d = Identity(c) a = Relu(v) e = {SCATTER} w = Tanh(e) }}>"""
DIVIDES_BY_ZERO = """s = Shape(x) four = Gather(s, one) zero = Sub(four, four) [bad] d = Div(four, zero)
    f = Cast<to=1>(d) p = Mul(x, f)"""

REFUSED = {
    "nms_rows": (
        nms_rows(),
        "cannot build NonMaxSuppression. At ONNX NonMaxSuppression node 'nms':",
        "--backend tensorrt ",
    ),
    "uint8_transpose": (
        uint8_transpose(),
        "UINT8 only .* At ONNX Transpose node 'to_nchw':",
        "--fix-graph.*Cast before",
    ),
    "uint8 arithmetic": (
        graph("[bad] t = Transpose<perm=[0,2,1]>(x) s = Add(t, t) y = Cast<to=1>(s)", "uint8[n,4,4]"),
        "UINT8 only .* node 'bad':",
        "^Export the model so that it casts",
    ),
    "operator": (
        graph("a = Relu(x) y = Det(a)", y="float[n]"),
        "not have Det. At ONNX Det node with output 'y':",
        "onnxruntime",
    ),
    "contrib": (
        graph("[bad] y = com.microsoft.FastGelu(x)"),
        "FastGelu is an operator of ONNX Runtime.*'bad'",
        "standard operators",
    ),
    "strings": (graph("[bad] a = Cast<to=8>(x) y = Cast<to=1>(a)"), "no strings. At ONNX Cast node 'bad':", "ensemble"),
    "top k": (
        graph("[bad] y, i = TopK(x, k)", "float[n,5000]", "float[n,4000]", k=[4000]),
        "at most 3840. At ONNX TopK node 'bad':",
        "Lower K",
    ),
    "in an If": (
        in_a_branch(
            "[bad] s = NonMaxSuppression(x, x, k) f = Cast<to=1>(s) p = Unsqueeze(f, zero)", 1e30, k=[3], zero=[0]
        ),
        "depends on the data. At ONNX NonMaxSuppression node 'bad', inside If node 'choice':",
        "out of the body",
    ),
    "in a Loop": (
        graph(LOOP, count=np.int64(2), go=np.array(True), **SCATTERED),
        "At ONNX ScatterElements node with output 'e', inside Loop node 'loop':",
        "onnxruntime",
    ),
    "crash": (
        in_a_branch(DIVIDES_BY_ZERO, 1e30, one=[1]),
        "crashed. At ONNX Div node 'bad', inside If node 'choice': The builder was killed by SIGFPE",
        "another version",
    ),
}


@pytest.fixture
def build_rtx(save, tmp_path):
    pytest.importorskip("tensorrt_rtx", minversion="1.7", reason="other versions refuse other graphs")

    def go(model, arch="sm86", **options):
        source = model if isinstance(model, Path) else save(model)
        return tritongen.build(source, tmp_path / "repo", backend="tensorrt_rtx", arch=arch, **options)

    return go


def errors(results):
    return [finding for finding in results.findings if finding.severity == "error"]


def saved_graph(finding):
    return Path(re.search(r"is saved as (\S+\.onnx)\.", finding.remedy)[1])


@pytest.mark.parametrize("case", REFUSED)
def test_the_node_the_cause_and_the_remedy_are_named(case, build_rtx):
    model, message, remedy = REFUSED[case]
    results = build_rtx(model)
    (error,) = errors(results)
    assert (results.exit_code, error.code) == (1, "build-failed")
    assert re.search(message, error.message) and re.search(remedy, error.remedy)
    assert "driver" not in error.message + error.remedy.partition("A graph of")[0]
    onnx.checker.check_model(saved_graph(error))


def test_a_node_that_tensorrt_does_not_name_is_found_once_and_saved_alone(build_rtx, tmp_path):
    onnx.save(deep(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    first, second = errors(build_rtx(tmp_path / "m.onnx", "sm86,sm89"))
    assert "At ONNX ConvTranspose node 'middle':" in first.message == second.message
    (path,) = (tmp_path / "repo-results/failures").glob("*.onnx")
    assert saved_graph(first) == saved_graph(second) == path
    cut = onnx.load(path).graph
    (kernel,) = (tensor for tensor in deep().graph.initializer if tensor.name == "kernel")
    assert ([node.name for node in cut.node], [t.raw_data for t in cut.initializer]) == (["middle"], [kernel.raw_data])
    (answer,) = onnxruntime.InferenceSession(path).run(None, {"r15": np.ones((3, 2, 4, 4), np.float32)})
    assert answer.shape == (3, 2, 9, 9)


def test_a_search_that_runs_out_of_builds_says_how_far_it_got(build_rtx, monkeypatch):
    monkeypatch.setattr(narrowing, "MAX_BUILDS", 2)
    (error,) = errors(build_rtx(deep()))
    assert "At ONNX" not in error.message
    assert error.message.endswith(
        "after 2 builds. It lies between ConvTranspose node 'middle' and Relu node with output 'y'."
    )


def test_a_search_ends_with_its_time(build_rtx, monkeypatch):
    monkeypatch.setattr(narrowing, "MAX_SECONDS", 0)
    (error,) = errors(build_rtx(deep()))
    assert error.message.endswith("The search for the node stopped after 0 builds.")


def test_no_node_is_blamed_for_a_builder_that_fails_on_every_graph(build, monkeypatch):
    monkeypatch.setenv("STANDIN_FAULT_75", "crash")
    (error,) = errors(build(arch="T4"))
    assert "A graph of one Relu fails in the same way" in error.message and "At ONNX" not in error.message


def test_the_plan_of_a_uint8_input_builds_with_the_flag(build_rtx, tmp_path):
    results = build_rtx(uint8_transpose(), fix_graph=True, precision="fp16")
    assert results.passed and "graph-fixed" in codes(results)
    assert results.models[0].inputs[0].datatype == "UINT8"


@pytest.mark.parametrize(("version", "rewritten"), [("8.5.3.1", ("flat", "picked", "row")), ("10.11.0.33", ())])
def test_booleans_are_rewritten_only_for_a_version_that_lacks_them(version, rewritten, build, save, tmp_path):
    assert build(save(bert_mask()), version, arch="T4", fix_graph=True).passed
    (record,) = (tmp_path / "repo/m").glob("tritongen.json")
    assert ModelRecord.load(record).interface.edits.widened == rewritten


def test_a_boolean_flatten_is_blamed_though_the_gather_after_it_fails(build, save, monkeypatch):
    def at_the_gather(plan_build, *_):
        cutter = Cutter(plan_build.graph.model.path, [])
        return narrowing.Narrowed(cutter, next(at for at, node in cutter.nodes.items() if node.op_type == "Gather"))

    monkeypatch.setenv("STANDIN_FAULT_75", "crash")
    monkeypatch.setattr(narrowing, "narrow", at_the_gather)
    (error,) = errors(build(save(bert_mask()), "8.5.3.1", arch="T4"))
    assert "Flatten node 'flatten'" in error.message and "--fix-graph" in error.remedy


def test_a_plugin_that_the_builder_lacks_is_explained():
    error, rtx = "Plugin not found, are the plugin name, version, and namespace correct?", "tensorrt_rtx"
    nms = known_cause(error, Toolchain(library=rtx, version="1.7.1"), "sm86", NodeFacts("EfficientNMS_TRT", "TRT"))
    own = known_cause(error, Toolchain(library="tensorrt", version="10.3"), "sm86", NodeFacts("Mine", "example"))
    assert "--backend tensorrt" in nms.remedy and "plugins:" in own.remedy


def test_every_known_cause_can_be_matched_and_shown():
    for cause in causes():
        re.compile(cause.says), re.compile(cause.domain)
        assert cause.lacks is None or cause.lacks in Feature.__members__
        assert cause.type is None or cause.type in onnx.TensorProto.DataType.keys()  # noqa: SIM118
        assert all(text.format(tensorrt="T", operator="O").endswith(".") for text in (cause.cause, cause.remedy))
