"""Samples and labels as users keep them: each is read right, refused, or named as left out."""

import io
import json
import logging

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image
from support import codes
from zoo import io as tensor_of
from zoo import model, op

import tritongen
from tritongen import BadInput
from tritongen.data import pixels
from tritongen.data.dataset import Dataset
from tritongen.data.sample_check import check_samples
from tritongen.data.samples import SampleCheck, Samples
from tritongen.data.survey import survey
from tritongen.data.targets import class_index, read_targets
from tritongen.files.digests import path_digest
from tritongen.records.checks import Metric, Preprocess
from tritongen.records.interface import Tensor

X = np.arange(18, dtype=np.float32).reshape(6, 3) + 0.5
Y = np.array([2, 0, 1, 1, 0, 2])
NAMES = ["ant", "cat", "dog"]
WORDS = np.array(NAMES)[Y]
INPUTS = (Tensor(name="x", datatype="FP32", shape=(-1, 3)),)
OUTPUTS = (Tensor(name="scores", datatype="FP32", shape=(-1, 3)),)
IMAGE = (Tensor(name="x", datatype="UINT8", shape=(-1, 1, 2, 2)),)
GRAY = Preprocess(color="gray")


def read(path, inputs=INPUTS, steps=None):
    samples = list(Dataset(Samples(path, steps), inputs, None, OUTPUTS).labelled())
    labels = [None if own is None else class_index(own, NAMES, 3, "m") for _, (own,) in samples]
    return np.concatenate([sample.feed[inputs[0].name] for sample in samples]).tolist(), labels


def surveyed(path, inputs=INPUTS, steps=None, **more):
    summary, warnings = survey(SampleCheck(Samples(path, steps), inputs, OUTPUTS, class_names=NAMES, **more))
    return summary, " ".join(message for message, _ in warnings)


@pytest.mark.parametrize(
    "arrays",
    [
        *({name: Y} for name in ("Y", "Labels", "y_test", "trueLabels", "ground_truth", "class_ids", "species")),
        {"labels": WORDS.astype("S")},
        {"species": WORDS, "ids": np.arange(6), "fold": Y[::-1]},
        {"y_test": np.eye(3)[Y], "y_train": Y[:4], "y_pred": Y[::-1], "target_names": NAMES},
        {"kind": Y, "_other": Y[::-1], "notes": np.array([{}], object)},
    ],
    ids=" ".join,
)
def test_labels_are_found_by_name_or_by_value(arrays, tmp_path):
    np.savez(tmp_path / "s.npz", x=X, **arrays)
    assert read(tmp_path / "s.npz") == (X.tolist(), Y.tolist())


@pytest.mark.parametrize("arrays", [{"y_test": Y, "y_val": Y}, {"kind": Y, "sort": Y}])
def test_ambiguous_labels_are_asked_for(arrays, tmp_path):
    np.savez(tmp_path / "s.npz", x=X, **arrays)
    with pytest.raises(BadInput, match="not clear whether '{}' or '{}'".format(*arrays)):
        read(tmp_path / "s.npz")
    np.savetxt(tmp_path / "y.txt", Y)
    assert "labelled by y.txt" in surveyed(tmp_path / "s.npz", targets=tmp_path / "y.txt")[0]


def test_the_survey_counts_classes_and_names_what_is_left_out(tmp_path):
    np.savez(tmp_path / "s.npz", x=X, Y=Y, price=X[:, 0], scores=X)
    assert surveyed(tmp_path / "s.npz") == (
        "6 samples, labelled by 'Y', in 3 classes: ant (2), cat (2), dog (2)",
        "These are neither inputs nor labels, and are left out: 'price'.",
    )
    np.savez(tmp_path / "s.npz", x=X, labels=X[:, :2])
    assert "suit no output" in surveyed(tmp_path / "s.npz")[1]


@pytest.mark.parametrize(("width", "metrics"), [(384, ()), (4, (Metric(kind="cosine"),))])
def test_groups_beside_an_embedding_are_not_its_labels(width, metrics, tmp_path):
    np.savez(tmp_path / "s.npz", x=X, language=Y % 2)
    outputs = (Tensor(name="embedding", datatype="FP32", shape=(-1, width)),)
    summary, ((message, _),) = survey(SampleCheck(Samples(tmp_path / "s.npz"), INPUTS, outputs, metrics=metrics))
    assert summary == "6 samples, no labels" and "left out: 'language'" in message


def rows(form, mark=","):
    return "".join(form.format(n=n, x=mark.join(map(str, X[n])), y=Y[n], word=WORDS[n]) + "\n" for n in range(6))


TABLES = {
    "header.csv": "a,b,c,label\n" + rows("{x},{y}"),
    "index.CSV": ",a,b,c,Target\n" + rows("{n},{x},{word}"),
    "numbered.csv": ",0,1,2,label\n" + rows("{n},{x},{y}"),
    "numbered_species.csv": "0,1,2,species\n" + rows("{x},{word}"),
    "bare.csv": rows("{x},{word}"),
    "coordinates.csv": "x,y,z,class\n" + rows("{x},{y}.0"),
    "german.csv": "sep=;\nMessung Mai;;;\n\nid;y;a;b;c\n" + rows("{n};{y};{x}", ";").replace(".", ","),
    "savetxt.txt": "# a b c y\n" + rows("{x} {y}.000e+00", " "),
    "lists.tsv": "x\tlabel\n" + rows("[{x}]\t{y}"),
    "lists.jsonl": rows('{{"x": [{x}], "label": {y}, "label_text": "{word}"}}'),
    "keyed.json": json.dumps({"x": X.tolist(), "y_test": Y.tolist()}),
    "records.json": json.dumps(
        [dict(zip("abcy", [*x.tolist(), int(y)], strict=True)) for x, y in zip(X, Y, strict=True)]
    ),
    "columns.json": json.dumps({n: dict(enumerate(c.tolist())) for n, c in zip("abcy", [*X.T, Y], strict=True)}),
    "split.json": json.dumps({"columns": [0, 1, 2, "y"], "index": [*range(6)], "data": np.c_[X, Y].tolist()}),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables(name, tmp_path):
    (tmp_path / name).write_text(TABLES[name])
    assert read(tmp_path / name) == (X.tolist(), Y.tolist())


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (rows("{x},{y}"), "takes 3 values a sample as numbers, and there are 4 columns"),
        ("a,b,label\n1,2,0\n3,4,1\n", "there are 2 columns"),
        ("1.5,n/a,3\n4,5,6\n", "Line 1 has 'n/a' in place of a number"),
        ("a,b,c\n1,2,3\n4,,6\n", "Line 3 has '' in place of a number, in column 'b'"),
        ("a;b;c\n1,234;2;3\n4;5;6\n", "Line 2 has '1,234'"),
        ("a,b,c\n1,2,3\n1,2,3\n4,5,6,7\n", "Line 4 has 4 cells"),
        ("a,b,c,y\n1,2,3,0\n4,5,6,\n", "Line 3 has no label"),
    ],
)
def test_unclear_tables_are_refused(text, said, tmp_path):
    (tmp_path / "s.csv").write_text(text)
    with pytest.raises(BadInput, match=said):
        read(tmp_path / "s.csv")


def test_a_class_named_like_a_heading_does_not_make_its_row_a_header(tmp_path):
    (tmp_path / "s.csv").write_text("1,2,3,Y\n4,5,6,N\n7,8,9,Y\n")
    (tmp_path / "t.txt").write_text("Y\nN\nY\n")
    found = Dataset(Samples(tmp_path / "s.csv"), INPUTS, tmp_path / "t.txt").labelled()
    assert [(feed["x"][0, 0], label) for feed, (label,) in found] == [(1, "Y"), (4, "N"), (7, "Y")]


def parquet(path, **columns):
    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns), path)
    return path


def test_parquet(tmp_path):
    categories = pyarrow.array(WORDS.tolist()).dictionary_encode()
    wide = parquet(tmp_path / "a.parquet", a=X[:, 0], b=X[:, 1], c=X[:, 2], y=categories, __index_level_0__=Y)
    for shard in (0, 1):
        parquet(tmp_path / f"data/{shard}.parquet", x=np.split(X, 2)[shard].tolist(), label=np.split(Y, 2)[shard])
    assert read(wide) == read(tmp_path / "data") == (X.tolist(), Y.tolist())
    ragged = parquet(tmp_path / "b.parquet", x=[[[1, 2]], [[3, 4], [5, 6]]])
    found = Dataset(Samples(ragged), [Tensor(name="x", datatype="INT32", shape=(-1, -1, 2))])
    assert [feed["x"].tolist() for feed in found] == [[[[1, 2]]], [[[3, 4], [5, 6]]]]
    texts = parquet(tmp_path / "c.parquet", idx=range(6), sentence=list("abcdef"), sentiment=Y)
    assert read(texts, [Tensor(name="text", datatype="BYTES", shape=(-1,))]) == (list("abcdef"), Y.tolist())
    file = io.BytesIO()
    Image.new("L", (2, 2), 7).save(file, "png")
    images = parquet(tmp_path / "d.parquet", image=[{"bytes": file.getvalue(), "path": None}], label=[2])
    assert read(images, IMAGE, GRAY) == ([[[[7, 7], [7, 7]]]], [2])
    assert read(images, [Tensor(name="image", datatype="BYTES", shape=(-1,))]) == ([file.getvalue()], [2])


@pytest.mark.parametrize(
    "save",
    [
        lambda path: np.savetxt(path, Y),
        lambda path: np.savetxt(path, np.eye(3)[Y], header="one-hot"),
        lambda path: np.savetxt(path, np.eye(3)[Y], "%d", ","),
        lambda path: path.write_text(",0\n" + rows("{n},{y}")),
        lambda path: path.write_text("id,y_true\n" + rows("{n},{word}")),
    ],
)
def test_targets(save, tmp_path):
    save(tmp_path / "t.txt")
    assert [class_index(label, NAMES, 3, "m") for label in read_targets(tmp_path / "t.txt").in_order] == Y.tolist()


def test_real_numbers_as_targets_are_floats_and_a_file_has_one_label(tmp_path):
    np.savetxt(tmp_path / "t.txt", X[:, 0])
    assert read_targets(tmp_path / "t.txt").in_order == X[:, 0].tolist()
    (tmp_path / "t.csv").write_text("a.png,cat\na.png,dog\n")
    with pytest.raises(BadInput, match="two labels, cat and dog"):
        read_targets(tmp_path / "t.csv")


def image(path, kind="png"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (2, 2), 100).save(path, kind)


def test_every_image_is_read_through_links_and_nested_folders(tmp_path):
    root = tmp_path / "images"
    for name, kind in {"1.GIF": "gif", "2.jfif": "jpeg", "day/3": "png", "4.pgm": "ppm", ".hidden.png": "png"}.items():
        image(root / "val/ant" / name, kind)
    image(tmp_path / "elsewhere/5.png")
    (root / "dog").symlink_to(tmp_path / "elsewhere")
    (root / "val/loop").symlink_to(root)
    (root / "val/up").symlink_to(tmp_path)
    (root / "notes.txt").write_text("Mine.")
    assert surveyed(root, IMAGE, GRAY) == (
        "5 samples, labelled by their folders, in 2 classes: ant (4), dog (1)",
        "These are not read as samples, and are left out: notes.txt.",
    )
    before = path_digest(root)
    image(tmp_path / "elsewhere/6.png")
    assert path_digest(root) != before


@pytest.mark.parametrize(
    ("add", "said"),
    [
        (lambda root: (root / "dog").symlink_to("gone"), "leads to gone"),
        (lambda root: (root / "cat/2.heic").write_text("?"), "cannot be read as an image"),
        (lambda root: image(root / "a.png"), "unlike the samples before it"),
        (lambda root: image(root / "cat/dog/2.png"), "Several of these folders"),
        (lambda root: np.save(root / "cat/2.npy", X), "both images and arrays"),
    ],
)
def test_a_folder_that_would_lose_a_sample_or_a_label_is_refused(add, said, tmp_path):
    image(tmp_path / "cat/1.png")
    add(tmp_path)
    with pytest.raises(BadInput, match=said):
        surveyed(tmp_path, IMAGE, GRAY)


PIXELS = np.array([[0, 51], [102, 255]], np.uint8)


def decode(picture, kind):
    file = io.BytesIO()
    picture.save(file, kind)
    return pixels.decode(file, Preprocess().model_dump(), True).tolist()


@pytest.mark.parametrize(
    ("picture", "kind"),
    [
        *((Image.fromarray(PIXELS.astype("<u2") * 257), kind) for kind in ("png", "tiff", "ppm")),
        (Image.fromarray((PIXELS.astype("u2") * 257).astype(">u2")), "tiff"),
        (Image.fromarray(PIXELS / np.float32(255)), "tiff"),
        *((Image.fromarray(PIXELS).convert(mode), "tiff") for mode in ("I", "F", "LA", "P", "CMYK", "RGBA")),
    ],
)
def test_every_mode_gives_the_same_pixels(picture, kind):
    assert decode(picture, kind) == [PIXELS.tolist()] * 3


@pytest.mark.parametrize("values", [PIXELS * np.int32(999), PIXELS - np.float32(9), PIXELS / np.float32(250)])
def test_pixels_on_an_unknown_scale_are_refused(values):
    with pytest.raises(ValueError, match="32-bit pixels run from"):
        decode(Image.fromarray(values), "tiff")


@pytest.mark.parametrize(
    ("option", "content", "said"),
    [
        ("targets", Y[:5], "found 5"),
        ("targets", np.r_[Y[:5], 3], "Expected a class from 0 to 2, found '3'"),
        ("expected", X[:5], "expected outputs for 5 samples, and there are 6"),
    ],
)
def test_build_checks_every_sample_before_it_writes(option, content, said, save, tmp_path):
    source = save(model([op("Relu", ["x"], "scores")], [tensor_of("x", ["n", 3])], [tensor_of("scores", ["n", 3])]))
    np.savez(tmp_path / "s.npz", x=X, price=X[:, 0])
    np.save(tmp_path / "other.npy", content)
    options = {"backend": "onnxruntime", "data": tmp_path / "s.npz"}
    with pytest.raises(BadInput, match=said):
        tritongen.build(source, tmp_path / "r", **options, **{option: tmp_path / "other.npy"})
    assert not (tmp_path / "r").exists()
    assert "samples-unused" in codes(tritongen.build(source, tmp_path / "r", **options), "warning")


def test_the_count_is_shown(tmp_path, caplog):
    (tmp_path / "shown.csv").write_text("b,a,c\n" + rows("{x}"))
    with caplog.at_level(logging.INFO, "tritongen"):
        assert check_samples(SampleCheck(Samples(tmp_path / "shown.csv"), INPUTS)) == []
    assert "shown.csv: 6 samples from the columns b, a, c, no labels" in caplog.messages
