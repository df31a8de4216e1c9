"""Describes, exports and runs the model in the folder `model`, with its own framework.

This runs in the environment that `framework.py` sets up, and imports nothing of tritongen's. With no argument, it only
imports the libraries. Otherwise the argument is a request, as `model.py` writes it.
"""

import base64
import importlib.util
import inspect
import io
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image

FOLDER = "model"
LOADING = {"dtype": torch.float32, "use_safetensors": True, "attn_implementation": "eager"}
_POOLINGS = {"mean": "mean", "cls": "cls", "max": "max", "lasttoken": "last"}
_POOLINGS |= {"weightedmean": "weighted_mean", "mean_sqrt_len_tokens": "mean_sqrt_len"}
_NO_LIMIT = 10**6
_TOP_K = 5


class Unsupported(Exception):
    pass


class NoService(Exception):
    """No service can be built for the model, but it can still be served as bare tensors."""


def _import_torchvision() -> None:
    """Let torchvision be imported beside a CPU build of PyTorch.

    PyPI's build cannot load its detection kernels there, and then fails on import. Only its transforms are used, which
    are plain Python, so it is enough to declare the kernels that it asks for.
    """
    if torch.version.cuda is None and (found := importlib.util.find_spec("torchvision")):
        assert found.origin
        if any(Path(found.origin).parent.parent.glob("torchvision.libs/libcudart*")):
            for name in ("nms", "qnms"):
                torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float iou) -> Tensor")


_import_torchvision()
import transformers  # noqa: E402


@dataclass
class Loaded:
    model: Any
    description: dict[str, Any]
    outputs: tuple[str, ...] = ()
    """The outputs to export. Default: every tensor."""
    tokenizer: Any = None
    answer: Callable[..., Any] | None = None


def _json(name: str) -> Any:
    path = Path(FOLDER, name)
    return json.loads(path.read_bytes()) if path.exists() else {}


def load(arguments: dict[str, Any]) -> Loaded:
    config, modules = _json("config.json"), _json("modules.json")
    needs_code = "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING
    if needs_code or any(not module["type"].startswith("sentence_transformers.") for module in modules):
        raise Unsupported("it needs the repository's own code, which tritongen never runs")
    kind = _json("config_sentence_transformers.json").get("model_type", "SentenceTransformer")
    if modules and kind == "SentenceTransformer":
        return _embedder(arguments)
    if not config:
        raise Unsupported("it has no config.json, so neither Transformers nor timm saved it")
    model = _model(config)
    name = type(model).__name__
    try:
        if name.endswith("ForSequenceClassification") and model.config.num_labels == 1 and not _is_regression(config):
            return _reranker(arguments)
        if name.endswith("ForSequenceClassification") and not _is_regression(config):
            return _text_classifier(model, arguments)
        if name.endswith("ForTokenClassification"):
            return _tagger(model, arguments)
        if name.endswith("ForQuestionAnswering"):
            return _reader(model, arguments)
        if "ForImageClassification" in name and model.config.num_labels > 1:
            return _image_classifier(model)
        raise NoService(f"tritongen has no service for {'regression' if _is_regression(config) else name}")
    except NoService as error:
        return Loaded(model, {"gap": str(error)})


def _is_regression(config: dict[str, Any]) -> bool:
    return config.get("problem_type") == "regression" and "sentence_transformers" not in config


def _model(config: dict[str, Any]) -> Any:
    options = dict(LOADING)
    if "pretrained_cfg" in config:  # Transformers wraps timm's models, with timm's own transforms.
        name = "AutoModelForImageClassification" if config.get("num_classes") else "AutoModel"
        del options["attn_implementation"]
        options["config"] = transformers.AutoConfig.from_pretrained(FOLDER, trust_remote_code=False)
        (options["config"].model_args or {}).pop("num_classes", None)  # timm saves it, and the wrapper passes it again.
    else:
        name = (config.get("architectures") or ["AutoModel"])[0]
    loader = getattr(transformers, name, transformers.AutoModel)
    model, report = loader.from_pretrained(FOLDER, output_loading_info=True, trust_remote_code=False, **options)
    if missing := sorted(key for key in report["missing_keys"] if "masked_spec_embed" not in key):
        raise Unsupported(f"its weights lack {missing[0]}, which would be random")
    return model.eval()


def _tokenizer(model: Any, arguments: dict[str, Any], tokenizer: Any = None) -> Any:
    tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(FOLDER, trust_remote_code=False)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise NoService("its tokenizer cannot be written as a tokenizer.json")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise NoService("its tokenizer was not saved with it")
    positions = getattr(model.config, "max_position_embeddings", None) or 0
    if positions > 0:  # RoBERTa and its relatives count positions from after the padding's id.
        positions -= getattr(getattr(model.base_model, "embeddings", None), "padding_idx", -1) + 1
    limits = [limit for limit in (tokenizer.model_max_length, positions) if 0 < limit < _NO_LIMIT]
    tokenizer.model_max_length = arguments.get("max_length") or min(limits, default=512)
    return tokenizer


def _labels(model: Any) -> list[str]:
    return [str(model.config.id2label[index]) for index in range(model.config.num_labels)]


def _pipeline(task: str, model: Any, **parts: Any) -> tuple[Any, str]:
    title = f"the {task} pipeline of Transformers {transformers.__version__}"
    return transformers.pipeline(task, model=model, device="cpu", **parts), title


def _embedder(arguments: dict[str, Any]) -> Loaded:
    import sentence_transformers

    whole = sentence_transformers.SentenceTransformer(FOLDER, device="cpu", model_kwargs=dict(LOADING)).eval()
    kinds = [type(module).__name__ for module in whole]
    if kinds[0] != "Transformer":
        raise Unsupported(f"its first module is a {kinds[0]}, and only a Transformer can be exported")
    tokenizer = _tokenizer(whole[0].auto_model, arguments, whole.tokenizer)
    whole.max_seq_length = tokenizer.model_max_length
    prompt = whole.prompts.get(whole.default_prompt_name) or ""
    description = {
        "task": "embedding",
        "pipeline": f"SentenceTransformer.encode of Sentence Transformers {sentence_transformers.__version__}",
        "prompt": prompt,
        "prompts": {name: text for name, text in whole.prompts.items() if text},
    }

    def answer(text: str) -> Any:
        return whole.encode(text, prompt=arguments.get("prompt", prompt)).tolist()

    if kinds[1:] in (["Pooling"], ["Pooling", "Normalize"]) and (pooling := _POOLINGS.get(str(whole[1].pooling_mode))):
        steps = [{"pool": pooling}, *(["normalize"] if "Normalize" in kinds else [])]
        description |= {"steps": steps, "include_prompt": whole[1].include_prompt}
        return Loaded(whole[0].auto_model, description, ("last_hidden_state",), tokenizer, answer)
    return Loaded(_WholeEmbedder(whole), description, ("embedding",), tokenizer, answer)


class _WholeEmbedder(torch.nn.Module):
    """Wraps a whole embedder whose modules no built-in step computes, such as a dense layer after the pooling."""

    def __init__(self, whole: Any) -> None:
        super().__init__()
        self.whole, self.config = whole, whole[0].auto_model.config

    def forward(self, input_ids: Any, attention_mask: Any) -> Any:
        features = {"input_ids": input_ids, "attention_mask": attention_mask}
        return {"embedding": self.whole(features)["sentence_embedding"]}


def _reranker(arguments: dict[str, Any]) -> Loaded:
    import sentence_transformers

    whole = sentence_transformers.CrossEncoder(FOLDER, device="cpu", model_kwargs=dict(LOADING)).eval()
    tokenizer = _tokenizer(whole.model, arguments, whole.tokenizer)
    whole.max_seq_length = tokenizer.model_max_length
    if (activation := type(whole.activation_fn).__name__) not in ("Identity", "Sigmoid"):
        raise NoService(f"no built-in step computes its activation, {activation}")
    description = {
        "task": "ranking",
        "pipeline": f"CrossEncoder.predict of Sentence Transformers {sentence_transformers.__version__}",
        "takes": "pairs",
        "steps": [{"sigmoid": True, "outputs": {"probabilities": "scores"}}] if activation == "Sigmoid" else [],
    }

    def answer(query: str, passage: str) -> Any:
        return whole.predict([(arguments.get("prompt", "") + query, passage)]).tolist()

    return Loaded(whole.model, description, ("logits",), tokenizer, answer)


def _classes(model: Any) -> dict[str, Any]:
    """Describe a classifier, and make it name its classes by number, since two classes can share a name."""
    labels, is_multi_label = _labels(model), model.config.problem_type == "multi_label_classification"
    model.config.id2label = {index: str(index) for index in range(len(labels))}
    best = len(labels) if is_multi_label else min(len(labels), _TOP_K)
    return {"task": "classes", "labels": labels, "steps": ["sigmoid" if is_multi_label else "softmax", {"top_k": best}]}


def _by_class(ranked: list[dict[str, Any]]) -> list[float]:
    return [entry["score"] for entry in sorted(ranked, key=lambda entry: int(entry["label"]))]


def _text_classifier(model: Any, arguments: dict[str, Any]) -> Loaded:
    tokenizer, description = _tokenizer(model, arguments), _classes(model)
    run, title = _pipeline("text-classification", model, tokenizer=tokenizer)
    is_inference = "entailment" in [label.lower() for label in description["labels"]]

    def answer(text: str, pair: str | None = None) -> Any:
        given = {"text": arguments.get("prompt", "") + text, "text_pair": pair}
        return _by_class(run([given], top_k=None, truncation=True)[0])

    description |= {"pipeline": title, "takes": "pairs" if is_inference else "text"}
    return Loaded(model, description, ("logits",), tokenizer, answer)


def _tagger(model: Any, arguments: dict[str, Any]) -> Loaded:
    tokenizer = _tokenizer(model, arguments)
    marks_pieces = getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None)
    strategy = arguments.get("aggregation") or ("first" if marks_pieces else "simple")
    model.config.id2label = dict(enumerate(arguments.get("labels") or _labels(model)))
    run, title = _pipeline("token-classification", model, tokenizer=tokenizer, aggregation_strategy=strategy)

    def answer(text: str) -> Any:
        return [
            {"label": one["entity_group"], "score": float(one["score"]), "start": one["start"], "end": one["end"]}
            for one in run(text)
        ]

    description = {"task": "entities", "pipeline": title, "labels": _labels(model), "aggregation": strategy}
    description["steps"] = [{"entities": strategy}]
    return Loaded(model, description, ("logits",), tokenizer, answer)


def _reader(model: Any, arguments: dict[str, Any]) -> Loaded:
    tokenizer = _tokenizer(model, arguments)
    run, title = _pipeline("question-answering", model, tokenizer=tokenizer)

    def answer(question: str, context: str) -> Any:
        """Answer from as much of the context as fits one window, which is all that the service reads."""
        limit = tokenizer.model_max_length
        whole, kept = tokenizer(question, context), tokenizer(question, context, truncation=True)
        if len(whole["input_ids"]) > limit:
            last = max(index for index, sequence in enumerate(kept.sequence_ids()) if sequence == 1)
            context = context[: kept.token_to_chars(last).end]
        return run(question=question, context=context, max_seq_len=limit, doc_stride=0)

    description = {"task": "answer", "pipeline": title, "takes": "pairs", "steps": ["answer"]}
    return Loaded(model, description, ("start_logits", "end_logits"), tokenizer, answer)


def _image_processor(config: Any) -> Any:
    """Load the image processor with Pillow, as the built-in step resizes. torchvision's resize rounds differently."""
    if config.model_type == "timm_wrapper":
        return transformers.AutoImageProcessor.from_pretrained(FOLDER, trust_remote_code=False)
    if _json("preprocessor_config.json") or _json("processor_config.json"):
        return transformers.AutoImageProcessor.from_pretrained(FOLDER, trust_remote_code=False, backend="pil")
    return None


def _image_classifier(model: Any) -> Loaded:
    processor, is_timm = _image_processor(model.config), model.config.model_type == "timm_wrapper"
    if not processor:
        raise NoService("its image processor was not saved with it")
    preprocess, description = _preprocess(processor, is_timm), _classes(model)
    run, title = _pipeline("image-classification", model, image_processor=processor)

    def answer(file: bytes) -> Any:
        return _by_class(run(Image.open(io.BytesIO(file)), top_k=model.config.num_labels))

    title += ", with timm's model and transforms" if is_timm else ""
    description |= {"pipeline": title, "takes": "image", "preprocess": preprocess}
    return Loaded(model, description, ("logits",), None, answer)


def _preprocess(processor: Any, is_timm: bool) -> dict[str, Any]:
    """Watch the processor at work on plain images. Each family reads the same settings by rules of its own."""

    def processed(color: str, size: tuple[int, int]) -> Any:
        return processor(Image.new("RGB", size, color), return_tensors="pt")["pixel_values"][0].double()

    with mock.patch.object(Image.Image, "resize", autospec=True, side_effect=Image.Image.resize) as resize:
        black, white = processed("black", (1201, 803)), processed("white", (803, 1201))
    calls = [inspect.signature(Image.Image.resize).bind(*c.args, **c.kwargs).arguments for c in resize.call_args_list]
    if len(calls) != 2 or black.shape != white.shape or len(black) != 3 or white.flatten(1).std(1).max() > 1e-6:
        raise NoService("its images are not prepared by one resize, a centre crop and a scaling")
    (width, height), other = calls[0]["size"], calls[1]["size"]
    std = 1 / (white - black)[:, 0, 0]
    steps = {
        "resize": [height, width] if tuple(other) == (width, height) else height,
        "interpolation": Image.Resampling(calls[0]["resample"]).name.lower(),
        "color": "rgb" if processed("red", (64, 64))[0, 0, 0] > black[0, 0, 0] else "bgr",
        "mean": [round(value, 6) + 0.0 for value in (-black[:, 0, 0] * std).tolist()],
        "std": [float(f"{value:.6g}") for value in std.tolist()],
    }
    if list(black.shape[1:]) != steps["resize"]:
        steps |= {"crop": list(black.shape[1:]), "crop_rounding": "nearest" if is_timm else "down"}
    return steps


def _example(loaded: Loaded, rows: int, size: int) -> dict[str, Any]:
    """Make example inputs. Texts are padded, so that the trace keeps the mask."""
    model, config, inputs = loaded.model, loaded.model.config, {}
    takes, main = inspect.signature(model.forward).parameters, getattr(model, "main_input_name", "input_ids")
    if main == "input_ids":
        text = config.get_text_config()
        mask = (torch.arange(size) < size - 2 * torch.arange(rows)[:, None]).long()
        ids = torch.randint(5, min(text.vocab_size, 1000), (rows, size))
        ids[:, 2] = int(np.ravel(getattr(text, "eos_token_id", None) or 5)[0])  # Some models read the state there.
        inputs[main] = ids.masked_fill(mask == 0, getattr(text, "pad_token_id", None) or 0)
        inputs["attention_mask"] = mask
        names = getattr(loaded.tokenizer, "model_input_names", ["token_type_ids"])
        if "token_type_ids" in takes and "token_type_ids" in names and getattr(config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = (torch.arange(size) > 4) * mask
    elif main == "input_values":
        inputs[main] = torch.randn(rows, 1000 * size)
    elif main == "input_features" and hasattr(config, "max_source_positions"):
        inputs[main] = torch.randn(rows, config.num_mel_bins, 2 * config.max_source_positions)
    elif main != "pixel_values":
        raise Unsupported(f"tritongen cannot make an example of its input, {main}")
    if main == "pixel_values" or ("pixel_values" in takes and "pixel_mask" not in takes and not loaded.outputs):
        inputs["pixel_values"] = torch.randn(rows, *_image_shape(config))
    if config.is_encoder_decoder and "decoder_input_ids" in takes and not loaded.outputs:
        inputs["decoder_input_ids"] = torch.randint(5, 50, (rows, size - 3))
    return inputs


def _image_shape(config: Any) -> list[int]:
    if processor := _image_processor(config):
        return list(processor(Image.new("RGB", (640, 480)), return_tensors="pt")["pixel_values"].shape[1:])
    vision = getattr(config, "vision_config", config)
    return [getattr(vision, "num_channels", 3), *np.broadcast_to(getattr(vision, "image_size", 224), 2).tolist()]


class _Positional(torch.nn.Module):
    def __init__(self, model: Any, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors: Any) -> Any:
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(result[name] for name in self.outputs)


def export(loaded: Loaded, path: Path) -> None:
    """Export by tracing, which is quick but can freeze a size, so check another size. Fall back to `torch.export`."""
    import onnxruntime

    torch.manual_seed(0)
    loaded.model.config.use_cache = False
    example, other = _example(loaded, 2, 11), _example(loaded, 3, 24)
    expected = {name: value for name, value in loaded.model(**other).items() if torch.is_tensor(value)}
    outputs = list(loaded.outputs or expected)
    lengths = {name: "targets" if name.startswith("decoder") else "length" for name in example}
    axes = {name: {0: "batch"} | ({1: lengths[name]} if example[name].ndim == 2 else {}) for name in example}
    shapes = {name: value.shape for name, value in loaded.model(**example).items() if name in outputs}
    varying = {
        name: {
            axis: {(2, 3): "batch", (11, 24): "length"}.get(sizes, f"{name}_{axis}")
            for axis, sizes in enumerate(zip(shapes[name], expected[name].shape, strict=True))
            if sizes[0] != sizes[1]
        }
        for name in outputs
    }
    network = _Positional(loaded.model, list(example), outputs).eval()

    def attempt(**options: Any) -> None:
        for stale in path.parent.iterdir():
            stale.unlink()
        names = {"input_names": list(example), "output_names": outputs}
        torch.onnx.export(network, tuple(example.values()), str(path), **names, **options)
        session = onnxruntime.InferenceSession(path)
        found = session.run(outputs, {tensor.name: other[tensor.name].numpy() for tensor in session.get_inputs()})
        for name, array in zip(outputs, found, strict=True):
            right = expected[name].numpy()
            if array.shape != right.shape or not np.abs(array - right).max() <= 1e-3 * np.abs(right).max():
                raise Unsupported(f"its export gives another '{name}' than PyTorch at another batch size and length")

    try:
        attempt(dynamo=False, opset_version=17, dynamic_axes=axes | varying)
    except Exception:
        attempt(dynamo=True, opset_version=18, dynamic_shapes=(tuple(axes.values()),))


def _is_usable(own: Path, loaded: Loaded) -> bool:
    """Return whether the repository has its own ONNX file, with the outputs that the service reads."""
    import onnx

    if not own.exists():
        return False
    outputs = {value.name for value in onnx.load(own, load_external_data=False).graph.output}
    return all(
        name in outputs or (name == "last_hidden_state" and "token_embeddings" in outputs) for name in loaded.outputs
    )


def main(request: dict[str, Any]) -> None:
    output, samples = Path(request["output"]), request["samples"]
    loaded = load(request.get("arguments", {}))
    takes = loaded.description.get("takes", "text")
    if request["job"] == "prepare":
        samples = samples[takes]
        if not _is_usable(output / "model.onnx", loaded):
            export(loaded, output / "model.onnx")
        if loaded.tokenizer:
            loaded.description["max_length"] = limit = loaded.tokenizer.model_max_length
            loaded.tokenizer.backend_tokenizer.save(str(output / "tokenizer.json"))
            (output / "tokenizer_config.json").write_text(json.dumps({"model_max_length": limit}))
        if labels := loaded.description.get("labels"):
            (output / "labels.txt").write_text("".join(f"{label}\n" for label in labels), encoding="utf-8")
        (output / "description.json").write_text(json.dumps(loaded.description))
    if loaded.answer:
        decoded = ([base64.b64decode(value) for value in sample] for sample in samples)
        values = ([value if takes == "image" else value.decode() for value in sample] for sample in decoded)
        answers = [loaded.answer(*sample) if all(sample) else None for sample in values]  # Some refuse an empty text.
        (output / "answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        with torch.no_grad():
            main(json.loads(Path(sys.argv[1]).read_bytes()))
    else:
        for module in ("transformers.pipelines", "sentence_transformers", "timm", "onnxruntime"):
            if importlib.util.find_spec(module):
                importlib.import_module(module)
