"""A tiny tokenizer, and tiny models of text and of images, for the built-in steps."""

import json

import numpy as np
import onnx
from onnx import TensorProto as T
from onnx import helper as h
from onnx import numpy_helper
from small_models import weights

WORDS = [
    "red",
    "green",
    "blue",
    "cat",
    "dog",
    "bird",
    "runs",
    "sleeps",
    "sings",
    "fast",
    "slow",
    "here",
    "there",
    "big",
    "small",
    "old",
]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS]
CLASSES = ["apple", "berry", "cherry", "date", "elder"]
WIDTH = 16


def tokenizer(path, words=WORDS):
    """As many on the hub do, it has a truncation and a padding that are left over from training."""

    def special(token, type_id=0):
        return {"SpecialToken": {"id": token, "type_id": type_id}}

    vocabulary = {token: number for number, token in enumerate([*VOCABULARY[:4], *words])}
    single = [special("[CLS]"), {"Sequence": {"id": "A", "type_id": 0}}, special("[SEP]")]
    padding = {"direction": "Right", "pad_to_multiple_of": None, "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    content = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 24, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 24}, **padding},
        "added_tokens": [],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}, special("[SEP]", 1)],
            "special_tokens": {t: {"id": t, "ids": [vocabulary[t]], "tokens": [t]} for t in ("[CLS]", "[SEP]")},
        },
        "decoder": None,
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def sentences(count=40, seed=0):
    random = np.random.RandomState(seed)
    return [" ".join(random.choice(WORDS, random.randint(1, 22))) for _ in range(count)]


def _save(path, nodes, inputs, outputs, constants, opset=17):
    values = [[h.make_tensor_value_info(*tensor) for tensor in role] for role in (inputs, outputs)]
    graph = h.make_graph(nodes, "g", *values, [numpy_helper.from_array(a, name) for name, a in constants.items()])
    onnx.save(h.make_model(graph, opset_imports=[h.make_opsetid("", opset)], ir_version=8), path)
    return path


TABLE, MIX, HEAD = weights(len(VOCABULARY), WIDTH), weights(WIDTH, WIDTH, seed=1) / 4, weights(WIDTH, 5, seed=2)


def states_of(text, limit=24):
    """What `encoder` gives for one text, worked out without a tokenizer."""
    ids = [2, *[VOCABULARY.index(word) for word in text.split()][: limit - 2], 3]
    return np.tanh(TABLE[ids] @ MIX)


def encoder(
    path, opset=17, tokens="t", names=("input_ids", "attention_mask"), kind=T.INT64, output="last_hidden_state"
):
    nodes = [h.make_node("Gather", ["table", names[0]], ["e"]), h.make_node("MatMul", ["e", "mix"], ["embedding"])]
    nodes.append(h.make_node("Tanh", ["embedding"], [output]))
    inputs = [(name, kind, ["n", tokens]) for name in names]
    return _save(path, nodes, inputs, [(output, T.FLOAT, ["n", tokens, WIDTH])], {"table": TABLE, "mix": MIX}, opset)


def head(path):
    nodes = [h.make_node("MatMul", ["x", "head"], ["logits"])]
    return _save(path, nodes, [("x", T.FLOAT, ["n", WIDTH])], [("logits", T.FLOAT, ["n", 5])], {"head": HEAD * 3})


def class_of(text):
    vector = states_of(text).mean(axis=0)
    return CLASSES[(vector @ HEAD).argmax()]


def colours(path):
    """Its three classes are an image's mean red, green and blue. Its input has the name that the ensemble's has."""
    nodes = [h.make_node("ReduceMean", ["image"], ["scores"], axes=[2, 3], keepdims=0)]
    return _save(path, nodes, [("image", T.FLOAT, ["n", 3, 8, 8])], [("scores", T.FLOAT, ["n", 3])], {})


def photos(folder, count=12):
    """JPEG files of several sizes, in folders that are named after their strongest colour."""
    from PIL import Image

    random = np.random.RandomState(0)
    for number in range(3 * count):
        pixels = random.randint(0, 60, (random.randint(10, 30), random.randint(10, 30), 3)) + random.randint(0, 60, 3)
        pixels[..., number % 3] += 130
        (folder / WORDS[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / WORDS[number % 3] / f"{number}.jpg")
    return folder
