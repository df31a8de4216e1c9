"""Checks that a single row is answered in the shapes that the config promises.

A comparison cannot show this, since the source model loses the same axis. Nor do the other checks always send a single
row: they keep to the sizes at which the source works, while clients may send whatever the config takes.
"""

from collections.abc import Iterator

from tritongen.data.arrays import Feed
from tritongen.inference.loaded import LoadedModel
from tritongen.records.results import Check
from tritongen.server.client import RequestFailed


def check_single_row(live: LoadedModel) -> Check | None:
    """None unless it fails. Where probing found a harmful Squeeze, the other dynamic axes are tried at 1 too."""
    interface = live.subject.interface
    squeeze = interface.squeeze if interface and interface.squeeze_harm != "plans" else None
    causes = [f"{squeeze.message} {squeeze.remedy}"] if squeeze else []
    for inner_too in (False, True) if causes else (False,):
        if fault := next(_broken_promises(live, _smallest(live, inner_too)), None):
            return Check(name="a single row", status="failed", detail=" ".join([fault, *causes]), samples=1)
    return None


def _smallest(live: LoadedModel, inner_too: bool) -> Feed:
    feed = dict(live.traffic.make(1, 0))
    for tensor in (tensor for tensor in live.wire.interface.inputs if tensor.name in feed):
        dims = tensor.shape[: feed[tensor.name].ndim if inner_too else min(1, feed[tensor.name].ndim)]
        feed[tensor.name] = feed[tensor.name][(*(slice(1 if size == -1 else None) for size in dims), ...)]
    return feed


def _broken_promises(live: LoadedModel, feed: Feed) -> Iterator[str]:
    try:
        reply = live.infer(feed)
    except RequestFailed:  # A refusal is no wrong answer.
        return
    for tensor in (tensor for tensor in live.wire.interface.outputs if tensor.name in reply):
        shape = reply[tensor.name].shape or (1,)
        if len(shape) != len(tensor.shape) or any(b not in (-1, a) for a, b in zip(shape, tensor.shape, strict=True)):
            yield f"'{tensor.name}' came back as {list(shape)}, but the config promises {list(tensor.shape)}."
