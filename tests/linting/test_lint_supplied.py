"""States and ragged batches. Lint is held to the conformance cases, whose verdicts are the native backend's."""

import onnx
import pytest
import ragged_cases
import sequence_cases
from conformance import tensor
from onnx_cases import config
from ragged_cases import RAGGED, batch_input
from sequence_cases import X1, X4, Y4, sequences, state
from zoo import T, io, model, op

import tritongen

pytestmark = pytest.mark.server
MODELS = sequence_cases.MODELS | ragged_cases.MODELS
CONFORMANCE = sequence_cases.cases(config) | ragged_cases.cases(config)
FLAGGED = {
    "state_order": "error state-pairing 'mem_len_next' to 'mem' instead of 'mem_len'",
    "growing_state_beside_an_empty_slot": "warning state-unsafe without comparing the shapes",
    "growing_state_in_one_buffer": "warning state-unsafe never updates the shape",
    "state_that_starts_empty": "error sequence-state not at 0",
    "state_that_the_model_lacks": "error tensor-unknown 'absent'",
    "control_of_another_shape": "error dims-mismatch control 'mem'",
    "batch_input_of_another_type": "error type-mismatch 'ends' is TYPE_INT32",
}
LINE, SUMS = tensor("input", "v", [-1], more=RAGGED), tensor("output", "y", [1])
MEM = state("mem", [4])
WARMUP = """model_warmup { name: "w" batch_size: 1
  inputs { key: "x" value { data_type: TYPE_FP32 dims: [4] zero_data: true } } }"""
MORE = {
    "no initial state": ("summing", X4 + Y4 + sequences(state("mem", [4], None)), "warning state-unsafe uninitialised"),
    "state that is listed": (
        "summing",
        X4 + Y4 + tensor("output", "mem_next", [4]) + sequences(MEM),
        "warning state-unsafe but the first",
    ),
    "warm-up": ("summing", X4 + Y4 + sequences(MEM) + WARMUP, "error warmup implicit state"),
    "-1 on a fixed axis": (
        "summing",
        X4 + Y4 + sequences(state("mem", [-1], first_dims=[1])),
        "error dims-mismatch starts as [1, 1]",
    ),
    "longer first state": (
        "growing",
        X1 + tensor("output", "y", [-1]) + sequences(state("mem", [-1], first_dims=[3])),
        "warning sequence-state the rest is lost",
    ),
    "state of another type": (
        "summing",
        X4 + Y4 + sequences(state("mem", [4], kind="FP16")),
        "error type-mismatch 'mem' is TYPE_FP16",
    ),
    "kind of another rank": (
        "running_sums",
        LINE + SUMS + batch_input("ends", "ITEM_SHAPE"),
        "error dims-mismatch batch input is [-1, 1]",
    ),
}


def linted(root, proto, text, files=()):
    (root / "m/1").mkdir(parents=True)
    onnx.save(proto, root / "m/1/model.onnx")
    (root / "m/config.pbtxt").write_text(text)
    for name in files:
        (root / "m" / name).parent.mkdir()
        (root / "m" / name).write_bytes(files[name])
    return tritongen.lint(root, triton="25.06").findings


def assert_has(findings, expected):
    severity, code, words = expected.split(" ", 2)
    assert any((f.severity, f.code) == (severity, code) and words in f.message for f in findings), findings


@pytest.mark.parametrize("name", [name for name, case in CONFORMANCE.items() if case.model in MODELS])
def test_the_conformance_cases(name, tmp_path):
    case = CONFORMANCE[name]
    findings = linted(tmp_path, MODELS[case.model], case.config, case.side_files)
    if name in FLAGGED or case.faulty or case.refusal:
        assert_has(findings, FLAGGED[name])
    else:
        assert findings == ()


@pytest.mark.parametrize("name", MORE)
def test_more_faults(name, tmp_path):
    source, text, expected = MORE[name]
    assert_has(linted(tmp_path, MODELS[source], config(2, text)), expected)


def test_ragged_rank2(tmp_path):
    nodes = [op("Cast", "ids", "f", to=T.FLOAT), op("ReduceMean", "f", "y", axes=[1])]
    proto = model(nodes, [io("ids", ["n", "t"], T.INT64)], [io("y", ["n", 1])])
    ends = batch_input("ends", "ACCUMULATED_ELEMENT_COUNT", source="ids")
    findings = linted(tmp_path, proto, config(8, tensor("input", "ids", [-1], "INT64", RAGGED), SUMS, ends))
    assert len(findings) == 2
    assert_has(findings, "error dims-mismatch 'ids' must be [-1] in the model, but it is [-1, -1]")
    assert_has(findings, "error tensor-unknown the model has no input 'ends'")


@pytest.mark.parametrize(
    ("pairs", "is_swapped"),
    [
        ({"h2": "o2", "h10": "o10"}, False),
        ({"b": "b_next", "a": "a_next"}, False),
        ({"h": "hn", "c": "cn"}, False),
        ({"a": "z", "b": "w"}, True),
        ({"B": "b2", "a": "a2"}, True),
    ],
)
def test_names_are_sorted_by_their_bytes(pairs, is_swapped, tmp_path):
    nodes = [op("Relu", "x", "y"), *(op("Relu", name, output) for name, output in pairs.items())]
    inputs, outputs = ([io(name, ["n", 4]) for name in names] for names in (["x", *pairs], ["y", *pairs.values()]))
    text = config(2, X4, Y4, sequences(*(state(name, [4], output=output) for name, output in pairs.items())))
    assert [f.code for f in linted(tmp_path, model(nodes, inputs, outputs), text)] == ["state-pairing"] * is_swapped


def test_states_and_ragged_inputs_against_the_record_of_a_plan(save, tmp_path):
    root = tmp_path / "repo"
    tritongen.build(save(MODELS["summing"]), root, name="m", backend="tensorrt_rtx", arch="sm86", max_batch_size=2)
    head = 'backend: "tensorrt_rtx"\nmax_batch_size: 2\ncc_model_filenames {{ key: "8.6" value: "{}" }}\n'
    head = head.format(next(root.glob("m/1/*.plan")).name)

    def findings(*parts):
        (root / "m/config.pbtxt").write_text(head + "".join(parts))
        return [finding for finding in tritongen.lint(root).findings if finding.severity == "error"]

    assert findings(X4, Y4, sequences(MEM)) == []
    assert_has(findings(X4, Y4, sequences(state("mem", [5]))), "error dims-mismatch 'mem'")
    assert_has(findings(X4, Y4, sequences(state("mem", [4], output="lost"))), "error tensor-unknown 'lost'")
    assert_has(findings(tensor("input", "x", [-1], more=RAGGED), Y4, sequences(MEM)), "error dims-mismatch ragged")
