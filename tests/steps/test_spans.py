"""Entities and answers: how they are chosen, how they are judged, and whole services on a real Triton."""

import base64
import json
import shlex
import subprocess

import numpy as np
import onnx
import pytest
import text_models as tiny
from served_ensembles import serve_ensembles
from small_models import weights

import tritongen
from tritongen.accuracy.answers import shifted
from tritongen.accuracy.judge import Judge
from tritongen.accuracy.limits import limits_for
from tritongen.accuracy.reference_stats import Outputs
from tritongen.bundling.curl import commands_to_try
from tritongen.data.tokens import TextEncoder
from tritongen.errors import BadInput
from tritongen.spec.schema import Checks
from tritongen.steps.served import operations, spans

pytestmark = pytest.mark.xdist_group("spans")

TAGS = ["O", "B-PET", "I-PET", "B-HUE", "I-HUE"]
WORDS = [*tiny.WORDS, "##s"]
TAG_OF = {"cat": 1, "dog": 1, "bird": 2, "red": 3, "green": 3, "blue": 4, "##s": 3, "[PAD]": 2, "[CLS]": 1}
VOCABULARY = [*tiny.VOCABULARY[:4], *WORDS]
TAG_SCORES = 6 * np.eye(5, dtype=np.float32)[[TAG_OF.get(word, 0) for word in VOCABULARY]] + weights(21, 5) / 3
STARTS, ENDS = (weights(21, seed=seed) + 9 * np.equal(VOCABULARY, word) for seed, word in enumerate(["big", "cat"]))
SPEC = """
backend: onnxruntime
instances: 1
models:
  tagger: {source: tagger.onnx, precision: fp16, labels: tags.txt}
  reader: {source: reader.onnx, precision: fp16}
  encoder: {source: encoder.onnx}
  colours: {source: colours.onnx, labels: colours.txt}
ensembles:
  ner: {data: texts.txt, steps: [{tokenize: {source: tokenizer.json, max_length: 32}}, {model: tagger}, entities]}
  qa: {data: pairs.jsonl, steps: [{tokenize: {source: tokenizer.json, max_length: 32}}, {model: reader}, answer]}
  embed:
    data: texts.txt
    steps:
      [{tokenize: {source: tokenizer.json, prompt: "big old ", include_prompt: false}}, {model: encoder},
       {pool: weighted_mean}]
  photo:
    data: photos
    preprocess: {resize: 10, crop: 8}
    steps: [decode_image, {model: colours}, sigmoid, {top_k: 1}]
"""


def word_pieces(path):
    content = json.loads(tiny.tokenizer(path, WORDS).read_text())
    content["model"] |= {"type": "WordPiece", "continuing_subword_prefix": "##", "max_input_chars_per_word": 99}
    content["added_tokens"] = [
        {"id": 3, "content": "[SEP]", "special": True}
        | dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    ]
    path.write_text(json.dumps(content | {"normalizer": None}))
    (path.parent / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    return path


def lookup(path, **tables):
    """Each output has a value for each token, which depends on that token alone."""
    nodes = [onnx.helper.make_node("Gather", [f"{name}_table", "input_ids"], [name]) for name in tables]
    inputs = [(name, onnx.TensorProto.INT64, ["n", "t"]) for name in ("input_ids", "attention_mask")]
    outputs = [(name, onnx.TensorProto.FLOAT, ["n", "t", *table.shape[1:]]) for name, table in tables.items()]
    tiny._save(path, nodes, inputs, outputs, {f"{name}_table": t.astype(np.float32) for name, t in tables.items()})


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [
        ("simple", [("PET", "Cat"), ("HUE", "s"), ("PET", "dog bird"), ("HUE", "red blue")]),
        ("first", [("PET", "Cats"), ("PET", "dog bird"), ("HUE", "red blue")]),
        ("max", [("HUE", "Cats"), ("PET", "dog bird"), ("HUE", "red blue")]),
        ("average", [("HUE", "Cats"), ("PET", "dog bird"), ("HUE", "red blue")]),
    ],
)
def test_entities_are_grouped_and_placed_in_the_text_as_sent(aggregation, expected, tmp_path):
    texts = ["é🙂  Cats dog bird here red blue", ""]
    tokens = TextEncoder(word_pieces(tmp_path / "t.json"), 32, "dog ", True).encode([texts], 16, True)
    scores = np.concatenate([TAG_SCORES[:-1], 2 * TAG_SCORES[-1:]])[tokens["input_ids"]]
    found = spans.entities(scores, tokens["offsets"], np.array(texts, object), aggregation, TAGS)["entities"]
    first, second = map(json.loads, found.flat)
    assert [(entity["label"], entity["text"]) for entity in first] == expected
    assert (first[0]["start"], second) == (4, [])


def test_the_remaining_poolings():
    states, mask = np.array([[[1.0], [2.0], [4.0], [99.0]]]), np.array([[1, 1, 1, 0]])
    assert operations.pool(states, mask, "weighted_mean") == pytest.approx(17 / 6)
    assert operations.pool(states, mask, "mean_sqrt_len") == pytest.approx(7 / 3**0.5)
    assert operations.pool(states, mask, "mean", 1) == 3


def entity_list(*entities):
    keys = ("label", "start", "text", "score")
    listed = [dict(zip(keys, one, strict=True)) | {"end": one[1] + len(one[2])} for one in entities]
    return {"found": np.array([[json.dumps(listed)]], object)}


def answer(text, start, score):
    values = {"a": np.array(text, object), "p": np.float32(score), "from": start, "to": start + len(text)}
    return {name: np.reshape(value, (1, 1)) for name, value in values.items()}


def passes(precision, found, expected, others, simulate=None):
    """One sample differs, among others that are equal."""
    judge = Judge(Outputs(list(expected), True), limits_for(precision, Checks()))
    for own, other in [(found, expected), *[(expected, expected)] * others]:
        judge.add({"text": np.zeros((1, 1))}, own, other, simulate)
    return all(score.passed for score in judge.scores()) and all(one.status != "failed" for one in judge.estimates())


ANNA, CITY = ("PER", 0, "Anna", 0.999), ("LOC", 9, "New York", 0.75)


@pytest.mark.parametrize(
    ("found", "expected", "is_right"),
    [
        (entity_list(("PER", 0, "Anna", 0.99901)), entity_list(ANNA), True),
        (entity_list(("PER", 0, "Anna", 0.9)), entity_list(ANNA), False),
        (entity_list(ANNA, ("ORG", 9, "New", 0.5)), entity_list(ANNA), True),
        (entity_list(("LOC", 9, "New", 0.999)), entity_list(CITY), True),
        (entity_list(("ORG", 0, "Anna", 0.999)), entity_list(ANNA), False),
        (entity_list(("PER", 1, "nna ", 0.999)), entity_list(ANNA), False),
        (entity_list(), entity_list(ANNA), False),
        ({"found": np.array([[b"{"]], object)}, entity_list(ANNA), False),
        (answer("Paris", 5, 0.9001), answer("Paris", 5, 0.9), True),
        (answer("Paris", 50, 0.9), answer("Paris", 5, 0.9), True),
        (answer("in Paris", 2, 0.451), answer("Paris", 5, 0.45), True),
        (answer("in Paris", 2, 0.9), answer("Paris", 5, 0.9), False),
        (answer("Rome", 20, 0.1), answer("Paris", 5, 0.45), False),
        (answer("Paris", 6, 0.9), answer("Paris", 5, 0.9), False),
        (answer("Paris", 5, np.nan), answer("Paris", 5, 0.9), False),
    ],
)
def test_fp16_may_flip_only_a_near_tie(found, expected, is_right):
    assert passes("fp16", found, expected, 0) == is_right


def test_int8_may_change_entities_within_the_budget():
    assert passes("int8", entity_list(), entity_list(ANNA), 200)
    assert not passes("fp32", entity_list(), entity_list(ANNA), 200)
    assert not passes("int8", entity_list(("ORG", 0, "Anna", 0.999), CITY), entity_list(ANNA, ("A", 30, "b", 1)), 0)


def test_the_simulation_does_not_excuse_a_source_that_differs_from_the_expected_outputs():
    source, expected = entity_list(("PER", 0, "Anna", 0.9)), entity_list(ANNA)
    assert not passes("fp16", source, expected, 0, lambda: shifted(expected, source, source))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spans")
    word_pieces(folder / "tokenizer.json")
    lookup(folder / "tagger.onnx", logits=TAG_SCORES)
    lookup(folder / "reader.onnx", start_logits=STARTS, end_logits=ENDS)
    lookup(folder / "encoder.onnx", last_hidden_state=TAG_SCORES)
    tiny.colours(folder / "colours.onnx")
    tiny.photos(folder / "photos", 4)
    pairs = [json.dumps({"text": "big cat here", "text_pair": text}) for text in tiny.sentences()]
    files = {"texts.txt": tiny.sentences(), "pairs.jsonl": pairs, "tags.txt": TAGS, "colours.txt": tiny.WORDS[:3]}
    for name, lines in (files | {"s.yaml": [SPEC]}).items():
        (folder / name).write_text("\n".join(lines) + "\n")
    results = tritongen.build(folder / "s.yaml", folder / "repo")
    assert results.passed, results.findings
    return folder / "repo"


@pytest.fixture(scope="module")
def server(repository):
    with serve_ensembles(repository) as running:
        yield running


def curl(server, command):
    words = [word.replace("localhost:8000", server.http) for word in command]
    reply = json.loads(subprocess.run([*words, "--noproxy", "*"], capture_output=True, check=True).stdout)
    return reply.get("error") or {output["name"]: output["data"] for output in reply["outputs"]}


def ask(server, model, **columns):
    inputs = [{"name": n, "datatype": "BYTES", "shape": [len(data), 1], "data": data} for n, data in columns.items()]
    return curl(server, ["curl", f"localhost:8000/v2/models/{model}/infer", "-d", json.dumps({"inputs": inputs})])


@pytest.mark.server
@pytest.mark.parametrize("name", ["ner", "qa", "embed"])
def test_right_services_pass(name, repository, server):
    results = tritongen.validate(repository, name=name, server=f"grpc://{server.grpc}")
    (validation,) = results.validations
    assert [(c.name, c.detail) for c in validation.checks if c.status != "passed" and c.name != "http"] == []
    assert validation.status == "passed", results.findings


@pytest.mark.server
@pytest.mark.parametrize(("names", "status"), [(TAGS, "passed"), ([*TAGS[:1], *TAGS[3:], *TAGS[1:3]], "failed")])
def test_entities_are_held_to_expected_outputs(names, status, repository, server, tmp_path):
    texts = tiny.sentences()
    tokens = TextEncoder(repository.parent / "tokenizer.json", 32).encode([texts], 1, True)
    lists = spans.entities(TAG_SCORES[tokens["input_ids"]], tokens["offsets"], np.array(texts), "first", names)
    np.savez(tmp_path / "expected.npz", entities=np.array([[row.decode()] for row in lists["entities"].flat]))
    options = {"server": f"grpc://{server.grpc}", "expected": tmp_path / "expected.npz"}
    assert tritongen.validate(repository, name="ner", **options).validations[0].status == status


@pytest.mark.server
@pytest.mark.parametrize(
    ("names", "status"), [(["red", "green", "blue"], "passed"), (["green", "blue", "red"], "failed")]
)
def test_expected_classes_may_differ_in_a_tie_but_not_in_their_names(names, status, repository, server, tmp_path):
    from PIL import Image

    colours = np.array([[200, 0, 0], [0, 150, 0], [0, 0, 100], [90, 90, 0]])
    (tmp_path / "images").mkdir()
    for number, colour in enumerate(colours.tolist()):
        Image.new("RGB", (10, 10), tuple(colour)).save(tmp_path / f"images/{number}.png")
    classes, scores = np.array([[0], [1], [2], [1]]), operations.sigmoid(colours.max(axis=1, keepdims=True) / 255)
    np.savez(tmp_path / "e.npz", classes=classes, labels=np.array(names)[classes], scores=scores.astype(np.float32))
    options = {"server": f"grpc://{server.grpc}", "data": tmp_path / "images", "expected": tmp_path / "e.npz"}
    assert tritongen.validate(repository, name="photo", **options).validations[0].checks[0].status == status


@pytest.mark.server
def test_clients_get_entities_answers_and_embeddings(server):
    first, second = map(json.loads, ask(server, "ner", text=["é DOGS here", "here"])["entities"])
    assert (first, second) == (
        [{"label": "PET", "score": pytest.approx(1, 0.05), "start": 2, "end": 6, "text": "DOGS"}],
        [],
    )
    reply = ask(server, "qa", text=["big cat", "cat"], text_pair=["é Big old cats here", ""])
    assert (reply["answer"], reply["start"], reply["end"]) == (["Big old cats", ""], [2, 0], [14, 0])
    expected = np.average(TAG_SCORES[[VOCABULARY.index("dog"), 3]], axis=0, weights=[4, 5])
    np.testing.assert_allclose(ask(server, "embed", text=["dog"])["embedding"], expected, atol=1e-5)


@pytest.mark.server
def test_a_text_that_is_too_long_is_refused(server):
    assert "row 1 has 42 tokens, and the model takes at most 32" in ask(server, "ner", text=["cat", "cat " * 40])
    assert "at most 32" in ask(server, "qa", text=["cat"], text_pair=["cat " * 40])


@pytest.mark.server
def test_an_image_can_be_sent_as_base64(repository, server):
    file = (repository.parent / "photos/blue/2.jpg").read_bytes()
    forms = [base64.b64encode(file), base64.encodebytes(file), b"data:image/jpeg;base64," + base64.b64encode(file)]
    reply = ask(server, "photo", image=[form.decode() for form in forms])
    assert reply["labels"] == ["blue"] * 3
    assert 0.6 < reply["scores"][0] < 0.73
    assert "or their Base64" in ask(server, "photo", image=["AAAA"])


@pytest.mark.server
def test_the_curl_lines_work(repository, server):
    serve, *lines = commands_to_try(repository, ["embed", "ner", "photo", "qa", "tagger"], None)
    assert serve == f"tritongen serve {repository} --http-port 8000"
    for line, output in zip(lines, ["embedding", "entities", "labels", "answer"], strict=True):
        assert curl(server, shlex.split(line))[output]


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        ("{model: tagger}, entities", "needs the text"),
        ("{tokenize: tokenizer.json}, {model: tagger}, entities", "needs the names"),
        ("{tokenize: tokenizer.json}, {model: tagger}, answer", "reads 'start_logits'"),
    ],
)
def test_steps_that_lack_something_say_so(steps, said, repository, tmp_path):
    spec = repository.parent / "bad.yaml"
    spec.write_text(
        f"backend: onnxruntime\nmodels: {{tagger: {{source: tagger.onnx}}}}\nensembles: {{e: {{steps: [{steps}]}}}}"
    )
    with pytest.raises(BadInput, match=said):
        tritongen.build(spec, tmp_path / "repo")
