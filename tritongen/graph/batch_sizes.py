"""The batch size that was asked for, against the shapes that were given."""

from collections.abc import Sequence

from tritongen.errors import BadInput
from tritongen.findings import Finding
from tritongen.graph.axes import Axes, Span, Spans
from tritongen.graph.probe_request import DEFAULT_BATCH_SIZE, ProbeRequest


def batching_off(request: ProbeRequest, obstacle: str, remedy: str) -> Finding:
    """Return the finding that batching is off, or raise if a batch size was asked for."""
    if request.max_batch_size:
        message = f"A max_batch_size of {request.max_batch_size} was asked for, but {obstacle}."
        raise BadInput("batching-impossible", request.name, message, f"{remedy} Or leave the option out.")
    return Finding("batching-off", "info", request.name, f"Batching is off: {obstacle}.", remedy)


def wanted_batch_size(request: ProbeRequest, axes: Axes, stated: Sequence[Spans]) -> int:
    given = _stated_rows(axes, stated)
    largest, asked = max((span.max for span in given), default=None), request.max_batch_size
    if asked and largest and asked > largest and any(span.min < span.max for span in given):
        message = f"max_batch_size is {asked}, but the shapes allow batches of only {largest}."
        raise BadInput("shape-invalid", request.name, message, "Raise the largest shape, or lower the batch size.")
    return asked if asked is not None else largest or DEFAULT_BATCH_SIZE


def batch_spans(axes: Axes, given: Span | None, stated: Sequence[Spans], batch_size: int) -> Spans:
    """Return the batch axes' spans in the profile that states `given`. Only the widest follows `batch_size`."""
    widest = max((span.max for span in _stated_rows(axes, stated)), default=0)
    most = min(given.max, batch_size) if given and given.max < widest else batch_size
    return dict.fromkeys(axes.leading, Span(1, min(given.opt if given else most, most), most))


def _stated_rows(axes: Axes, stated: Sequence[Spans]) -> list[Span]:
    return [spans[name] for spans in stated for name in axes.leading if name in spans]
