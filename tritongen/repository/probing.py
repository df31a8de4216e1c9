"""Probes an ONNX model at the sizes and the batch that a hand-written config serves it with."""

from contextlib import suppress
from dataclasses import replace

from tritongen import pbtxt
from tritongen.errors import BadInput
from tritongen.graph.interfaces import ProbeRequest, interface_of
from tritongen.graph.source import Source
from tritongen.records.interface import Interface, Profile, ShapeRange
from tritongen.repository.config import inner_shape


def fixed_shapes(config: pbtxt.Config) -> Profile:
    """Return the profile of the inputs for which the config fixes every size but the batch size."""
    rows = config.max_batch_size
    profile = {}
    for entry in config.input:
        inner = inner_shape(config, entry)
        if rows:
            inner = inner[1:]
        if entry.dims and rows >= 0 and all(size > 0 for size in inner):
            least, most = ((1, *inner), (rows, *inner)) if rows else (inner, inner)
            profile[entry.name] = ShapeRange(min=least, opt=most, max=most)
    return profile


def probe_as_configured(source: Source, request: ProbeRequest, config: pbtxt.Config) -> Interface:
    """Probe at the config's sizes, and with fewer of them if they do not fit.

    `lint` and validation report the misfit.
    """
    profiles = request.profiles or tuple(filter(None, [fixed_shapes(config)]))
    asked = replace(request, max_batch_size=max(config.max_batch_size, 0))
    for attempt in (replace(asked, profiles=profiles), asked):
        with suppress(BadInput):
            return interface_of(source, attempt)
    return interface_of(source, replace(request, max_batch_size=0))
