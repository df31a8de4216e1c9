"""One of tritongen's built-in steps, for Triton's Python backend. step.json, beside this file, says which."""

from __future__ import annotations

import importlib
import io
import json
from pathlib import Path
from typing import Any, Callable, Dict

import numpy as np
import triton_python_backend_utils as pb

Step = Callable[[Dict[str, Any]], Dict[str, Any]]
HERE = Path(__file__).parent
# Clients choose the bytes, and some of Pillow's other formats are read by starting a program.
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "AVIF")


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self._types = {entry["name"]: pb.triton_string_to_numpy(entry["data_type"]) for entry in config["output"]}
        settings = json.loads((HERE / "step.json").read_bytes())
        self._kind = settings["kind"]
        try:
            makers = {"tokenize": _tokenize, "decode_image": _decode_image, "entities": _entities, "answer": _answer}
            self._step = makers.get(self._kind, _compute)(settings)
        except ModuleNotFoundError as error:
            raise pb.TritonModelException(
                f"The server's Python lacks the module {error.name}. Install {' '.join(settings['requirements'])} "
                "there, or serve the image that `tritongen bundle` describes."
            ) from None

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        """Answer one request. A bad one fails alone, without those that were batched with it."""
        try:
            outputs = self._step({tensor.name(): tensor.as_numpy() for tensor in request.inputs()})
        except Exception as error:
            return pb.InferenceResponse([], pb.TritonError(f"{self._kind}: {error}"))
        return pb.InferenceResponse(
            [pb.Tensor(name, np.ascontiguousarray(outputs[name], dtype)) for name, dtype in self._types.items()]
        )


def _tokenize(settings: dict[str, Any]) -> Step:
    how = settings["tokenization"]
    tokens, with_offsets = importlib.import_module("tokens"), "offsets" in how["fields"]
    if with_offsets and not tokens.HAS_OFFSETS:
        raise pb.TritonModelException(f"{tokens.NO_OFFSETS} Install {settings['requirements'][0]} on the server.")
    options = (how[key] for key in ("max_length", "prompt", "lowercase", "truncate"))
    encoder = tokens.TextEncoder(HERE / "tokenizer.json", *options)
    return lambda inputs: encoder.encode([inputs[name].ravel() for name in how["texts"]], how["multiple"], with_offsets)


def _decode_image(settings: dict[str, Any]) -> Step:
    pixels, payloads = importlib.import_module("pixels"), importlib.import_module("payloads")

    def decode(file: bytes) -> Any:
        try:
            return pixels.decode(io.BytesIO(file), settings["preprocess"], settings["as_uint8"], IMAGE_FORMATS)
        except pixels.Image.UnidentifiedImageError:
            raise ValueError(f"send the bytes of a {', '.join(IMAGE_FORMATS)} file, or their Base64") from None

    return lambda inputs: {"pixels": np.stack([decode(payloads.file_bytes(file)) for file in inputs["image"].ravel()])}


def _entities(settings: dict[str, Any]) -> Step:
    spans, names = importlib.import_module("spans"), _class_names()
    return lambda x: spans.entities(x["input"], x["offsets"], x["text"], settings["aggregation"], names)


def _answer(_: dict[str, Any]) -> Step:
    spans = importlib.import_module("spans")
    return lambda x: spans.answers(x["start_logits"], x["end_logits"], x["offsets"], x["text"])


def _class_names() -> list[str]:
    labels = HERE / "labels.txt"
    return labels.read_text(encoding="utf-8").split("\n")[:-1] if labels.exists() else []


def _compute(settings: dict[str, Any]) -> Step:
    operations, names = importlib.import_module("operations"), _class_names()
    pooling = settings.get("pooling"), settings.get("prompt_tokens")
    steps: dict[str, Step] = {
        "pool": lambda x: {"embedding": operations.pool(x["input"], x.get("attention_mask"), *pooling)},
        "normalize": lambda x: {"embedding": operations.normalize(x["input"])},
        "softmax": lambda x: {"probabilities": operations.softmax(x["input"])},
        "sigmoid": lambda x: {"probabilities": operations.sigmoid(x["input"])},
        "top_k": lambda x: operations.top_k(x["input"], settings["k"], names),
    }
    return steps[settings["kind"]]
