"""Reads every sample once, and says what was found and what was left out."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from tritongen import progress
from tritongen.data.chunks import Chunk
from tritongen.data.dataset import Dataset
from tritongen.data.label_choice import class_count, scored_outputs
from tritongen.data.samples import SampleCheck
from tritongen.data.targets import FolderLabel, class_index, is_class
from tritongen.datatypes import FLOATS
from tritongen.errors import BadInput

_GENERATED = 64
"""A generator may be slow or endless, so only so many of its samples are checked early."""
_ANY_CLASS = 2**31
_LISTED = 10


@dataclass
class _Summary:
    count: int = 0
    first_label: Any = None
    origin: str = ""
    columns: tuple[str, ...] = ()
    classes: Counter[int] = field(default_factory=Counter)
    unused: dict[str, None] = field(default_factory=dict)
    skipped: dict[str, None] = field(default_factory=dict)


def survey(check: SampleCheck) -> tuple[str, list[tuple[str, str]]]:
    """Return a summary, and the message and the remedy of each warning."""
    dataset = Dataset(check.samples, check.inputs, check.targets, scored_outputs(check.outputs, check.metrics))
    summary = _Summary()
    limit = _GENERATED if check.samples.is_code else None
    with progress.step(f"Checking the samples in {check.samples.path.name}", "samples") as update:
        if not check.needs_labels:
            return f"{sum(1 for _ in islice(dataset, limit)):,} samples to calibrate with", []
        for chunk, sample in islice(dataset.with_chunks(), limit):
            _add(summary, chunk, sample.labels[0], check, dataset)
            update(summary.count, dataset.count)
    is_whole = summary.count != limit
    if check.expected and is_whole:
        answers = sum(1 for _ in Dataset(check.expected, check.outputs))
        if answers != summary.count:
            message = f"It has expected outputs for {answers} samples, and there are {summary.count}."
            raise BadInput("data-mismatch", check.expected.path, message, "Give one set of outputs for each sample.")
    text = f"{'' if is_whole else 'at least '}{summary.count:,} sample{'' if summary.count == 1 else 's'}"
    if summary.columns:
        text += f" from the columns {_listed(summary.columns)}"
    text += ", no labels" if summary.first_label is None else f", labelled by {summary.origin}"
    if summary.classes:
        names = check.class_names or ()
        counts = [f"{names[n] if n < len(names) else n} ({count:,})" for n, count in sorted(summary.classes.items())]
        text += f", in {len(counts):,} class{'' if len(counts) == 1 else 'es'}: {_listed(counts)}"
    return text, list(_warnings(summary, check, dataset))


def _add(summary: _Summary, chunk: Chunk, label: Any, check: SampleCheck, dataset: Dataset) -> None:
    if not summary.count:
        summary.first_label, summary.columns = label, chunk.columns
        label_source = repr(chunk.choice.name) if chunk.choice.name else "their folders"
        summary.origin = check.targets.name if check.targets else label_source
    summary.count += 1
    summary.unused |= dict.fromkeys(map(repr, chunk.choice.unused))
    summary.skipped |= dict.fromkeys(chunk.skipped)
    known = label if summary.first_label is None else summary.first_label
    classes = None if known is None else _classes(check, dataset, known)
    # Subfolders are labels only to a model that has classes.
    if (label is None) != (summary.first_label is None) and (classes or not isinstance(known, FolderLabel)):
        message = f"It has {'no' if label is None else 'a'} label, unlike the samples before it."
        raise BadInput("targets-mismatch", chunk.file, message, "Label every sample, or none.")
    if classes:
        summary.classes[class_index(label, check.class_names or (), classes, check.targets or chunk.file)] += 1


def _classes(check: SampleCheck, dataset: Dataset, first_label: Any) -> int | None:
    """Return how many classes the task metrics will hold the labels to, or None if they take no classes."""
    if check.class_names is None or not check.outputs or (dataset.targets and dataset.targets.coco):
        return None
    if not check.metrics:
        has_floats = any(tensor.datatype in FLOATS for tensor in check.outputs)
        chooses = any("INT" in t.datatype and math.prod(t.shape[1:]) == 1 for t in check.outputs)
        classes = class_count(check.outputs) or (-1 if chooses and not has_floats else None)
        if classes is None or not is_class(first_label, classes if classes > 0 else np.size(first_label)):
            return None
        if classes > 0:
            return classes
        return np.size(first_label) if np.size(first_label) > 1 else _ANY_CLASS
    for metric in check.metrics:
        if metric.kind not in ("top_k", "macro_f1"):
            continue
        for tensor in check.outputs:
            is_scored = tensor.name == (metric.output or check.outputs[0].name)
            if is_scored and tensor.datatype in FLOATS and len(tensor.shape) > 1 and -1 not in tensor.shape[1:]:
                return math.prod(tensor.shape[1:])
    return None


def _warnings(summary: _Summary, check: SampleCheck, dataset: Dataset) -> Iterator[tuple[str, str]]:
    if summary.unused:
        message = f"These are neither inputs nor labels, and are left out: {_listed(list(summary.unused))}."
        yield message, "If one holds the labels, name it 'labels'. Start a name with '_' to leave it out quietly."
    if summary.skipped:
        message = f"These are not read as samples, and are left out: {_listed(list(summary.skipped))}."
        yield message, "If one holds the labels, give it with --targets."
    targets = dataset.targets
    if (
        targets
        and not targets.coco
        and not check.samples.is_code
        and (extra := len(targets.by_file) - summary.count) > 0
    ):
        message = f"{targets.path.name} labels {extra:,} more files than there are samples. Those labels are left out."
        yield message, "Check that the samples are complete."
    label = summary.first_label
    is_scored = summary.classes or check.metrics or check.class_names is None or (targets and targets.coco)
    if label is not None and not is_scored and not isinstance(label, FolderLabel) and not _are_values(label, check):
        message = f"The labels in {summary.origin} suit no output as classes or as real numbers, and are left out."
        yield message, "Name a metric for them under `metrics`."


def _are_values(label: Any, check: SampleCheck) -> bool:
    sizes = (math.prod(t.shape[1:]) for t in check.outputs if t.datatype in FLOATS and -1 not in t.shape[1:])
    is_dynamic = any(-1 in tensor.shape[1:] for tensor in check.outputs)
    return np.asarray(label).dtype.kind == "f" and (is_dynamic or np.size(label) in sizes)


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items[:_LISTED]) + (f" and {len(items) - _LISTED:,} more" if len(items) > _LISTED else "")
