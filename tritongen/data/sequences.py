"""The samples of a stateful model are its steps, in order. An array named `sequence_id` divides them."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tritongen.data.dataset import Dataset
from tritongen.errors import BadInput
from tritongen.records.sequencing import Mark

T = TypeVar("T")


def marked(steps: Iterable[T], dataset: Dataset | None = None) -> Iterator[tuple[T, Mark]]:
    """Mark each of the dataset's samples with its place in a sequence. A new sequence starts where the id changes."""
    seen: set[object] = set()
    ids = dataset.sequence_ids() if dataset else itertools.repeat(None)
    for sequence_id, group in itertools.groupby(zip(steps, ids, strict=False), lambda pair: pair[1]):
        if sequence_id in seen:
            message = f"The steps of sequence {sequence_id!r} do not lie together."
            remedy = "Give every sample an id, and keep the steps of each sequence together, in their order."
            raise BadInput("data-mismatch", dataset and dataset.path, message, remedy)
        seen.add(sequence_id)
        ahead = itertools.pairwise(itertools.chain((step for step, _ in group), [None]))
        for index, (step, following) in enumerate(ahead):
            assert step is not None
            yield step, Mark(len(seen), start=index == 0, end=following is None)
