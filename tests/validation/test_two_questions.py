"""Both questions, from `build` to the verdict of `validate` on the embedded Triton."""

import numpy as np
import onnx
import pytest
from kernel_stand_ins import sum_in_half
from onnxruntime.quantization import QuantType, quantize_dynamic
from small_models import linear, samples, weights, written
from support import DIGITS, codes
from text_models import encoder
from zoo import io, model, op

import tritongen
from tritongen.graph.reference import Reference
from tritongen.graph.source import open_source
from tritongen.inference import loading
from tritongen.precision.editable_graph import EditableGraph

pytestmark = pytest.mark.server
ONNX = {"backend": "onnxruntime"}


def statuses(results):
    return {validation.model: validation.status for validation in results.validations}


def finding_on(results, subject):
    return next(finding for finding in results.findings if finding.subject == subject and finding.severity == "error")


def serve_in_place(repository, name, source, **options):
    """Puts the same conversion of another source in the place of a model's file."""
    other = repository.parent / "other"
    tritongen.build(source, other, name=name, **ONNX, **options)
    (other / name / "1/model.onnx").replace(repository / name / "1/model.onnx")


def doubling():
    nodes = [op("MatMul", "x v", "t"), op("MatMul", "t w", "u"), op("MatMul", "u head", "y")]
    constants = {"v": 2 * np.eye(8, dtype=np.float32), "w": weights(8, 8) / 1000, "head": weights(8, 4)}
    return model(nodes, [io("x", ["N", 8])], [io("y", ["N", 4])], constants)


def test_samples_at_the_end_of_the_file_count_for_the_ranges(save, tmp_path):
    small = np.abs(weights(1500, 8, seed=1)) * 100
    whole = samples(tmp_path / "whole.npz", x=np.concatenate([small, 200 * small[:20]]))
    options = {"precision": "fp16", **ONNX}
    built = tritongen.build(save(doubling()), tmp_path / "r", name="ranged", data=whole, **options)
    assert "would overflow in half precision" in built.findings[0].message
    first = samples(tmp_path / "first.npz", x=small)
    tritongen.build(save(doubling()), tmp_path / "r", name="unranged", data=first, **options)
    results = tritongen.validate(tmp_path / "r", data=whole)
    assert statuses(results) == {"ranged": "passed", "unranged": "failed"}
    assert "The CPU computes FP16 in FP32. With real FP16" in finding_on(results, "unranged").message


def wrong_at(rows, length):
    """Negates its answer for requests of this shape. 0 stands for any size."""
    nodes = [op("Shape", "x", "s"), op("Mul", "s asked", "t"), op("Equal", "t sizes", "e")]
    nodes += [op("Cast", "e", "f", to=1), op("ReduceMin", "f", "all"), op("Mul", "all two", "g")]
    nodes += [op("Sub", "one g", "sign"), op("Mul", "x sign", "y")]
    sizes = np.int64([rows, length, 0])
    constants = {"sizes": sizes, "asked": np.sign(sizes), "one": np.float32(1), "two": np.float32(2)}
    return model(nodes, [io("x", ["N", "S", 4])], [io("y", ["N", "S", 4])], constants)


def test_the_shapes_that_clients_send_are_tried(save, tmp_path):
    faults = {"long_row": (1, 512), "short_batch": (32, 1), "at_128": (0, 128), "at_384": (0, 384), "right": (0, 999)}
    for name, fault in faults.items():
        shapes = {"x": "1x1x4:8x24x4:32x512x4"}
        tritongen.build(save(wrong_at(0, 999)), tmp_path / "r", name=name, shapes=shapes, **ONNX)
        onnx.save(wrong_at(*fault), tmp_path / f"r/{name}/1/model.onnx")
    assert statuses(tritongen.validate(tmp_path / "r")) == dict.fromkeys(faults, "failed") | {"right": "passed"}


def test_a_score_below_its_min_is_not_called_a_loss(tmp_path):
    matrix, x = weights(32, 10), weights(100, 32, seed=1)
    labels = (x @ matrix).argmax(1)
    labels[:10] = (labels[:10] + 1) % 10
    data = samples(tmp_path / "d.npz", x=x, labels=labels)
    tritongen.build(linear(tmp_path / "m.onnx", matrix), tmp_path / "r", data=data, **ONNX)
    results = tritongen.validate(tmp_path / "r", metrics=[{"kind": "top_k", "min": 0.99}])
    (error,) = (finding for finding in results.findings if finding.severity == "error")
    assert error.message.startswith("It scores below the `min` of the spec: top-1 is 0.9000")


def test_the_failure_names_its_question_and_does_not_blame_labels_that_fit(tmp_path):
    matrix, x = weights(32, 10), weights(600, 32, seed=1)
    data = samples(tmp_path / "d.npz", x=x, labels=(x @ matrix).argmax(1))
    options = {"precision": "int8", "data": data, "calibration": data, "max_drop": 0.05}
    tritongen.build(linear(tmp_path / "good.onnx", matrix), tmp_path / "r", name="m", **ONNX, **options)
    serve_in_place(tmp_path / "r", "m", linear(tmp_path / "bad.onnx", np.roll(matrix, 3, 1)), **options)
    results = tritongen.validate(tmp_path / "r")
    first, second = (finding for finding in results.findings if finding.severity == "error")
    assert first.message.startswith("The server does not compute this conversion")
    assert "times the error that INT8 should have on this model" in first.message
    assert second.message.startswith("It loses more than its budget")
    assert not any(word in finding.remedy for finding in results.findings for word in ("label", "tolerance"))


def test_a_model_and_the_ensemble_around_it_get_the_same_verdict(tmp_path):
    matrix = weights(32, 10)
    data = samples(tmp_path / "d.npz", x=weights(1000, 32, seed=1))
    linear(tmp_path / "m.onnx", matrix)
    spec = "backend: onnxruntime\nmodels: {m: {source: m.onnx, precision: int8, calibration: d.npz}}\n"
    spec += "ensembles: {e: {steps: [{model: m}]}}"
    tritongen.build(written(tmp_path / "s.yaml", spec), tmp_path / "r")
    assert statuses(tritongen.validate(tmp_path / "r", data=data)) == {"e": "passed", "m": "passed"}
    louder = linear(tmp_path / "louder.onnx", 1.06 * matrix)
    serve_in_place(tmp_path / "r", "m", louder, precision="int8", calibration=data)
    assert statuses(tritongen.validate(tmp_path / "r", data=data)) == {"e": "failed", "m": "failed"}


def by_hand(folder):
    (folder / "1").mkdir(parents=True)
    written(folder / "config.pbtxt", 'backend: "onnxruntime"\nmax_batch_size: 32\n')
    return folder / "1/model.onnx"


def test_a_graph_that_another_tool_quantized_is_judged_by_what_it_loses(tmp_path):
    matrix = weights(64, 10)
    source, data = linear(tmp_path / "m.onnx", matrix), samples(tmp_path / "d.npz", x=weights(1000, 64, seed=1))
    damaged = linear(tmp_path / "damaged.onnx", matrix + 0.3 * weights(64, 10, seed=2))
    for name, graph in (("right", source), ("wrong", damaged)):
        quantize_dynamic(graph, by_hand(tmp_path / "r" / name), weight_type=QuantType.QUInt8)
    right, wrong = (
        tritongen.validate(tmp_path / "r", name=name, reference=source, data=data) for name in ("right", "wrong")
    )
    assert (right.exit_code, wrong.exit_code) == (0, 1)
    assert finding_on(wrong, "wrong").code == "accuracy-budget-missed"


def test_kernels_that_sum_in_half_precision_are_a_right_fp16_conversion(tmp_path):
    options = {"data": DIGITS / "samples.npz", **ONNX}
    tritongen.build(DIGITS / "model.onnx", tmp_path / "r", precision="fp32,fp16", name="m", **options)
    graph = sum_in_half(EditableGraph.open(open_source(str(DIGITS / "model.onnx")), tmp_path, "m"))
    for name in ("m_fp32", "m_fp16"):
        graph.save(tmp_path / "r" / name / "1", external=False)
    assert statuses(tritongen.validate(tmp_path / "r")) == {"m_fp16": "passed", "m_fp32": "failed"}


@pytest.mark.parametrize(("gain", "status"), [(0.9986, "passed"), (0.99, "failed")])
def test_kernels_that_cut_to_tf32_are_right_on_a_gpu(gain, status, zoo_model, tmp_path, monkeypatch):
    """TensorRT 8.6 gave this model a gain of 0.9986 in FP32, on an H100."""
    monkeypatch.setattr(loading, "_placement", lambda *_: {"device": "H100", "arch": "sm90"})
    source = zoo_model("initializers_as_inputs")
    tritongen.build(source, tmp_path / "r", name="m", **ONNX)
    served = onnx.load(tmp_path / "r/m/1/model.onnx")
    served.graph.node[-1].output[0] = "exact"
    served.graph.node.append(onnx.helper.make_node("Mul", ["exact", "gain"], ["y"]))
    served.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([gain]), "gain"))
    onnx.save(served, tmp_path / "r/m/1/model.onnx")
    assert statuses(tritongen.validate(tmp_path / "r")) == {"m": status}


def test_too_few_samples_say_how_many_would_settle_it(tmp_path):
    x = weights(400, 32, seed=1)
    source, many = linear(tmp_path / "m.onnx", weights(32, 10)), samples(tmp_path / "many.npz", x=x)
    tritongen.build(source, tmp_path / "r", precision="int8", calibration=many, **ONNX)
    results = tritongen.validate(tmp_path / "r", data=samples(tmp_path / "few.npz", x=x[:20]))
    needed = next(metric.samples_needed for metric in results.validations[0].metrics if metric.samples_needed)
    assert (results.exit_code, codes(results, "warning")) == (4, ["accuracy-inconclusive"])
    assert f"About {needed} samples would settle it; there are 20" in results.findings[0].remedy
    assert tritongen.validate(tmp_path / "r", data=samples(tmp_path / "more.npz", x=x[: 2 * needed])).exit_code == 0


@pytest.mark.usefixtures("own_cache")
def test_the_source_model_answers_each_sample_once(tmp_path, monkeypatch):
    x, seen, run = weights(200, 8, seed=1), [], Reference.run
    source, data = linear(tmp_path / "m.onnx", weights(8, 4)), samples(tmp_path / "d.npz", x=x)
    tritongen.build(source, tmp_path / "r", precision="fp16", data=data, **ONNX)

    digest = Reference(open_source(str(source))).digest

    def counted(reference, feed):
        if reference.digest == digest:
            seen.append(feed["x"])
        return run(reference, feed)

    monkeypatch.setattr(Reference, "run", counted)
    assert tritongen.validate(tmp_path / "r").passed
    assert seen and not any(len(rows) > 1 and np.array_equal(rows, x[: len(rows)]) for rows in seen)
    seen.clear()
    assert tritongen.validate(tmp_path / "r").passed
    assert not seen


def test_init_writes_the_kinds_that_a_build_then_takes(tmp_path):
    spec = tmp_path / "tritongen.yaml"
    mask = np.arange(12) < np.arange(3, 13).repeat(4)[:, None]
    ids = np.random.default_rng(0).integers(4, 20, mask.shape) * mask
    data = samples(tmp_path / "d.npz", input_ids=ids, attention_mask=mask.astype(np.int64))
    tritongen.init(encoder(tmp_path / "encoder.onnx"), spec, data=data)
    assert 'mask: "attention_mask"' in spec.read_text()
    assert tritongen.build(spec, tmp_path / "r", **ONNX).passed
    assert tritongen.validate(tmp_path / "r").validations[0].checks[0].outputs[0].kind_reason == "the spec says so"


def test_a_build_whose_simulation_probably_misses_the_budget_is_not_proven(tmp_path):
    matrix, x = weights(32, 10), weights(60, 32, seed=1)
    x[:, 0] *= 22
    matrix[0] = 0
    data = samples(tmp_path / "d.npz", x=x)
    options = {"precision": "int8", "calibration": data, "quantization": {"smooth": False}, **ONNX}
    first = tritongen.build(linear(tmp_path / "m.onnx", matrix), tmp_path / "r", max_drop=1, **options)
    loss = max(metric.drop for metric in first.conversions[0].metrics if metric.is_estimate)
    results = tritongen.build(tmp_path / "m.onnx", tmp_path / "r", tolerance={"max_changed": 0.97 * loss}, **options)
    assert (first.exit_code, results.exit_code) == (0, 4)
    assert "accuracy-inconclusive" in codes(results, "warning")
