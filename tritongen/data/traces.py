"""Reads one model's requests out of trace files that may hold those of many.

The files are read twice. A survey of all of them decides whose requests are meant, and says what is left out, before
the first sample is used: a reader that stops early would never see that a later request makes the choice ambiguous.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import combinations
from pathlib import Path

from tritongen.data.arrays import Feed
from tritongen.data.trace_format import TracedRequest, TracedTensor, traced_requests
from tritongen.datatypes import FLOATS
from tritongen.errors import BadInput, suggest
from tritongen.progress import log
from tritongen.records.interface import Tensor

_Sender = str | frozenset[str]
"""A model's name or, in a trace without names, the names of its inputs."""
WITH_NAMES = "Trace with `--trace-config level=TIMESTAMPS` as well, which names each request's model"


@dataclass
class _Traffic:
    """What the survey saw of one sender."""

    example: str = ""
    requests: int = 0
    fitting: int = 0
    spare: set[str] = field(default_factory=set)
    outputs: set[frozenset[str]] = field(default_factory=set)
    misfit: str = ""


def read_traces(
    path: Path, files: Sequence[Path], inputs: Sequence[Tensor], model: str | None
) -> Iterator[tuple[Path, Feed]]:
    """Yield each request with its file. `path` is what the user gave, and `model` the name after its colon."""
    states = tuple((file, file.stat().st_size, file.stat().st_mtime_ns) for file in files)
    sender = _survey(path, states, tuple(inputs), model)
    for file in files:
        for request in traced_requests(file):
            if _sender(request) == sender and _fits(request, inputs):
                yield file, _feed(file, request, inputs)


def _feed(file: Path, request: TracedRequest, inputs: Sequence[Tensor]) -> Feed:
    feed = {}
    for tensor in inputs:
        name, traced = tensor.name, request.inputs[tensor.name]
        try:
            feed[name] = traced.array()
        except ValueError as error:
            message = f"Input '{name}' of request {request.id} cannot be read: {error}."
            remedy = "Save such requests in the client with numpy.savez, or trace an ensemble that converts them."
            raise BadInput("data-invalid", file, message, remedy) from error
    # Where the inputs differ on axis 0, that is no batch axis, and the request is one sample.
    is_one = len({len(feed[tensor.name]) for tensor in inputs if tensor.shape}) > 1
    return {t.name: feed[t.name][None] if is_one and t.shape else feed[t.name] for t in inputs}


def _sender(request: TracedRequest) -> _Sender:
    return request.model or frozenset(request.inputs)


def _fits(request: TracedRequest, inputs: Sequence[Tensor]) -> bool:
    return all(tensor.name in request.inputs and _is_like(request.inputs[tensor.name], tensor) for tensor in inputs)


def _is_like(traced: TracedTensor, tensor: Tensor) -> bool:
    """Does a traced tensor fit an input?

    Widths may differ, as where a plan narrowed INT64, and images may be pixels. Axis 0 may hold several samples.
    """
    are_pixels = traced.datatype == "UINT8" and tensor.datatype in FLOATS and len(tensor.shape) == 4
    datatypes = [tensor.datatype] if are_pixels else [traced.datatype, tensor.datatype]
    kinds = {"float" if name in FLOATS else name == "BYTES" for name in datatypes}
    if not tensor.shape:
        return len(kinds) == 1 and traced.shape in ((), (1,))
    sizes = zip(tensor.shape[1:], traced.shape[1:], strict=False)
    is_shaped = len(traced.shape) == len(tensor.shape) and all(wanted in (-1, size) for wanted, size in sizes)
    return len(kinds) == 1 and is_shaped and traced.shape[0] % max(tensor.shape[0], 1) == 0


@lru_cache(maxsize=64)
def _survey(
    path: Path, states: tuple[tuple[Path, int, int], ...], inputs: tuple[Tensor, ...], model: str | None
) -> _Sender:
    """Choose the sender whose requests are used, and log what is left out. `states` keys the cache by the files."""
    seen: dict[_Sender, _Traffic] = defaultdict(_Traffic)
    cut: dict[Path, int] = {}
    for file, *_ in states:
        for request in traced_requests(file):
            fits = _fits(request, inputs)
            if request.is_cut:
                cut[file] = request.id
            if fits or not request.is_cut:
                _count(seen[_sender(request)], request, fits, inputs)
    sender = _chosen(path, seen, inputs, model)
    used = seen[sender]
    if used.misfit and isinstance(sender, str):
        message = f"Not all requests to '{sender}' fit the inputs {_listed(inputs)}: {used.misfit}."
        raise BadInput("data-mismatch", path, message, "Give only the traces of a version with these inputs.")
    for file, last in cut.items():
        log.warning("%s is still open or was cut short. It is read as far as it is whole, in request %d.", file, last)
    if not isinstance(sender, str):
        log.warning("%s names no models, so every request with these inputs is used. %s.", path, WITH_NAMES)
    if used.misfit:
        message = "%s: some requests do not fit, and may be another model's. Left out: %d, of which %s."
        log.warning(message, path, used.requests - used.fitting, used.misfit)
    if used.spare:
        log.warning("%s: the model has no inputs %s, so they are left out.", path, sorted(used.spare))
    unused = Counter({_named(name): traffic.requests for name, traffic in seen.items()})
    unused[_named(sender)] -= used.fitting
    left_out = ", ".join(f"{count} to {name}" for name, count in unused.most_common() if count > 0)
    ending = f", and not {left_out}" if left_out else ""
    log.info("%s: using %d requests to %s%s.", path, used.fitting, _named(sender), ending)
    return sender


def _count(traffic: _Traffic, request: TracedRequest, fits: bool, inputs: Sequence[Tensor]) -> None:
    traffic.requests += 1
    if fits:
        traffic.fitting += 1
        traffic.spare |= request.inputs.keys() - {tensor.name for tensor in inputs}
        if request.outputs and not request.is_cut:
            traffic.outputs.add(frozenset(request.outputs))
    elif request.inputs and not traffic.misfit:  # Triton traces no inputs of a request that it refuses.
        traffic.example = ", ".join(f"{name} {t.datatype} {list(t.shape)}" for name, t in request.inputs.items())
        traffic.misfit = f"request {request.id} has {traffic.example}"


def _chosen(path: Path, seen: dict[_Sender, _Traffic], inputs: Sequence[Tensor], model: str | None) -> _Sender:
    names = sorted(name for name in seen if isinstance(name, str))
    if model and model not in seen:
        remedy = suggest(model, names) if names else f"{WITH_NAMES}."
        raise BadInput("data-mismatch", path, f"It names no request to '{model}'.", remedy)
    asked = {model: seen[model]} if model else seen
    fitting = [name for name, traffic in asked.items() if traffic.fitting]
    if not fitting:
        examples = "; ".join(
            f"{_named(name)} got {traffic.example}" for name, traffic in asked.items() if traffic.example
        )
        if not examples:
            remedy = "Trace with `--trace-config level=TENSORS`. Triton traces no inputs for direct sequence batching."
            raise BadInput("data-invalid", path, "This trace holds no whole request with its inputs.", remedy)
        message = f"No request has the inputs {_listed(inputs)}: {examples}."
        raise BadInput("data-mismatch", path, message, "Give a trace of this model.")
    fitting = [name for name in fitting if not seen[name].spare] or fitting
    if len(fitting) > 1 and all(isinstance(name, str) for name in fitting):
        message = f"The requests to several models fit these inputs: {', '.join(sorted(map(str, fitting)))}."
        raise BadInput("data-mismatch", path, message, f"Name one, as in {path}:{min(map(str, fitting))}.")
    answered_apart = any(not a & b for a, b in combinations(seen[fitting[0]].outputs, 2))
    if len(fitting) > 1 or (answered_apart and not isinstance(fitting[0], str)):
        message = "Requests to several models seem to fit these inputs, and the trace does not name them all."
        raise BadInput("data-mismatch", path, message, f"{WITH_NAMES}, or trace only this model.")
    return fitting[0]


def _named(sender: _Sender) -> str:
    return f"'{sender}'" if isinstance(sender, str) else f"a model with the inputs {sorted(sender)}"


def _listed(inputs: Sequence[Tensor]) -> str:
    return ", ".join(f"{tensor.name} {tensor.datatype} {list(tensor.shape)}" for tensor in inputs)
