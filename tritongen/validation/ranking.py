"""Helps to judge an ensemble that ends in `top_k`: its classes are decisions, and only the best have scores."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tritongen.accuracy.answers import comparable
from tritongen.accuracy.limits import DEFAULT_BUDGET
from tritongen.accuracy.metrics import Tally
from tritongen.data.arrays import Feed
from tritongen.data.dataset import Dataset
from tritongen.graph.reference import scores_key
from tritongen.inference.under_test import ModelUnderTest
from tritongen.records.checks import Metric
from tritongen.repository.listing import StoredModel


class _Ranking(NamedTuple):
    classes: str
    labels: str | None
    names: tuple[str, ...]


def tally_for(subject: ModelUnderTest, dataset: Dataset) -> Tally:
    settings, names = subject.settings, subject.class_names
    if ranking := next(_rankings(subject.stored, subject.stored.members), None):
        defaults = [Metric(kind="agreement")]
        if next(dataset.labelled()).labels[0] is not None:
            defaults = [Metric(kind="top_k", max_drop=DEFAULT_BUDGET), Metric(kind="macro_f1")]
        metrics = tuple(
            metric.updated(output=metric.output or ranking.classes)
            if metric.kind in ("top_k", "macro_f1", "agreement")
            else metric
            for metric in settings.metrics or defaults
        )
        settings = settings.updated(metrics=metrics)
        names = {ranking.classes: list(ranking.names)}
    return Tally.of(subject.name, settings, names, dataset.targets)


def name_served_classes(subject: ModelUnderTest, found: Feed, expected: Feed) -> None:
    """Put into `expected` the right labels for the classes that were served.

    The classes are judged with their near-ties known. Without this, two that are all but tied would fail as labels.
    """
    for classes, labels, names in _rankings(subject.stored, subject.stored.members):
        served = found.get(classes)
        if labels and served is not None and scores_key(classes) in expected:
            is_known = served.shape == expected[classes].shape and ((served >= 0) & (served < len(names))).all()
            expected[labels] = np.array(names, object)[served if is_known else expected[classes]]


def with_near_ties(subject: ModelUnderTest, expected: Feed, reference: Callable[[], Feed]) -> Feed:
    """Add the reference's scores of every class to the user's expected outputs, so that near-ties may change places.

    Expected classes that have other names than the model's get none, and their labels then fail.
    """
    added = {}
    for classes, labels, names in _rankings(subject.stored, subject.stored.members):
        user_classes = expected.get(classes)
        scores = None if user_classes is None else reference().get(scores_key(classes))
        if user_classes is None or scores is None or scores.shape[:-1] != user_classes.shape:
            continue
        if user_classes.min() < 0 or user_classes.max() >= scores.shape[-1]:
            continue
        if not labels or np.array_equal(
            comparable(expected[labels]), comparable(np.array(names, object)[user_classes])
        ):
            added[scores_key(classes)] = scores
    return expected | added


def _rankings(model: StoredModel, members: list[StoredModel]) -> Iterator[_Ranking]:
    """Yield the rankings among a model's outputs, under the model's names for those outputs."""
    if model.built_in_step and model.built_in_step.k:
        names = model.built_in_step.class_names
        yield _Ranking("classes", "labels" if names else None, names)
    for step in model.config.ensemble_scheduling.step:
        outputs = {entry.name for entry in model.config.output}
        shared = {step_name: name for step_name, name in step.output_map.items() if name in outputs}
        others = [member for member in members if member.name != step.model_name]
        for member in members:
            if member.name != step.model_name:
                continue
            for classes, labels, names in _rankings(member, others):
                if classes in shared:
                    yield _Ranking(shared[classes], shared.get(labels) if labels else None, names)
