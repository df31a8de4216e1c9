"""Where a plan goes wrong. The stand-ins' plans have planted faults. No server runs them, so validation is planted."""

import json
import zipfile
from pathlib import Path
from types import SimpleNamespace as Names

import numpy as np
import onnx
import onnxruntime
import pytest
import zoo
from standins import wrong_plans
from support import DIGITS, codes

import tritongen
from tritongen.data.arrays import numpy_type
from tritongen.diagnosis import faults as plan_faults
from tritongen.diagnosis import search
from tritongen.plans import trials
from tritongen.plans.trials import narrowing_ranges
from tritongen.proving.tester import ModelTester
from tritongen.records.results import Check, OutputScore, Results, Validation
from tritongen.reports.sections import sections_of
from tritongen.validation.failures import Failure, save_failure

pytestmark = pytest.mark.server
LABELLED = {"data": DIGITS / "samples.npz", "calibration": DIGITS / "calibration.npz"}
IMPLICIT = {"precision": "int8", "quantization": {"mode": "implicit"}}


def chain(*kinds):
    """Its nodes are named after their operators and places: Relu0, MatMul1."""
    rng, nodes, weights = np.random.default_rng(0), [], {}
    for index, kind in enumerate(kinds):
        inputs = ["x" if index == 0 else f"t{index - 1}"]
        if kind in ("MatMul", "Add"):
            weights[f"w{index}"] = zoo.rand(rng, *((8, 8) if kind == "MatMul" else (8,)))
            inputs.append(f"w{index}")
        output = "y" if index == len(kinds) - 1 else f"t{index}"
        nodes.append(onnx.helper.make_node(kind, inputs, [output], f"{kind}{index}"))
    return zoo.model(nodes, [zoo.io("x", ["n", 8])], [zoo.io("y", ["n", 8])], weights)


LAYERS = ("MatMul", "Add", "Tanh", "MatMul", "Add", "Relu", "MatMul", "Add")


@pytest.fixture
def run(tmp_path, monkeypatch, trtexec):
    """`run`, whose validation fails on the first of the samples, or on a generated request."""

    def fail(tester, *_, **__):
        (subject,), score = tester.subjects, OutputScore(output="y", passed=False)
        (tensor,) = subject.interface.inputs
        rows = np.random.default_rng(1).standard_normal((4, *tensor.shape[1:]), np.float32)
        if subject.data:
            rows = np.load(subject.data.file)[tensor.name][:8]
        live = Names(subject=subject, evidence=Names(version=1), endpoint=Names(info=Names(kind="embedded", detail="")))
        replay = save_failure(live, "grpc", score, Failure({tensor.name: rows}, {}, {}))
        check = Check(name="grpc", status="failed", outputs=(score,), replay=replay)
        place = {"model": "m", "backend": "tensorrt", "arch": "sm89"}
        tester.journal.validations.append(Validation(**place, status="failed", checks=(check,)))

    def go(model, fault, version="8.6.1.6", builder=(), **options):
        monkeypatch.setenv("STANDIN_WRONG", json.dumps(fault))
        if not isinstance(model, Path):
            onnx.save(model, model := tmp_path / "m.onnx")
        builder = dict(builder) | ({"trtexec": trtexec(version)} if version else {})
        options = {"name": "m", "backend": "tensorrt", "arch": "sm89", "builder": builder} | options
        return tritongen.run(model, tmp_path / "repo", **options)

    monkeypatch.setattr(ModelTester, "serve_each", fail)
    return go


@pytest.fixture
def in_process(monkeypatch):
    """The search's jobs run in this process, which is many times quicker. Gives the graphs that it builds."""
    built = []

    def execute(runner, job):
        job.folder.mkdir()
        if job.request["action"] == "build":
            path, level = job.model / "model.onnx", job.request["options"].get("optimization_level", 3)
            built.append(onnx.load(path).graph)
            if "INT8" in job.request["precision_flags"] and not job.request["calibration"]:
                assert any(node.op_type == "QuantizeLinear" for node in built[-1].node)
            plan = bytes(28) + json.dumps({"graph": wrong_plans.compiled(path, level)}).encode()
            (job.folder / "model.plan").write_bytes(plan)
            return {}
        graph, answers = json.loads(job.files["model.plan"].read_bytes()[28:])["graph"], []
        kinds = {one.name: "f2" if "16" in one.type else "f4" for one in wrong_plans.session(graph).get_inputs()}
        with zipfile.ZipFile(job.folder / "answers.zip", "w") as archive:
            for number, inputs in enumerate(run["inputs"] for run in job.request["runs"]):
                feed = {n: np.fromfile(job.files[i["file"]], kinds[n]).reshape(i["shape"]) for n, i in inputs.items()}
                answers.append({})
                for name, array in wrong_plans.answers(graph, feed).items():
                    archive.writestr(f"{number}{name}", array.astype(numpy_type("FP32")).tobytes())
                    answers[-1][name] = {"file": f"{number}{name}", "shape": array.shape, "datatype": "FP32"}
        return {"answers": answers}

    monkeypatch.setattr(trials, "execute", execute)
    return built


def cures(fault):
    return [cure.change for cure in fault.cures if cure.status == "passed"]


def finding(results):
    (found,) = (finding for finding in results.findings if finding.code.startswith("fault-"))
    return found


def shows_the_fault(fault):
    feed, right = dict(np.load(fault.input)), onnx.load(fault.graph)
    onnx.checker.check_model(right)
    (expected,) = onnxruntime.InferenceSession(fault.graph).run(None, feed)
    (found,) = wrong_plans.answers(wrong_plans.compiled(fault.graph, 3), feed).values()
    return not np.allclose(found, expected, atol=0.01)


@pytest.mark.parametrize("version", ["8.6.1.6", "10.11.0.33"])
def test_a_fault_that_needs_two_nodes_fused(version, run, in_process):
    results = run(chain(*LAYERS), {"node": "Add4", "fused_with": "MatMul3"}, version, precision="fp16")
    (fault,) = results.faults
    assert (fault.node, fault.operator, fault.graph_nodes) == ("Add4", "Add", ("MatMul3", "Add4")), fault
    assert fault.input_origin == "generated" and shows_the_fault(fault) and fault.is_repeatable
    assert all(len(graph.output) == 1 for graph in in_process) and fault.builds == len(in_process)
    # Only in a graph that has types does keeping a node put a Cast between the two.
    assert cures(fault) == (['arch_keep: {sm89: ["Add4"]}'] if version.startswith("10") else [])
    assert "first at Add node 'Add4'" in finding(results).message


def test_a_fault_that_only_an_optimization_level_cures(run, in_process):
    results = run(chain(*LAYERS), {"node": "Tanh2", "levels": [0, 2]}, builder={"optimization_level": 2})
    (fault,) = results.faults
    assert (fault.node, fault.graph_nodes) == ("Tanh2", ("Tanh2",))
    assert cures(fault) == ["builder: {optimization_level: 3}"] and len(fault.cures) == 4
    assert Results.load(Path(results.path)).faults == results.faults
    page = Path(results.reports[0]).read_text()
    assert "Cures tried" in page and "Tanh2" in page and results.exit_code == 1


def test_a_fault_in_the_quantized_digits_model(run, in_process, tmp_path):
    results = run(DIGITS / "model.onnx", {"node": "/10/Gemm", "quantized": True}, precision="int8", **LABELLED)
    (fault,) = results.faults
    assert (fault.node, cures(fault)) == ("/10/Gemm", ['arch_keep: {sm89: ["/10/Gemm"]}']), fault
    assert len(fault.graph_nodes) <= 5 and fault.input_origin == "generated" and shows_the_fault(fault)


@pytest.mark.parametrize("keeps", [False, True])
def test_an_input_from_the_samples_stays_out_of_the_results(keeps, run, in_process, tmp_path, monkeypatch, own_cache):
    """This fault needs a whole number, which no generated input has."""
    answers = wrong_plans.answers

    def wrong_on_samples(graph, feed):
        sign = -1 if any((array == 7).any() for array in feed.values()) else 1
        return {name: sign * array for name, array in answers(graph, feed).items()}

    monkeypatch.setattr(wrong_plans, "answers", wrong_on_samples)
    np.savez(tmp_path / "x.npz", x=np.arange(64, dtype=np.float32).reshape(8, 8))
    options = {"keep_samples": tmp_path / "kept"} if keeps else {}
    (fault,) = run(chain("MatMul", "Add"), {}, data=tmp_path / "x.npz", **options).faults
    assert (fault.node, fault.input_origin) == ("MatMul0", "real") and (np.load(fault.input)["x"] == 7).any()
    assert Path(fault.input).is_relative_to(tmp_path / "kept" if keeps else own_cache)
    assert not list((tmp_path / "repo-results").rglob("*.npz"))


@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"precision": "int8"}, IMPLICIT])
def test_a_plan_that_is_right_by_itself_costs_no_build(options, run, in_process):
    results = run(DIGITS / "model.onnx", {}, **LABELLED, **options)
    assert finding(results).code == "fault-not-located" and "computes its graph" in finding(results).message
    assert not in_process


def test_no_cure_is_claimed_for_a_fault_that_a_new_build_lacks(run, in_process, tmp_path):
    results = run(chain(*LAYERS), {"node": "Tanh2", "once": str(tmp_path / "built")})
    assert results.faults[0].is_repeatable is False and "no cure is confirmed" in finding(results).remedy
    assert results.faults[0].node is None and finding(results).code == "fault-not-located"
    again = run(chain(*LAYERS), {"node": "Tanh2", "once": str(tmp_path / "built")})
    assert [build.status for build in (*results.builds, *again.builds)] == ["built", "built"]


def test_at_its_limit_it_says_what_it_knows(run, in_process, monkeypatch):
    monkeypatch.setattr(plan_faults, "MAX_BUILDS", 4)
    monkeypatch.setattr(search, "_MOST_AT_ONCE", 2)
    results = run(chain(*LAYERS), {"node": "Add4"})
    assert "at a node from 'MatMul3' to 'Add4'" in finding(results).message and len(in_process) == 4
    assert "stopped at its limit" in finding(results).message and shows_the_fault(results.faults[0])


def test_the_verdict_is_the_same_without_it_or_if_it_breaks(run, monkeypatch):
    model, fault = chain("Relu"), {"node": "Relu0"}
    off, late = run(model, fault, locate=False), run(model, fault, locate_timeout=1e-9)
    monkeypatch.setattr(trials, "execute", lambda *_: 1 / 0)
    broken = run(model, fault)
    assert off.faults == () and "stopped at its limit" in late.faults[0].stopped
    assert "ZeroDivisionError" in broken.faults[0].stopped
    assert {(results.exit_code, *codes(results, "error")) for results in (off, late, broken)} == {(1,)}
    with pytest.raises(tritongen.BadInput, match="above 0"):
        run(model, fault, locate_timeout=0)


@pytest.mark.parametrize(("version", "builds"), [("8.6.1.6", 1), ("11.1.0.106", 0)])
def test_through_trtexec(version, builds, run, monkeypatch):
    """Every version runs the plan that failed. One build is enough to tell two nodes apart."""
    monkeypatch.setattr(plan_faults, "MAX_BUILDS", builds)
    (fault,) = run(chain("MatMul", "Tanh"), {"node": "Tanh1"}, version).faults
    assert "times the error" in fault.detail and fault.node == ("Tanh1" if builds else None), fault


@pytest.mark.parametrize(("tensorrt", "builds"), [("8", 1), ("11", 0)], indirect=["tensorrt"])
def test_through_the_api(run, tensorrt, builds, monkeypatch):
    monkeypatch.setattr(plan_faults, "MAX_BUILDS", builds)
    (fault,) = run(chain("MatMul", "Tanh"), {"node": "Tanh1"}, None).faults
    assert "times the error" in fault.detail and fault.node == ("Tanh1" if builds else None), fault


@pytest.mark.parametrize("width", [1, 3, 8])
def test_the_search_over_prefixes(width):
    for first in range(30):

        def fail(indices, first=first):
            return [None if index == 11 else index >= first for index in indices]

        ranges = list(narrowing_ranges(30, fail, width))
        assert ranges[-1] == ((11, 12) if first in (11, 12) else (first, first))
        assert all(low <= first <= high for low, high in ranges) and len(ranges) <= {1: 7, 3: 5, 8: 3}[width]


def test_the_terminal_shows_the_cures(run, in_process):
    results = run(chain("Relu"), {"node": "Relu0", "levels": [3]})
    shown = {title: blocks for title, blocks, _ in sections_of(results, brief=True)}
    assert ["builder: {optimization_level: 2}", "passed", ""] in shown["Cures tried"][0].rows
    assert finding(results) in shown["Warnings"][0].findings
