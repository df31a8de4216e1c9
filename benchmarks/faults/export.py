"""Exports one pretrained model with its samples: `python export.py NAME FOLDER`.

It needs torch, so `pretrained.py` runs it in an environment of its own. It writes model.onnx, samples.npz,
calibration.npz and truth.npy, which holds what the model's score is measured against.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import sklearn.datasets
import texts
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from skimage import data as photos
from torch import nn

SAMPLES, CALIBRATION = 1000, 64
TEXT_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
SIDE = 96


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """With the names of timm's weights. Importing timm itself would need torchvision."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(64, width // 2), width), Block(width, width)) for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, images):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(images)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


class Bert(nn.Module):
    """Calls the layers itself, since the mask code of transformers does not trace."""

    def __init__(self, model):
        super().__init__()
        self.bert, self.classifier = model.bert, model.classifier

    def forward(self, ids, mask, types):
        hidden = self.bert.embeddings(input_ids=ids, token_type_ids=types)
        penalty = (1 - mask[:, None, None].float()) * torch.finfo(torch.float32).min
        for layer in self.bert.encoder.layer:
            hidden = layer(hidden, penalty)
        return self.classifier(self.bert.pooler(hidden) if self.bert.pooler else hidden)


def export(model, feed, folder, output_axes=("batch",)):
    axes = {name: dict(enumerate(["batch", "length"] if name in TEXT_INPUTS else ["batch"])) for name in feed}
    options = {"input_names": list(feed), "output_names": ["logits"], "opset_version": 17, "dynamo": False}
    example = tuple(torch.from_numpy(array[:2]) for array in feed.values())
    axes["logits"] = dict(enumerate(output_axes))
    torch.onnx.export(model.eval(), example, folder / "model.onnx", dynamic_axes=axes, **options)


def answers(folder, feed):
    session, count = onnxruntime.InferenceSession(folder / "model.onnx"), len(next(iter(feed.values())))
    batches = ({name: array[start : start + 40] for name, array in feed.items()} for start in range(0, count, 40))
    return np.concatenate([session.run(None, batch)[0] for batch in batches])


def save(folder, feed, truth):
    np.savez(folder / "samples.npz", **{name: array[:SAMPLES] for name, array in feed.items()})
    np.savez(folder / "calibration.npz", **{name: array[SAMPLES:] for name, array in feed.items()})
    np.save(folder / "truth.npy", truth[:SAMPLES])


def tokenized(repository, length, *columns, **options):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repository)
    tokens = tokenizer(*columns, padding="max_length", truncation=True, max_length=length, **options)
    return {name: np.array(tokens[name], np.int64) for name in TEXT_INPUTS}, tokens


def crops(count, random):
    pictures = [photos.astronaut(), photos.chelsea(), photos.coffee(), photos.rocket(), photos.camera()]
    pictures += [photos.coins(), photos.clock(), photos.stereo_motorcycle()[0]]
    pictures = [Image.fromarray(p).convert("RGB") for p in [*pictures, *sklearn.datasets.load_sample_images().images]]
    for index in range(count):
        picture = pictures[index % len(pictures)]
        side = random.uniform(0.25, 1) * min(picture.size)
        x, y = (random.uniform(0, size - side) for size in picture.size)
        pixels = np.asarray(picture.resize((SIDE, SIDE), box=(x, y, x + side, y + side)))[:, :: random.choice([1, -1])]
        yield ((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1).astype(np.float32)


def resnet18(folder, random):
    """Many crops show no object, so the third of them that the model is least sure of is left out."""
    model, count = ResNet18(), SAMPLES + CALIBRATION
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    images = np.stack(list(crops(count * 3 // 2, random)))
    export(model, {"images": images}, folder)
    logits = answers(folder, {"images": images})
    kept = random.permutation(torch.from_numpy(logits).softmax(1).amax(1).argsort().numpy()[-count:])
    save(folder, {"images": images[kept]}, logits[kept])


def minilm(folder, random):
    """The published graph, followed by the mean over the tokens and the normalization of sentence-transformers."""
    repository, node = "Xenova/all-MiniLM-L6-v2", onnx.helper.make_node
    model = onnx.load(hf_hub_download(repository, "onnx/model.onnx"))
    pooling = [
        node("Cast", ["attention_mask"], ["in_use"], "in_use", to=onnx.TensorProto.FLOAT),
        node("Unsqueeze", ["in_use"], ["token_weights"], "token_weights", axes=[2]),
        node("Mul", ["last_hidden_state", "token_weights"], ["weighted"], "weighted"),
        node("ReduceMean", ["weighted"], ["pooled"], "pooled", axes=[1], keepdims=0),
        node("ReduceL2", ["pooled"], ["norm"], "norm", axes=[1]),
        node("Div", ["pooled", "norm"], ["embedding"], "normalize"),
    ]
    model.graph.node.extend(pooling)
    embedding = onnx.helper.make_tensor_value_info("embedding", onnx.TensorProto.FLOAT, ["batch_size", 384])
    model.graph.output[0].CopyFrom(embedding)
    onnx.save(model, folder / "model.onnx")
    feed, _ = tokenized(repository, 24, texts.sentences(SAMPLES + CALIBRATION, random))
    save(folder, feed, answers(folder, feed))


def reranker(folder, random):
    from transformers import AutoModelForSequenceClassification

    repository = "cross-encoder/ms-marco-MiniLM-L6-v2"
    feed, _ = tokenized(repository, 28, *texts.queries_with_passages(SAMPLES + CALIBRATION, random))
    model = AutoModelForSequenceClassification.from_pretrained(repository, attn_implementation="eager")
    export(Bert(model), feed, folder)
    save(folder, feed, answers(folder, feed))


def ner(folder, random):
    """The truth is the tag of each word's first token, and -1 for every other token."""
    from transformers import AutoModelForTokenClassification

    repository = "dslim/bert-base-NER"
    model = AutoModelForTokenClassification.from_pretrained(repository, attn_implementation="eager")
    words, tags = texts.tagged_sentences(SAMPLES + CALIBRATION, random)
    feed, tokens = tokenized(repository, 16, words, is_split_into_words=True)
    truth = np.full(feed["input_ids"].shape, -1)
    for row, sentence in enumerate(tags):
        owners = tokens.word_ids(row)
        for word in set(owners) - {None}:
            truth[row, owners.index(word)] = model.config.label2id[sentence[word]]
    export(Bert(model), feed, folder, ("batch", "length"))
    save(folder, feed, truth)


if __name__ == "__main__":
    exporters = {function.__name__: function for function in (resnet18, minilm, reranker, ner)}
    exporters[sys.argv[1]](Path(sys.argv[2]), np.random.RandomState(0))
