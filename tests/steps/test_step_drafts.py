"""What `build` makes of built-in steps. No server is started."""

import json
import re
import runpy

import numpy as np
import onnx
import onnxruntime
import pytest
import text_models as tiny
from mock_hub import COMMIT, mock_hub
from support import cli, codes, config_of, dims_of

import tritongen
from tritongen.data.images import read_image
from tritongen.data.tokens import TextEncoder
from tritongen.graph.source import open_source
from tritongen.records.checks import Preprocess
from tritongen.records.interface import Tensor
from tritongen.records.steps import Folding
from tritongen.repository.store import read_record
from tritongen.steps.folding import folded
from tritongen.steps.served import operations

EMBED = "[{tokenize: tokenizer.json}, {model: m}, {pool: mean}, normalize]"


@pytest.fixture
def build(tmp_path):
    tiny.encoder(tmp_path / "m.onnx")
    tiny.tokenizer(tmp_path / "tokenizer.json")
    (tmp_path / "texts.txt").write_text("\n".join(tiny.sentences(12)))
    (tmp_path / "classes.txt").write_text("\n".join(tiny.CLASSES))

    def build(steps=EMBED, model="", ensemble="data: texts.txt", more="", **options):
        lines = [f"models:\n  m: {{source: m.onnx, {model}}}", f"ensembles:\n  e: {{steps: {steps}, {ensemble}}}", more]
        (tmp_path / "s.yaml").write_text("\n".join(lines))
        return tritongen.build(tmp_path / "s.yaml", tmp_path / "repo", **{"backend": "onnxruntime"} | options)

    return build


def test_texts_and_pairs_become_padded_and_cut_tokens(tmp_path):
    encoder = TextEncoder(tiny.tokenizer(tmp_path / "t.json"), 7)
    single = encoder.encode([["RED cat", b"zebra"]], 3)
    assert single["input_ids"].tolist() == [[2, 4, 7, 3, 0, 0], [2, 1, 3, 0, 0, 0]]
    assert single["attention_mask"].tolist() == [[1, 1, 1, 1, 0, 0], [1, 1, 1, 0, 0, 0]]
    pair = encoder.encode([["red"], ["cat dog bird runs sleeps"]], 4)
    assert pair["input_ids"].tolist() == [[2, 4, 3, 7, 8, 9, 3]]
    assert pair["token_type_ids"].tolist() == [[0, 0, 0, 1, 1, 1, 1]]


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "last"])
def test_folded_and_unfolded_pooling_leave_padding_out(pooling, opset, tmp_path):
    texts = ["red cat sleeps here", "dog"]
    pick = {
        "mean": lambda s: s.mean(axis=0),
        "cls": lambda s: s[0],
        "max": lambda s: s.max(axis=0),
        "last": lambda s: s[-1],
    }
    right = np.array([pick[pooling](tiny.states_of(text)) for text in texts])
    tokens = TextEncoder(tiny.tokenizer(tmp_path / "t.json"), 24).encode([texts], 8)
    feed = {name: tokens[name] for name in ("input_ids", "attention_mask")}
    source = open_source(str(tiny.encoder(tmp_path / "m.onnx", opset)))
    (states,) = onnxruntime.InferenceSession(source.path).run(None, feed)
    np.testing.assert_allclose(operations.pool(states, feed["attention_mask"], pooling), right, atol=1e-6)
    folding = Folding(
        input="last_hidden_state", output="embedding", pooling=pooling, mask="attention_mask", normalize=True
    )
    onnx.checker.check_model(path := folded(source, folding).path, full_check=True)
    (found,) = onnxruntime.InferenceSession(path).run(None, feed)
    np.testing.assert_allclose(found, right / np.linalg.norm(right, axis=1)[:, None], atol=1e-6)


def test_softmax_and_top_k():
    probabilities = operations.softmax(np.log([[1.0, 5, 2]]) + 1000)
    np.testing.assert_allclose(probabilities, [[0.125, 0.625, 0.25]])
    best = operations.top_k(probabilities, 2, ["a", "b", "c"])
    assert (best["classes"].tolist(), best["labels"].tolist()) == ([[1, 2]], [["b", "c"]])
    np.testing.assert_allclose(best["scores"], [[0.625, 0.25]])


@pytest.mark.server
def test_texts_size_and_calibrate_a_plan(build, tmp_path):
    steps = EMBED.replace("tokenizer.json", "{source: ., max_length: 40, pad_to_multiple_of: 8}")
    (tmp_path / "texts.txt").write_text("cat\n" + "red dog runs " * 4 + "\n" + "big old bird " * 4)
    results = build(steps, "precision: int8", backend="tensorrt_rtx", arch="sm86")
    assert results.passed, results.findings
    assert "judged-on-calibration" in codes(results)
    (plan,) = read_record(tmp_path / "repo/m").plans
    assert str(plan.profiles[0]["input_ids"]) == "1x8:8x16:8x40"
    assert [(tensor.name, tensor.shape) for tensor in plan.outputs] == [("embedding", (-1, tiny.WIDTH))]
    assert dims_of(config_of(tmp_path / "repo/e")) == {"text": [1], "embedding": [tiny.WIDTH]}


@pytest.mark.server
def test_the_repository_carries_its_tokenizer_and_names_its_packages(build, tmp_path):
    assert build().passed
    assert sorted(path.name for path in (tmp_path / "repo").iterdir()) == ["e", "e_tokenize", "m"]
    assert (tmp_path / "repo/e_tokenize/1/tokenizer.json").read_bytes() == (tmp_path / "tokenizer.json").read_bytes()
    assert tritongen.lint(tmp_path / "repo", strict=True).passed
    assert tritongen.merge(tmp_path / "repo", tmp_path / "copy").passed
    assert tritongen.publish(tmp_path / "repo", tmp_path / "live", unvalidated=True).passed
    assert (tmp_path / "live/e_tokenize/1/tokenizer.json").is_file()
    assert tritongen.bundle(tmp_path / "repo", tmp_path / "bundle", unvalidated=True).passed
    assert next((tmp_path / "bundle").rglob("requirements.txt")).read_text().startswith("tokenizers")


@pytest.mark.server
def test_a_hub_name_brings_the_limit_of_sentence_transformers(build, tmp_path, monkeypatch):
    files = {
        "tokenizer.json": (tmp_path / "tokenizer.json").read_bytes(),
        "tokenizer_config.json": b'{"model_max_length": 64}',
        "sentence_bert_config.json": b'{"max_seq_length": 48}',
    }
    spec = tmp_path / "s.yaml"
    assert build().passed
    with mock_hub({"org/name": files}, tmp_path / "hf", monkeypatch):
        spec.write_text(spec.read_text().replace("tokenizer.json", "org/name@v2"))
        assert cli("build", spec, "-o", tmp_path / "repo").returncode == 0
        spec.write_text(spec.read_text().replace("org/name@v2", "org/nam"))
        assert "no file or folder here" in cli("build", spec, "-o", tmp_path / "repo", "--format", "json").stdout
    assert f"/org/name/resolve/{COMMIT}/" in read_record(tmp_path / "repo/e_tokenize").tokenizer.location
    assert read_record(tmp_path / "repo/e_tokenize").tokenization.max_length == 48


def test_a_fixed_length_and_older_names_and_types_are_followed(build, tmp_path):
    tiny.encoder(tmp_path / "m.onnx", tokens=20, names=("input_ids", "input_mask"), kind=onnx.TensorProto.INT32)
    assert build().passed
    step = read_record(tmp_path / "repo/e_tokenize")
    assert (step.tokenization.shortest, step.tokenization.max_length) == (20, 20)
    assert {(t.name, t.datatype) for t in step.interface.outputs} == {
        ("input_ids", "INT32"),
        ("attention_mask", "INT32"),
    }
    assert read_record(tmp_path / "repo/m").folding.mask == "input_mask"


def test_a_model_without_a_mask_gets_no_padding(build, tmp_path):
    tiny.encoder(tmp_path / "m.onnx", names=("input_ids",))
    assert build().passed
    assert config_of(tmp_path / "repo/e").max_batch_size == 1
    assert read_record(tmp_path / "repo/e_tokenize").tokenization.multiple == 1


def test_a_model_with_two_poolings_is_not_folded(build, tmp_path):
    results = build(more=f"  other: {{steps: {EMBED.replace('mean', 'cls')}}}")
    assert results.passed and "step-not-folded" in codes(results)
    assert [output.name for output in config_of(tmp_path / "repo/m").output] == ["last_hidden_state"]
    pool, normalize = config_of(tmp_path / "repo/other").ensemble_scheduling.step[2:]
    assert dict(pool.input_map) == {"input": "last_hidden_state", "attention_mask": "attention_mask"}
    assert (pool.output_map["embedding"], normalize.output_map["embedding"]) == (
        normalize.input_map["input"],
        "embedding",
    )


def test_the_served_decoder_is_the_one_that_reads_samples(build, tmp_path):
    tiny.colours(tmp_path / "m.onnx")
    photo = next(tiny.photos(tmp_path / "photos", 2).rglob("*.jpg"))
    preprocess = {"resize": [9, 12], "crop": 8, "color": "bgr", "mean": [0.1, 0.2, 0.3], "interpolation": "bicubic"}
    (tmp_path / "colours.txt").write_text("\n".join(tiny.WORDS[:3]))
    assert build(
        "[decode_image, {model: m}]", f"data: photos, labels: colours.txt, preprocess: {preprocess}", ""
    ).passed
    folder = tmp_path / "repo/e_decode_image/1"
    settings = json.loads((folder / "step.json").read_text())
    served = runpy.run_path(folder / "pixels.py")["decode"](photo, settings["preprocess"], settings["as_uint8"])
    tensor = Tensor(name="image", datatype="FP32", shape=(-1, 3, 8, 8))
    np.testing.assert_array_equal(served, read_image(photo, Preprocess(**preprocess), tensor))
    with pytest.raises(tritongen.BadInput, match=r"gives \[-1, 8, 8, 3\], and 'image' is FP32 \[-1, 3, 8, 8\]"):
        build("[decode_image, {model: m}]", ensemble="preprocess: {crop: 8, layout: nhwc}")


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("tokenize:", "tokenizer:", "Did you mean 'tokenize'"),
        ("normalize", "normalise", "Did you mean 'normalize'"),
        ("{pool: mean}", "pool", "Write `pool: VALUE`"),
        ("{pool: mean}, normalize", "{pool: mean, normalize: true}", "both 'pool' and 'normalize'"),
        ("{pool: mean}", "{pool: mean, labels: classes.txt}", "takes no 'labels'"),
        ("tokenizer.json", "texts.txt", "This is not JSON"),
        ("tokenizer.json", "gone.json", "no such file"),
        ("tokenizer.json", "{source: tokenizer.json, pairs: true}", "one text a line, and a sample needs 2"),
        ("{model: m}", "{model: n}", "'n' is not a model"),
        ("{model: m}", "{model: m, inputs: {attention_mask: mask}}", "cannot tell whether 'mask'"),
        ("normalize", "{pool: max}", r"a vector of floats for each token, and is given 'embedding' \(FP32"),
        ("normalize", "{top_k: 17}", "has 16 classes"),
        ("normalize", "{top_k: 2, labels: classes.txt}", "5 names, but"),
        ("{tokenize: tokenizer.json}", "decode_image", "needs a `preprocess`"),
    ],
)
def test_mistakes_are_named_and_write_nothing(old, new, said, build, tmp_path):
    with pytest.raises(tritongen.BadInput) as raised:
        build(EMBED.replace(old, new))
    assert re.search(said, f"{raised.value.finding.message} {raised.value.finding.remedy}")
    assert not (tmp_path / "repo").exists()
