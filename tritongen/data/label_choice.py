"""Chooses which of the arrays or columns beside the inputs holds the labels: by its name, or else by its values."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tritongen.data.arrays import Array
from tritongen.data.samples import SEQUENCE_ID
from tritongen.datatypes import FLOATS
from tritongen.records.checks import Metric
from tritongen.records.interface import Tensor

_PLAIN_NAMES = ("labels", "label", "targets", "target", "y", "class", "class_id", "class_name", "category")
"""The first of these wins over every other name."""
_LABEL_WORD = re.compile(r"label(s)?|lbls?|targets?|ys?|class|category|gt|gold|truth|groundtruth")
_QUALIFIER = re.compile(
    r"test|val|valid|validation|train|dev|eval|true|ground|gt|gold|data|ids?|idx|index|indices|name|one|hot|onehot"
)
_INDEX = re.compile(r"|id|idx|index|unnamed: \d+|__index_level_\d+__")
_BOOKKEEPING = re.compile(
    r"(id|idx|index|indice|file|filename|path|len|length|size|count|fold|split|group|weight|mask|seed|time|step)s?"
    r"|pred|preds|predicted|predictions?"
)


class LabelChoice(NamedTuple):
    name: str | None = None
    candidates: tuple[str, ...] = ()
    """What may hold the labels, where the user has to say which does."""
    unused: tuple[str, ...] = ()


def is_label_name(name: str) -> bool:
    """Does the name say "labels"? `Y`, `trueLabels` and `ground_truth` do, but not `y_pred` or `target_names`."""
    words = _words(name)
    is_known = all(_LABEL_WORD.fullmatch(word) or _QUALIFIER.fullmatch(word) for word in words)
    return is_known and any(_LABEL_WORD.fullmatch(word) for word in words)


def is_index_name(name: str) -> bool:
    return bool(_INDEX.fullmatch(name.strip().lower()))


def label_names(names: Iterable[str]) -> list[str]:
    """Return the names that say that they hold labels. Of `label` and `label_id`, only the plain one counts."""
    named = [name for name in names if is_label_name(name)]
    for plain in _PLAIN_NAMES:
        if matches := [name for name in named if name == plain] or [name for name in named if name.lower() == plain]:
            return matches
    return named


def class_count(outputs: Iterable[Tensor]) -> int | None:
    """Return the width of the first output that is a row of scores, or -1 if that width is dynamic."""
    widths = (t.shape[1] for t in outputs if t.datatype in FLOATS and len(t.shape) == 2 and t.shape[1] != 1)
    return next(widths, None)


def scored_outputs(outputs: Sequence[Tensor], metrics: Sequence[Metric]) -> Sequence[Tensor]:
    """Return the outputs, or none if the metrics take no labels, so that no labels are looked for by their values."""
    return outputs if not metrics or any(metric.is_task for metric in metrics) else ()


def choose_labels(
    shapes: Mapping[str, tuple[int, ...]], load: Callable[[str], Array], samples: int, outputs: Sequence[Tensor]
) -> LabelChoice:
    """Choose the labels among `shapes`, which are those of everything but the inputs.

    `load` is called only for arrays with one value a sample.
    """
    spare = [name for name in shapes if name != SEQUENCE_ID and not name.startswith("_") and not is_index_name(name)]
    fitting = [name for name in spare if shapes[name][:1] == (samples,)]
    candidates = label_names(fitting) or label_names(spare)
    is_sure = True
    spare = [name for name in spare if all(name != tensor.name for tensor in outputs)]
    if not candidates and (classes := class_count(outputs)):
        columns = (name for name in spare if shapes[name] in ((samples,), (samples, 1)))
        unexplained = (name for name in columns if not any(map(_BOOKKEEPING.fullmatch, _words(name))))
        class_counts = {name: _classes_in(load(name), classes) for name in unexplained}
        # A few groups beside hundreds of scores, as languages are beside an embedding, are not its classes.
        candidates = [name for name in class_counts if class_counts[name] > max(classes, 0) / 10]
        is_sure = all(class_counts[name] > min(classes, samples) / 2 for name in candidates)
    if len(candidates) == 1 and is_sure:
        return LabelChoice(candidates[0], unused=tuple(name for name in spare if name != candidates[0]))
    return LabelChoice(None, tuple(candidates), tuple(spare))


def choose_among(arrays: Mapping[str, Array], samples: int, outputs: Sequence[Tensor]) -> LabelChoice:
    return choose_labels({name: array.shape for name, array in arrays.items()}, arrays.__getitem__, samples, outputs)


def _classes_in(array: Array, classes: int) -> int:
    """Return how many classes the values name, or 0 if they cannot be classes, as ids and measurements cannot."""
    values = np.unique(array.astype(str) if array.dtype == object else array)
    most = classes if classes > 0 else np.inf
    if not 1 < len(values) < len(array) or len(values) > most or values.dtype.kind not in "fiubUS":
        return 0
    with suppress(ValueError):  # Names are no numbers.
        numbers = values.astype(np.float64)
        # Labels that count from 1 pass here, so that the check of the labels can say so.
        if not ((numbers == numbers.round()) & (numbers >= 0) & (numbers <= most)).all():
            return 0
    return len(values)


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]
