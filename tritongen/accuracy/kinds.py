"""The kinds of output. Each class says how the judge treats an output of its kind.

To add a kind, add its name to `Kind` in `records/checks.py`, and its class to `KINDS` here. The spec can then state
it. For tritongen to recognise it by itself, also add a rule to `inferring.py`.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tritongen.accuracy.losses import (
    Agreement,
    Boxes,
    FirstAnswers,
    FirstRank,
    LossModel,
    Neighbours,
    PointSimilarity,
    Threshold,
    TopClass,
    Variance,
)
from tritongen.accuracy.meaning import LARGEST_LOGIT, Meaning
from tritongen.errors import BadInput
from tritongen.records.checks import Kind, OutputKind


class BaseKind:
    """The defaults that a kind overrides. They suit numbers that a client uses as they are."""

    holds_scores = False
    """Does a client decide by comparing its values? Then values between 0 and 1 are taken for probabilities."""
    integers_are_amounts = False
    """If not, whole numbers are decisions, which are either equal or changed."""
    is_segmentation = False
    """Are changed decisions counted as a loss of IoU, instead of top-1 or F1?"""
    channels_stand_alone = True
    """Does a client read single channels? Then the error of each is judged too."""
    may_be_constant = False
    """Is it right for it to be the same for every sample?"""

    def check_shape(self, output: str, shape: Sequence[int]) -> None:
        """Refuse an output that the spec gives this kind, if its shape does not fit."""

    def with_options(self, meaning: Meaning, stated: OutputKind, inferred: Meaning, shape: Sequence[int]) -> Meaning:
        """Apply the options that the spec gives with this kind, such as a threshold."""
        return meaning

    def loss_models(
        self, meaning: Meaning, answers: FirstAnswers, *, is_quantity: bool, is_generated: bool
    ) -> list[LossModel]:
        """Choose the losses to estimate. An output that is no quantity holds decisions that the model has taken."""
        scores = answers[0][0].scores
        if scores is not None and scores.shape[-1] == 1:
            return [Threshold(meaning, answers, is_segmentation=self.is_segmentation)]
        if scores is not None:
            return [TopClass(meaning, answers, is_segmentation=self.is_segmentation)]
        if not is_quantity:
            return [Agreement(answers)]
        return self.quantity_losses(meaning, answers, is_generated)

    def quantity_losses(self, meaning: Meaning, answers: FirstAnswers, is_generated: bool) -> list[LossModel]:
        """Choose the losses to estimate for an output from which the client still has to take its decisions."""
        models: list[LossModel] = []
        if meaning.threshold is not None:
            models.append(Threshold(meaning, answers, is_segmentation=self.is_segmentation))
        if meaning.threshold is None or (meaning.probabilities is not None and not meaning.probabilities.all()):
            models.append(Variance(meaning, answers, is_generated=is_generated))
        models += self.further_losses(meaning, answers)
        if meaning.box_format and answers[0][0].values.shape[-1] == 4:
            models.append(Boxes(meaning))
        return models

    def further_losses(self, meaning: Meaning, answers: FirstAnswers) -> list[LossModel]:
        """Return the losses that this kind adds to the default `quantity_losses`."""
        return []


class Scores(BaseKind):
    """A client compares each value with a threshold."""

    holds_scores = True

    def with_options(self, meaning: Meaning, stated: OutputKind, inferred: Meaning, shape: Sequence[int]) -> Meaning:
        if stated.threshold is not None:
            return replace(meaning, threshold=stated.threshold)
        return replace(meaning, threshold=0.0 if meaning.probabilities is None else 0.5)


class Classes(Scores):
    """A client takes the channel with the highest score, unless there is a threshold or only one channel."""

    def with_options(self, meaning: Meaning, stated: OutputKind, inferred: Meaning, shape: Sequence[int]) -> Meaning:
        has_rivals = meaning.axis is not None and shape[meaning.axis] != 1
        has_inferred_threshold = inferred.kind == meaning.kind and inferred.threshold == 0.5
        if stated.threshold is None and has_rivals and not has_inferred_threshold:
            return meaning
        return super().with_options(meaning, stated, inferred, shape)

    def quantity_losses(self, meaning: Meaning, answers: FirstAnswers, is_generated: bool) -> list[LossModel]:
        if meaning.threshold is None:
            return [TopClass(meaning, answers, is_segmentation=self.is_segmentation)]
        return super().quantity_losses(meaning, answers, is_generated)


class Mask(Classes):
    """Each position of a picture or a volume gets a class."""

    is_segmentation = True


class Ranking(BaseKind):
    """A client orders the candidates of one query by their scores."""

    holds_scores = True

    def with_options(self, meaning: Meaning, stated: OutputKind, inferred: Meaning, shape: Sequence[int]) -> Meaning:
        return replace(meaning, group_size=stated.group_size or meaning.group_size)

    def quantity_losses(self, meaning: Meaning, answers: FirstAnswers, is_generated: bool) -> list[LossModel]:
        return [FirstRank(meaning, answers, sharpens=True)]


class Embedding(BaseKind):
    """A client searches for the nearest vectors."""

    channels_stand_alone = False

    def quantity_losses(self, meaning: Meaning, answers: FirstAnswers, is_generated: bool) -> list[LossModel]:
        return [Neighbours(meaning, answers)]


class Regression(BaseKind):
    """Each channel is an amount that the model predicts."""

    integers_are_amounts = True


class Values(BaseKind):
    """Nothing is known of how a client uses the numbers."""

    integers_are_amounts = True

    def further_losses(self, meaning: Meaning, answers: FirstAnswers) -> list[LossModel]:
        """Add the losses of a logit, since one channel of small numbers may be a logit as well as an amount."""
        if not all(np.abs(answer.values).max() <= LARGEST_LOGIT for answer, _ in answers):
            return []
        models: list[LossModel] = [Threshold(meaning, answers, sharpens=False)]
        if answers[0][0].values[0].size == 1:
            models.append(FirstRank(meaning, answers, sharpens=False))
        return models


class KeyPoints(BaseKind):
    """Each point has an x and a y, and perhaps a score."""

    integers_are_amounts = True

    def check_shape(self, output: str, shape: Sequence[int]) -> None:
        if np.prod(shape[1:]) % 2 and shape[-1] != 3:
            message = f"`output_kinds` calls it keypoints, but its shape {list(shape)} holds no pairs of x and y."
            raise BadInput("spec-invalid", output, message, "Call it `regression`.")

    def further_losses(self, meaning: Meaning, answers: FirstAnswers) -> list[LossModel]:
        return [PointSimilarity()]


class Detections(BaseKind):
    """Boxes with scores. They may span several outputs, so `detections.py` matches and judges them together."""


class Constant(BaseKind):
    """The output does not depend on the input."""

    may_be_constant = True


KINDS: dict[Kind, BaseKind] = {
    "classes": Classes(),
    "scores": Scores(),
    "mask": Mask(),
    "detections": Detections(),
    "embedding": Embedding(),
    "regression": Regression(),
    "values": Values(),
    "ranking": Ranking(),
    "keypoints": KeyPoints(),
    "constant": Constant(),
}
