"""Checks what a config declares to clients: the outputs' types and shapes, and each output by itself.

A comparison cannot show these faults, since the source model has the same shapes, and is always asked for every output.
"""

from tritongen.accuracy.judge import Judge, describe, worst_score
from tritongen.accuracy.limits import limits_for
from tritongen.accuracy.reference_stats import Outputs
from tritongen.data.arrays import Feed, is_identical
from tritongen.inference.loaded import LoadedModel
from tritongen.records.results import Check
from tritongen.server.client import RequestFailed

DECLARED = "types and shapes"
ALONE = "each output alone"


def check_declared_outputs(loaded: LoadedModel) -> Check | None:
    """Return a failed check if any response so far departed from the config's types or shapes."""
    if not loaded.config_mismatches:
        return None
    return Check(name=DECLARED, status="failed", detail=" ".join(loaded.config_mismatches))


def check_outputs_alone(loaded: LoadedModel, request: Feed) -> Check | None:
    """Ask for each output by itself.

    Return None for a model with one output, and if the request fails anyway, which another check reports.
    """
    names = [tensor.name for tensor in loaded.wire.interface.outputs]
    if len(names) < 2:
        return None
    try:
        whole, again = (loaded.wire.joined(loaded.send([request])[0]) for _ in range(2))
    except RequestFailed:
        return None
    alone = {}
    for name in names:
        if name not in whole:
            continue
        try:
            reply = loaded.wire.joined(loaded.send([request], output=name)[0])
        except RequestFailed as error:
            return Check(name=ALONE, status="failed", detail=f"A request for '{name}' failed: {error.finding.message}")
        if name not in reply:
            return Check(name=ALONE, status="failed", detail=f"A request for '{name}' was answered without it.")
        alone[name] = reply[name]
    if is_identical(whole, again) and not is_identical(alone, whole):
        outputs = Outputs(list(alone), loaded.wire.max_batch_size > 0)
        judge = Judge(outputs, limits_for(loaded.arithmetic, loaded.subject.settings))
        judge.add(request, alone, whole)
        if not (worst := worst_score(judge.scores())).passed:
            return Check(name=ALONE, status="failed", detail=f"Asked for by itself, {describe(worst)}")
    return Check(name=ALONE, status="passed", detail=f"{len(alone)} outputs", samples=1)


def check_single_row(loaded: LoadedModel) -> Check | None:
    """Return a failed check if the answer to a single row departs from the config.

    The other checks keep to sizes at which the source works, and clients need not.
    Where probing found a harmful Squeeze, the other dynamic axes are tried at 1 too.
    """
    interface = loaded.subject.interface
    squeeze = interface.squeeze if interface and interface.squeeze_harm != "plans" else None
    causes = [f"{squeeze.message} {squeeze.remedy}"] if squeeze else []
    if loaded.config_mismatches and not causes:
        return None  # `check_declared_outputs` reports it.
    for inner_too in (False, True) if causes else (False,):
        try:
            (responses,) = loaded.send([loaded.wire.request(_smallest(loaded, inner_too))])
        except RequestFailed:  # A refusal is no wrong answer.
            continue
        faults = [fault for response in responses for fault in loaded.wire.config_mismatches(response)]
        if faults:
            return Check(name="a single row", status="failed", detail=" ".join([faults[0], *causes]), samples=1)
    return None


def _smallest(loaded: LoadedModel, inner_too: bool) -> Feed:
    feed = dict(loaded.request_inputs.make(1, 0))
    for tensor in loaded.wire.interface.inputs:
        if tensor.name not in feed:
            continue
        dims = tensor.shape[: feed[tensor.name].ndim if inner_too else min(1, feed[tensor.name].ndim)]
        feed[tensor.name] = feed[tensor.name][(*(slice(1 if size == -1 else None) for size in dims), ...)]
    return feed
