import base64
import io
import json

import numpy as np
import pytest
from damage import corrupt
from PIL import Image
from support import ROOT, codes

import tritongen
from tritongen.accuracy.metrics import Batch, Tally
from tritongen.data import readers
from tritongen.data.dataset import Dataset
from tritongen.data.samples import Samples
from tritongen.data.targets import class_index, read_targets
from tritongen.records.checks import Metric, Preprocess
from tritongen.records.interface import Tensor

X = np.arange(72, dtype=np.float32).reshape(12, 2, 3)
INPUTS = [Tensor(name="x", datatype="FP32", shape=(-1, 2, 3))]
DIGITS = ROOT / "examples/digits"


def polygraphy_array(array):
    content = io.BytesIO()
    np.save(content, array)
    return {"values": {"array": base64.b64encode(content.getvalue()).decode(), "polygraphy_class": "ndarray"}}


def many(folder, save):
    (folder / "d").mkdir()
    for index, sample in enumerate(X):
        save(folder / f"d/{index}", sample)
    (folder / "d/.DS_Store").touch()


FORMS = {
    "d.npz": lambda f: np.savez(f / "d.npz", x=X, notes=np.arange(5)),
    "compressed.npz": lambda f: np.savez_compressed(f / "compressed.npz", X.astype(np.float64)),
    "fortran.npy": lambda f: np.save(f / "fortran.npy", np.asfortranarray(X)),
    "whole.npy": lambda f: np.save(f / "whole.npy", X[:, None]),
    "d": lambda f: many(f, np.save),
    "./d": lambda f: many(f, lambda path, sample: np.savez(path, x=sample[None])),
    "flat.json": lambda f: (f / "flat.json").write_text(
        json.dumps({"data": [{"x": s.ravel().tolist()} for s in X]}), "utf-16"
    ),
    "shaped.json": lambda f: (f / "shaped.json").write_text(
        json.dumps({"data": [[{"x": {"content": s.ravel().tolist(), "shape": [2, 3]}} for s in X]]})
    ),
    "b64.json": lambda f: (f / "b64.json").write_text(
        json.dumps({"data": [{"x": {"b64": base64.b64encode(s.tobytes()).decode()}} for s in X]})
    ),
    "polygraphy.json": lambda f: (f / "polygraphy.json").write_text(
        json.dumps([{"x": polygraphy_array(s)} for s in np.split(X, 3)])
    ),
    "loader:batches": lambda f: (f / "loader.py").write_text(f"def batches():\n    yield from {X.tolist()}\n"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_samples(name, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_CHUNK_BYTES", 120)
    FORMS[name](tmp_path)
    found = np.concatenate([sample["x"] for sample in Dataset(Samples(tmp_path / name), INPUTS)])
    np.testing.assert_array_equal(found, X, strict=True)


def test_images_are_prepared_as_declared_and_labelled_by_their_folders(tmp_path):
    for name, color in {"cat/1.png": (255, 0, 0), "dog/2.PNG": (0, 0, 255)}.items():
        (tmp_path / name).parent.mkdir()
        Image.new("RGB", (40, 20), color).save(tmp_path / name, "png")
    inputs = [Tensor(name="x", datatype="FP32", shape=(-1, 3, 8, 8))]
    steps = Preprocess(resize=10, crop=8, mean=(0.5, 0.5, 0.5), std=(0.5,), color="bgr")
    found = list(Dataset(Samples(tmp_path, steps), inputs).labelled())
    assert [(point.feed["x"][0, :, 4, 4].tolist(), point.labels) for point in found] == [
        ([-1, -1, 1], ["cat"]),
        ([1, -1, -1], ["dog"]),
    ]
    (tmp_path / "t.csv").write_text("2.PNG,5\ncat\\1.png,7\n")
    assert [batch.labels for batch in Dataset(Samples(tmp_path, steps), inputs, tmp_path / "t.csv").labelled()] == [
        ["7"],
        ["5"],
    ]
    with pytest.raises(tritongen.BadInput, match="preprocess"):
        list(Dataset(Samples(tmp_path), inputs))


@pytest.mark.parametrize(
    "text",
    [
        "2\n0\n1\n",
        "\ufeff2\r\n\r\n0\r\n1",
        "label\nDog\nant\ncat\n",
        "Validation set;\n\nid;Label\n1;2\n;\n2;0\n3;1\n",
        "file\tclass\na.png\t2.0\nb.png\t0\nc.png\t1\n",
        "a.JPEG 2\nb.JPEG 0\nc.JPEG 1\n",
    ],
)
def test_label_files(text, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    assert [
        class_index(target, ["ant", "cat", "dog"], 3, "m") for target in read_targets(tmp_path / "t.csv").in_order
    ] == [
        2,
        0,
        1,
    ]


@pytest.mark.parametrize("count", [11, 13])
def test_labels_must_match_the_samples_in_number(count, tmp_path):
    np.savez(tmp_path / "d.npz", x=X)
    (tmp_path / "t.txt").write_text("0\n" * count)
    with pytest.raises(tritongen.BadInput, match=f"12 labels, one for each sample; found {count}"):
        list(Dataset(Samples(tmp_path / "d.npz"), INPUTS, tmp_path / "t.txt").labelled())


def scored(metrics, found, expected, labels, **options):
    tally = Tally("m", [Metric(**metric) for metric in metrics], **options)
    tally.add(Batch({}, found, expected, labels))
    return tally.results()


def test_classification_metrics_and_the_class_that_lost_most():
    truth = np.repeat([0, 1, 2], 100)
    predicted = truth.copy()
    predicted[100:130] = 2
    found = np.eye(3)[predicted] + 0.5 * np.eye(3)[truth]
    metrics = [
        {"kind": "top_k", "max_drop": 0.05},
        {"kind": "top_k", "k": 2},
        {"kind": "macro_f1"},
        {"kind": "agreement", "max_drop": 0.11},
    ]
    top_1, top_2, f1, agreement = scored(
        metrics, {"y": found}, {"y": np.eye(3)[truth]}, list(truth), class_names=["a", "b", "c"]
    )
    assert (top_1.status, top_1.value, top_1.reference, top_2.value) == ("failed", 0.9, 1, 1)
    assert top_1.drop_interval == pytest.approx((0.066, 0.134), abs=0.01)  # 0.1 +- 1.96 sqrt(0.1 * 0.9 / 300)
    assert (top_1.classes[0].name, top_1.classes[0].recall) == ("b", 0.7)
    assert f1.value == pytest.approx((1 + 140 / 170 + 200 / 230) / 3)
    assert (agreement.value, agreement.status) == (0.9, "inconclusive")


def test_coco_map(tmp_path):
    annotations = [{"image_id": 10 + n, "bbox": [10, 10, 20, 20], "category_id": 3} for n in range(8)]
    coco = {
        "images": [{"id": 10 + n} for n in range(8)],
        "annotations": annotations,
        "categories": [{"id": 3, "name": "car"}],
    }
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    right = np.tile(np.float32([[10, 10, 30, 30, 0.9, 3], [0, 0, 0, 0, 0, 0]]), (8, 1, 1))
    shifted = right + np.float32([3, 0, 3, 0, 0, 0])  # An IoU of 0.74 passes five of the ten thresholds.
    targets = read_targets(tmp_path / "coco.json")
    (result,) = scored(
        [{"kind": "map", "max_drop": 0.01}], {"y": shifted}, {"y": right}, targets.in_order, targets=targets
    )
    assert (result.status, result.reference, result.value) == ("failed", pytest.approx(1), pytest.approx(0.5))


@pytest.mark.server
def test_budgets_in_the_spec_are_held_through_the_live_server(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def margin(outputs, labels):\n    return outputs['logits'][range(len(labels)), labels]\n"
    )
    (tmp_path / "s.yaml").write_text(f"""
models:
  digits:
    source: {DIGITS}/model.onnx
    backend: onnxruntime
    data: {DIGITS}/samples.npz
    labels: {DIGITS}/labels.txt
    tolerance: {{max_error: 100}}
    metrics:
      - {{kind: top_k, max_drop: 0.005}}
      - {{kind: custom, function: "mine:margin", max_drop: 0.1}}
""")
    tritongen.build(tmp_path / "s.yaml", tmp_path / "repo")
    (good,) = tritongen.validate(tmp_path / "repo").validations
    assert [(metric.name, metric.status, metric.drop) for metric in good.metrics] == [
        ("top-1", "passed", 0),
        ("margin", "passed", pytest.approx(0, abs=1e-5)),
    ]
    assert not (tmp_path / "repo-results/reference").exists()
    corrupt(tmp_path / "repo/digits/1/model.onnx", -1)
    results = tritongen.validate(tmp_path / "repo")
    assert codes(results, "error") == ["accuracy-budget-missed"] * 2
    assert all(loser.recall < loser.reference for loser in results.validations[0].metrics[0].classes[:3])
    assert len(results.validations[0].metrics[0].classes) >= 3
    assert (results.validations[0].samples_digest, results.validations[0].reference_digest) == (
        good.samples_digest,
        good.reference_digest,
    )
