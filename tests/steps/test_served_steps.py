"""Built-in steps on a real Triton. One repository holds the right ensembles and those with a planted fault."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import native
import numpy as np
import onnx
import pytest
import text_models as tiny
import tritonclient.grpc as triton
from served_ensembles import serve_ensembles
from support import codes
from tritonclient.utils import InferenceServerException

import tritongen

pytestmark = pytest.mark.xdist_group("steps")

EMBED = "{data: texts.txt, steps: [{tokenize: tokenizer.json}, {model: %s}, {pool: mean}, normalize]}"
PHOTO = """{data: photos, preprocess: {resize: 10, crop: 8, mean: [0.4], std: [0.2]},
    steps: [decode_image, {model: colours}, softmax, {top_k: 2}]}"""
SPEC = f"""
backend: onnxruntime
instances: 1
models:
  encoder: {{source: encoder.onnx, precision: fp16}}
  first: {{source: encoder.onnx, precision: fp16}}
  leaky: {{source: encoder.onnx, precision: fp16}}
  head: {{source: head.onnx, precision: int8}}
  colours: {{source: colours.onnx, labels: colours.txt}}
ensembles:
  embed: {EMBED % "encoder"}
  other_tokenizer: {EMBED % "encoder"}
  wrong_pooling: {EMBED % "first"}
  padding_leak: {EMBED % "leaky"}
  classify:
    data: labelled.csv
    steps:
      [{{tokenize: tokenizer.json}}, {{model: encoder}}, {{pool: mean}}, normalize, {{model: head}},
       {{top_k: 3, labels: classes.txt}}]
  photo: {PHOTO}
  bgr: {PHOTO.replace(", softmax, {top_k: 2}", "")}
  shuffled_labels: {{steps: [{{model: colours}}, {{top_k: 1}}]}}
"""


def rewrite(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def serve_with_mask(path, mask_nodes):
    """Gives the pooling in a served graph another mask."""
    model = onnx.load(path)
    reader = next(node for node in model.graph.node if "attention_mask" in node.input)
    reader.input[0] = "planted"
    nodes = [*onnx.parser.parse_graph(f"g () => () {{ {mask_nodes} }}").node, *model.graph.node]
    model.graph.CopyFrom(
        onnx.helper.make_graph(nodes, "g", model.graph.input, model.graph.output, model.graph.initializer)
    )
    onnx.save(model, path)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    for write in (tiny.encoder, tiny.head, tiny.colours):
        write(folder / f"{write.__name__}.onnx")
    tiny.tokenizer(folder / "tokenizer.json")
    tiny.photos(folder / "photos")
    rows = [f"{text},{tiny.class_of(text)}" for text in tiny.sentences(60)]
    files = {"texts.txt": tiny.sentences(), "labelled.csv": ["text,label", *rows], "s.yaml": [SPEC]}
    for name, lines in (files | {"classes.txt": tiny.CLASSES, "colours.txt": tiny.WORDS[:3]}).items():
        (folder / name).write_text("\n".join(lines) + "\n")
    results = tritongen.build(folder / "s.yaml", folder / "repo")
    assert results.passed, results.findings
    repo = folder / "repo"
    tiny.tokenizer(repo / "other_tokenizer_tokenize/1/tokenizer.json", words=[*tiny.WORDS[:-1], "and"])
    rewrite(repo / "bgr_decode_image/1/step.json", '"rgb"', '"bgr"')
    rewrite(repo / "shuffled_labels_top_k/1/labels.txt", "green\nblue", "blue\ngreen")
    one = "one = Constant <value = int64 {1}> ()"
    only_first = "sums = CumSum(attention_mask, one) is_first = Equal(sums, one) planted = Cast <to = 7> (is_first)"
    serve_with_mask(repo / "first/1/model.onnx", f"{one} {only_first}")
    serve_with_mask(repo / "leaky/1/model.onnx", f"{one} planted = Max(attention_mask, one)")
    return repo


@pytest.fixture(scope="module")
def server(repository):
    with serve_ensembles(repository) as running:
        yield running


def validated(repository, server, name, **options):
    results = tritongen.validate(repository, name=name, server=f"grpc://{server.grpc}", **options)
    (validation,) = results.validations
    return results, {check.name: check for check in validation.checks}


def ask(server, model, *items):
    tensor = triton.InferInput("image" if model == "photo" else "text", [len(items), 1], "BYTES")
    tensor.set_data_from_numpy(np.array(items, object).reshape(-1, 1))
    with triton.InferenceServerClient(server.grpc) as client:
        return client.infer(model, [tensor])


@pytest.mark.server
@pytest.mark.parametrize(("name", "metric"), [("embed", "cosine"), ("classify", "top-1"), ("photo", "top-1")])
def test_right_ensembles_pass(name, metric, repository, server):
    results, checks = validated(repository, server, name)
    (validation,) = results.validations
    assert validation.status == "passed", results.findings
    assert {check.status for check in checks.values() if check.name != "http"} == {"passed"}
    assert (validation.metrics[0].name, validation.metrics[0].reference) == (metric, 1)


@pytest.mark.server
@pytest.mark.parametrize(
    ("name", "check", "said"),
    [
        ("other_tokenizer", "built-in step other_tokenizer_tokenize", "'input_ids' is 1 at"),
        ("wrong_pooling", "grpc", "'embedding'"),
        ("padding_leak", "texts of every length", "'embedding'"),
        ("shuffled_labels", "built-in step shuffled_labels_top_k", "'labels' is blue at [0, 0], expected green"),
        ("bgr", "built-in step bgr_decode_image", "'pixels' is"),
    ],
)
def test_planted_faults_fail(name, check, said, repository, server):
    results, checks = validated(repository, server, name)
    assert "validation-failed" in codes(results)
    assert checks["grpc"].status == checks[check].status == "failed"
    assert said in checks[check].detail


@pytest.mark.server
def test_other_wiring_than_was_built_fails(repository, server, tmp_path):
    copy = shutil.copytree(repository, tmp_path / "repo")
    rewrite(copy / "shuffled_labels/tritongen.json", '"input": "scores_before_top_k"', '"input": "image"')
    assert validated(copy, server, "shuffled_labels")[1]["wiring"].status == "failed"


@pytest.mark.server
def test_texts_of_any_length_get_their_own_answers_under_load(server):
    texts = [*tiny.sentences(30, seed=5), "cat " * 100 + "dog"]
    requests = [texts[start : start + 1 + start % 3] for start in range(len(texts))]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda request: ask(server, "embed", *request), requests))
    for request, reply in zip(requests, replies, strict=True):
        means = np.array([tiny.states_of(text).mean(axis=0) for text in request])
        np.testing.assert_allclose(
            reply.as_numpy("embedding"), means / np.linalg.norm(means, axis=1)[:, None], atol=3e-3
        )


@pytest.mark.server
def test_a_jpeg_gets_its_label_and_a_bad_request_its_reason(repository, server):
    reply = ask(server, "photo", (repository.parent / "photos/blue/2.jpg").read_bytes())
    assert (reply.as_numpy("labels")[0, 0], reply.as_numpy("classes")[0, 0]) == (b"blue", 2)
    assert 1 > reply.as_numpy("scores")[0, 0] > 0.5 > reply.as_numpy("scores")[0, 1] > 0
    with pytest.raises(InferenceServerException, match="send the bytes of a JPEG"):
        ask(server, "photo", "photos/blue/2.jpg")
    with pytest.raises(InferenceServerException, match="tokenize: 'utf-8' codec"):
        ask(server, "embed", b"\xff\xfe")


@pytest.mark.server
def test_bench_sends_texts(repository, server):
    options = {"concurrency": 4, "bench": {"max_seconds": 0.3}}
    results = tritongen.bench(repository, name="embed", server=f"grpc://{server.grpc}", **options)
    assert not codes(results, "error")
    assert results.measurements[0].throughput > 0


@pytest.mark.server
def test_with_the_native_backend(repository):
    results = tritongen.validate(repository, name="classify", server=native.tritonserver(), strict=True)
    if any("lacks the module tokenizers" in finding.message for finding in results.findings):
        pytest.skip("the native server's Python has no tokenizers")
    assert results.passed, results.findings
