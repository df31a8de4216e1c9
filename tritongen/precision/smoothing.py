"""Moves an activation's outlier channels into the weights that read it, as SmoothQuant does (Xiao et al., 2023).

Each channel is divided by a power of its range, and its weights are multiplied by the same. The product is unchanged,
and so are a weight's zeros. The power is chosen for each tensor, since no one value suits all layers of a model.

The divisors come from half of the samples, and the scale from all. Were both from the same samples, every channel would
just reach the limit on those, and new samples would be clipped.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from tritongen.data.arrays import Array
from tritongen.precision.placement import Site
from tritongen.precision.ranges import Observed, rounded_up
from tritongen.precision.values import array_of

_POWERS = (0.25, 0.5, 0.75, 1.0)
_WORTH_A_MULTIPLICATION = 0.5


def smoothing(sites: Sequence[Site], observed: Mapping[str, Observed]) -> dict[str, Array]:
    """Return what to divide each channel by, for the tensors where that at least halves the expected squared error."""
    divisors = {}
    for name, stats in observed.items():
        users = [site for site in sites if name in site.tensors]
        weights = [array_of(site.weight).swapaxes(site.channel_axis, -1) for site in users if site.weight]
        fits = all(weight.ndim == 2 and len(weight) == len(stats.channels) > 1 for weight in weights)
        if not users or len(weights) < len(users) or not fits or not stats.halved.any():
            continue
        # A channel that the samples hardly use may be used later, so none is scaled up.
        relative = np.maximum(stats.halved / np.median(stats.halved[stats.halved > 0]), 1)
        choices = [rounded_up(relative**power) for power in (0, *_POWERS)]
        errors = [sum(_error(stats, weight, divisor) for weight in weights) for divisor in choices]
        if min(errors) < _WORTH_A_MULTIPLICATION * errors[0]:
            divisors[name] = choices[int(np.argmin(errors))]
    return divisors


def _error(stats: Observed, weight: Array, divisor: Array) -> float:
    """Estimate the squared error, up to a constant: each side's squared rounding step times the other's energy."""
    scaled = weight * divisor[:, None]
    of_activation = (stats.channels / divisor).max() ** 2 * np.square(scaled).sum()
    of_weight = np.square(np.abs(scaled).max(axis=0)).sum() * (stats.energy / stats.rows / divisor**2).sum()
    return float(of_activation + of_weight)
