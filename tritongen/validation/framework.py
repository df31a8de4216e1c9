"""Compares a service with its framework's own pipeline, from the raw text or image to the answer.

The other checks follow the spec, so they share a wrong export, tokenizer, pooling or resize. This one shares nothing.
A service in FP32 is asked itself. In a lower precision, whose limits could hide such a fault, its steps and its source
model answer in FP32, and the other checks hold the server to those.
"""

import json
import os
import re
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from tritongen import progress
from tritongen.accuracy.answers import comparable
from tritongen.data.arrays import Array, Feed
from tritongen.errors import BadInput, TritongenError
from tritongen.files.urls import is_on_hub
from tritongen.inference.loaded import LoadedModel
from tritongen.pretrained.description import Sample, reference_samples
from tritongen.pretrained.model import Pretrained, open_pretrained
from tritongen.records.model import EnsembleRecord, FileRef, TakenOverRecord
from tritongen.records.results import Check
from tritongen.repository.references import places_of
from tritongen.server.client import RequestFailed
from tritongen.validation.oracle import Oracle

FRAMEWORK = "framework's pipeline"
MOST_USER_SAMPLES = 64
FRAMEWORK_TOLERANCE = 2e-3
"""Well above FP32's rounding, and well below what another interpolation of an image changes."""
_ABSOLUTE = 1e-5


def check_framework(loaded: LoadedModel, oracle: Oracle) -> tuple[Check, str | None] | None:
    """Return the check, and the pipeline's name if that was reached. None if the ensemble has no `reference`."""
    record = loaded.subject.stored.record
    if not (isinstance(record, EnsembleRecord | TakenOverRecord) and record.pipeline and oracle.pipeline):
        return None
    try:
        model = _recorded(record.pipeline, loaded)
        with progress.step(f"Validating {loaded.subject.title}: {FRAMEWORK}"):
            return _compare(loaded, oracle, model, dict(record.pipeline_arguments)), model.description.pipeline
    except TritongenError as error:
        return Check(name=FRAMEWORK, status="inconclusive", detail=f"It could not be run. {error}"), None


def _recorded(reference: FileRef, loaded: LoadedModel) -> Pretrained:
    folders = [str(path) for path in places_of(reference, loaded.subject.stored.folder) if os.path.isdir(path)]
    for location in [reference.location] if is_on_hub(reference.location) else folders:
        if (model := open_pretrained(location)).digest == reference.digest:
            return model
    raise BadInput("reference-missing", reference.location, "It is gone or has changed.", "Build again.")


def _compare(loaded: LoadedModel, oracle: Oracle, model: Pretrained, arguments: dict[str, Any]) -> Check:
    assert oracle.pipeline
    description, inputs = model.description, [entry.name for entry in loaded.wire.config.input]

    def failed(fault: str, samples: int = 0) -> Check:
        detail = f"It differs from {description.pipeline}: {fault}."
        return Check(name=FRAMEWORK, status="failed", detail=detail, samples=samples)

    shipped, steps = reference_samples(description.takes), oracle.pipeline.built_in_steps
    built_in = [step.stored.built_in_step for step in steps if step.stored.built_in_step]
    takes_images = any(step.kind == "decode_image" for step in built_in)
    if len(inputs) != len(shipped[0]) or takes_images != (description.takes == "image"):
        return failed(f"it takes {' and '.join(inputs)}, and the pipeline takes {description.takes}")
    for names in [step.class_names for step in built_in if step.class_names]:
        if all(re.fullmatch(r"LABEL_\d+", label) for label in description.labels):  # The model has no names.
            if description.task == "entities":
                arguments["labels"] = names
            continue
        for index, (name, label) in enumerate(zip(names, description.labels, strict=False)):
            if name != label.strip():
                return failed(f"it names class {index} '{name}', and the model '{label}'")
    user_samples = [sample for sample in _user_samples(loaded, inputs) if sample not in shipped]
    answers = [*model.answers(shipped, arguments), *(model.answers(user_samples, arguments) if user_samples else ())]
    ask: Callable[[Feed], Feed] = loaded.infer if loaded.limits.is_exact else oracle.answer
    count = 0
    for sample, expected in zip([*shipped, *user_samples], answers, strict=True):
        feed = {name: np.array([[value]], object) for name, value in zip(inputs, sample, strict=True)}
        if expected is None or not oracle.pipeline.accepts(loaded.wire, feed):
            continue
        try:
            fault = _DIFFERENCES[description.task or ""](ask(feed), expected)
        except (RequestFailed, BadInput) as error:
            fault = f"it gives no answer: {error.finding.message.rstrip('.')}"
        except KeyError as error:
            fault = f"it has no output {error}"
        if fault:
            shown = "an image" if takes_images else f"'{_start_of(sample)}'"
            return failed(f"for {shown}, {fault}", count)
        count += 1
    if not count:
        return Check(name=FRAMEWORK, status="inconclusive", detail="No sample is short enough for it.")
    subject = "It answers" if loaded.limits.is_exact else "In FP32, its steps and its source model answer"
    stated = "".join(f", with {key} {value!r}" for key, value in arguments.items() if key in ("max_length", "prompt"))
    detail = f"{subject} as {description.pipeline} does{stated}."
    return Check(name=FRAMEWORK, status="passed", detail=detail, samples=count)


def _user_samples(loaded: LoadedModel, inputs: Sequence[str]) -> list[Sample]:
    feeds = islice(loaded.request_inputs.dataset or (), MOST_USER_SAMPLES)
    values = ([feed[name].flat[0] for name in inputs] for feed in feeds)
    return [tuple(value.encode() if isinstance(value, str) else bytes(value) for value in row) for row in values]


def _start_of(sample: Sample) -> str:
    text = " ".join(b" / ".join(sample).decode(errors="replace").split())
    return text if len(text) <= 40 else f"{text[:40]}… ({len(text.split())} words)"


def _output(found: Feed, name: str) -> Array:
    """Return the named output, flattened. A model's only output may have any name."""
    return (next(iter(found.values())) if len(found) == 1 else found[name]).ravel()


def _numbers(name: str, found: Array, expected: Any, absolute: float = _ABSOLUTE) -> str | None:
    right = np.ravel(expected)
    if found.shape != right.shape:
        return f"'{name}' has {found.size} values, expected {right.size}"
    wrong = np.flatnonzero(~np.isclose(found, right, FRAMEWORK_TOLERANCE, absolute))
    if not wrong.size:
        return None
    return f"'{name}' has {found[wrong[0]]:.4g}, expected {right[wrong[0]]:.4g}"


def _embedding(found: Feed, expected: list[float]) -> str | None:
    vector, right = _output(found, "embedding").astype(np.float64), np.array(expected)
    if vector.shape != right.shape:
        return f"'embedding' has {vector.size} values, expected {right.size}"
    length, right_length = np.linalg.norm(vector), np.linalg.norm(right)
    if np.linalg.norm(vector - right) <= FRAMEWORK_TOLERANCE * right_length:
        return None
    cosine = vector @ right / max(length * right_length, 1e-30)
    return f"'embedding' has the cosine {cosine:.5f} and the length {length:.4g}, expected 1 and {right_length:.4g}"


def _ranking(found: Feed, expected: list[float]) -> str | None:
    is_logit = not 0 <= expected[0] <= 1
    return _numbers("scores", _output(found, "scores"), expected, FRAMEWORK_TOLERANCE if is_logit else 10 * _ABSOLUTE)


def _classes(found: Feed, expected: list[float]) -> str | None:
    """Compare classes by their scores, so that two nearly tied classes may change places."""
    if "classes" not in found and "scores" not in found:
        return _numbers("probabilities", _output(found, "probabilities"), expected)
    scores = found["scores"].ravel()
    if fault := _numbers("scores", scores, sorted(expected, reverse=True)[: len(scores)]):
        return fault
    classes = found["classes"].ravel() if "classes" in found else ()
    for index, score in zip(classes, scores, strict=False):
        if index >= len(expected) or _numbers("scores", np.array([score]), expected[index]):
            return f"it gives class {index} the score {score:.4g}, which is that of another class"
    return None


def _entities(found: Feed, expected: list[dict[str, Any]]) -> str | None:
    entities = json.loads(_output(found, "entities")[0])
    spans, expected_spans = ([f"{e['label']} {e['start']}:{e['end']}" for e in side] for side in (entities, expected))
    if spans != expected_spans:
        return f"it finds {spans[:5]}, expected {expected_spans[:5]}"
    return _numbers(
        "score", np.array([entity["score"] for entity in entities]), [entity["score"] for entity in expected]
    )


def _answer(found: Feed, expected: dict[str, Any]) -> str | None:
    answer = comparable(found["answer"]).flat[0].decode(errors="replace")
    if answer != expected["answer"]:
        return f"it answers '{answer:.60}', expected '{expected['answer']:.60}'"
    faults = (
        _numbers(name, found[name].ravel(), expected[name]) for name in ("start", "end", "score") if name in found
    )
    return next(filter(None, faults), None)


_DIFFERENCES: dict[str, Callable[[Feed, Any], str | None]] = {
    "embedding": _embedding,
    "ranking": _ranking,
    "classes": _classes,
    "entities": _entities,
    "answer": _answer,
}
