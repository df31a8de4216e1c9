"""The inputs that a search may use, in the form that the plan's graph takes. Generated ones come first."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tritongen.data.arrays import Feed, is_float, numpy_type, shapes_of, take
from tritongen.data.generate import generate
from tritongen.data.images import as_pixels
from tritongen.plans.builds import PlanBuild
from tritongen.records.interface import Interface, Values

_LARGE_BYTES = 1 << 20
_FEW_ROWS = 2


@dataclass(frozen=True)
class Case:
    feed: Feed
    profile: int
    is_private: bool
    """Whether the feed is one of the user's samples, or is computed from one."""


def cases_for(plan_build: PlanBuild, failed: Feed | None, *, is_private: bool) -> list[Case]:
    """Return the inputs to try, given the request that `failed`.

    A large one is first tried with fewer rows, for speed.
    """
    interface = plan_build.interface
    usual = {name: sizes.opt for name, sizes in interface.profiles[0].items()}
    feeds = []
    if interface.values:
        rules = interface.values | dict(_rules_like(failed, interface)) if failed and is_private else interface.values
        feeds.append((generate(interface.inputs, rules, shapes_of(failed) if failed else usual, 0), False))
    if failed:
        feeds.append((failed, is_private))
    fewer = [
        (take(feed, 0, _FEW_ROWS), private)
        for feed, private in feeds
        if interface.max_batch_size and sum(array.nbytes for array in feed.values()) > _LARGE_BYTES
    ]
    return [Case(_as_built(feed, plan_build), _profile(feed, interface), private) for feed, private in fewer + feeds]


def _rules_like(sample: Feed, interface: Interface) -> Iterator[tuple[str, Values]]:
    """Yield rules that generate values in the sample's range, rounded to one digit.

    Values beyond the calibrated range saturate, and that error would hide a fault.
    """
    for name, rule in interface.values.items():
        if rule.kind == "normal" and sample[name].size and np.isfinite(sample[name]).all():
            low, high = (float(f"{float(end):.1g}") for end in (sample[name].min(), sample[name].max()))
            if low < high:
                yield name, Values(kind="uniform", low=low, high=high)


def _profile(feed: Feed, interface: Interface) -> int:
    for index, profile in enumerate(interface.profiles):
        axes = (
            axis for name, ends in profile.items() for axis in zip(ends.min, feed[name].shape, ends.max, strict=False)
        )
        if all(low <= size <= high for low, size, high in axes):
            return index
    return 0


def _as_built(feed: Feed, plan_build: PlanBuild) -> Feed:
    interface = plan_build.interface
    built = {}
    pixels = interface.client_types.pixel_inputs if interface.client_types else {}
    for tensor in interface.inputs:
        array = feed[tensor.name]
        if tensor.name in pixels and is_float(array):
            array = as_pixels(array, pixels[tensor.name], tensor.name)
        array = array.astype(numpy_type(interface.as_served(tensor).datatype))
        built[plan_build.renamed.get(tensor.name, tensor.name)] = np.atleast_1d(array)
    return built
