"""The samples of a stateful model are its steps, in order. An array named `sequence_id` divides them."""

import itertools
import zipfile
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tritongen.data.dataset import Dataset
from tritongen.data.samples import Samples
from tritongen.errors import BadInput
from tritongen.records.interface import Tensor
from tritongen.records.sequencing import Mark

SEQUENCE_ID = "sequence_id"
T = TypeVar("T")


def marked(steps: Iterable[T], samples: Samples | None = None) -> Iterator[tuple[T, Mark]]:
    """A new sequence starts wherever the id in `samples` changes. With no ids, all the steps are one sequence."""
    seen: set[int] = set()
    for own_id, group in itertools.groupby(_with_ids(steps, samples), lambda pair: pair[1]):
        if own_id in seen:
            raise _undivided(samples, f"The steps of sequence {own_id} do not lie together.")
        seen.add(own_id)
        ahead = itertools.pairwise(itertools.chain((step for step, _ in group), [None]))
        for index, (step, following) in enumerate(ahead):
            assert step is not None
            yield step, Mark(len(seen), start=index == 0, end=following is None)


def _with_ids(steps: Iterable[T], samples: Samples | None) -> Iterator[tuple[T, int]]:
    ids = _ids(samples) if samples else None
    for step, own_id in itertools.zip_longest(steps, ids) if ids else zip(steps, itertools.repeat(0)):
        if step is None or own_id is None:
            raise _undivided(samples, f"'{SEQUENCE_ID}' has another length than the samples.")
        yield step, own_id


def _undivided(samples: Samples | None, message: str) -> BadInput:
    remedy = "Give one id for each sample, and keep the steps of each sequence together, in their order."
    return BadInput("data-mismatch", samples and samples.path, message, remedy)


def _ids(samples: Samples) -> Iterator[int] | None:
    path, name = samples.file, f"{SEQUENCE_ID}.npy"
    if path.is_file() and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            has_ids = name in archive.namelist()
    else:
        has_ids = (path / name).is_file()
    ids = Dataset(samples, [Tensor(name=SEQUENCE_ID, datatype="INT64", shape=(-1,))])
    return (int(feed[SEQUENCE_ID][0]) for feed in ids) if has_ids else None
