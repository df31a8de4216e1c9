"""Finds a batch that is not on the first axis, as in [time, batch, features]. Triton batches only along the first."""

import re
from collections.abc import Sequence

import numpy as np

from tritongen.data.arrays import Array, Feed
from tritongen.findings import listed
from tritongen.graph.axes import Axes, Sizes
from tritongen.graph.batching import Verdict, distance
from tritongen.graph.search import Search

_ROUNDING = 1e-3
_REMEDY = (
    "Triton joins requests only along the first axis. Export the model with the batch first on every input and output: "
    "set batch_first=True in PyTorch, or add a Transpose at each end. Until then, clients can send batches themselves."
)


def named_batch_axis(axes: Axes) -> str | None:
    """Return the axis that the file itself calls the batch, if some input does not have it first."""
    for tensor in axes.inputs:
        names = [dim for dim in tensor.dims or () if dim in axes.names and _is_called_batch(dim)]
        if names and not _is_called_batch((tensor.dims or ())[0]):
            return str(names[0])
    return None


def misplaced_batch(search: Search, base: Sizes) -> Verdict | None:
    """Find a batch on another axis than the first: by the axes' names, a recurrent layer's layout, or a trial."""
    axes = search.axes
    named = named_batch_axis(axes)
    places = {tensor.name: tensor.dims.index(named) for tensor in axes.inputs if tensor.dims and named in tensor.dims}
    places = places or {tensor.name: 1 for tensor in axes.inputs if search.hints.is_time_major(tensor.name)}
    if places:
        return _verdict("the batch is", places)
    for names in _candidates(axes) if search.values else ():
        places = _independent_places(search, base, names)
        if any(places.values()):
            return _verdict("the batch seems to be", places)
    return None


def _verdict(claim: str, places: dict[str, int]) -> Verdict:
    named = listed([f"axis {axis} of '{name}'" for name, axis in places.items() if axis], 4)
    return Verdict(0, "batch-axis-not-first", f"{claim} {named}, and not axis 0", _REMEDY, is_wrong=False)


def _is_called_batch(dim: int | str) -> bool:
    """An axis without a name is called after its tensor, as in 'image_batch[2]', which says nothing about it."""
    return "batch" in str(dim).lower() and not re.search(r"\[\d+\]$", str(dim))


def _candidates(axes: Axes) -> list[Sequence[str]]:
    """Return the first axes, since an output may have them elsewhere, and then the second axes."""
    ranked = [tensor.dims for tensor in axes.inputs if tensor.dims]
    first = [dims[0] for dims in ranked]
    second = [dims[min(1, len(dims) - 1)] for dims in ranked]
    is_first_the_batch = any(_is_called_batch(dim) or str(dim).lower() in ("n", "b", "bs") for dim in first)
    # With a first axis fixed at 1, as in [1, tokens], the second is a length even if its rows are independent.
    groups = [first] if is_first_the_batch or 1 in first or first == second else [first, second]
    return [list(map(str, group)) for group in groups if all(dim in axes.names for dim in group)]


def _independent_places(search: Search, base: Sizes, names: Sequence[str]) -> dict[str, int]:
    """Return each tensor's axis along which two joined requests keep their own answers, or nothing if they do not."""
    places = {}
    for tensor in search.axes.inputs:
        own = [axis for axis, dim in enumerate(tensor.dims or ()) if dim in names]
        if len(own) != 1:
            return {}
        places[tensor.name] = own[0]
    sizes = base | {name: max(3, base[name]) for name in search.axes.leading} | dict.fromkeys(names, 1)
    feeds = [search.feed(sizes, seed) for seed in (1, 2)]
    joined: Feed = {name: np.concatenate([feed[name] for feed in feeds], axis) for name, axis in places.items()}
    first, second, both = (search.answer(feed) for feed in (*feeds, joined))
    if not (first and second and both):
        return {}
    for name in both:
        axis = _joining_axis(first[name], second[name], both[name])
        if axis is None:
            return {}
        places[name] = axis
    return places


def _joining_axis(first: Array, second: Array, both: Array) -> int | None:
    for axis in range(both.ndim if first.shape == second.shape and first.ndim == both.ndim else 0):
        if first.shape[axis] == 1 and distance(both, np.concatenate([first, second], axis)) <= _ROUNDING:
            return axis
    return None
