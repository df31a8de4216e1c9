"""Runs cases on a Triton, and holds what it did to what each case states and to what another Triton did."""

import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pytest

import tritongen
from tritongen.server.binary import binary_server
from tritongen.server.client import Client, outputs_of
from tritongen.server.launch import Launch


@dataclass(frozen=True)
class Step:
    """One request of a sequence."""

    sequence: int | str
    feed: dict
    answer: dict | None
    """None if it must fail."""
    start: bool = False
    end: bool = False


@dataclass(frozen=True)
class Case:
    model: str
    config: str | None
    requests: tuple = ()
    """Feeds that must be answered as the reference answers them, or pairs of a feed and its answer."""
    refusal: str | None = None
    """A pattern in the reason for which it must not load."""
    failing: tuple = ()
    """Feeds that must fail. They are sent first, so the other requests show that the model survives them."""
    joins: bool = False
    """Are the requests sent at once, and must they be run as one batch?"""
    serves: Callable | None = None
    """A test of the config as the server completed it."""
    unimplemented: str | None = None
    """What the embedded backend must name as it refuses a case that the native one loads."""
    file: str | None = None
    """Where the model goes in the version folder, if not under its default name."""
    turns: tuple = ()
    """Lists of steps. Those of one list are sent at once."""
    faulty: str | None = None
    """A pattern in the embedded backend's refusal of a case that the native one loads, and then does not get right."""
    side_files: dict = field(default_factory=dict)


@dataclass
class Outcome:
    refusal: str | None = None
    config: object = None
    failures: list = field(default_factory=list)
    answers: list = field(default_factory=list)
    runs: int = 0
    stepped: list = field(default_factory=list)
    """The answer to each step, or None for a failure."""
    error: str | None = None
    """What went wrong after it had loaded."""


def tensor(role, name, dims, kind="FP32", more=""):
    return f'{role} {{ name: "{name}" data_type: TYPE_{kind} dims: {list(dims)} {more} }}\n'


def floats(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def write_repository(root, cases, default_file, place):
    """`place(model, path)` puts a model's file at that path."""
    for name, case in cases.items():
        path = root / name / "1" / (case.file or default_file)
        path.parent.mkdir(parents=True)
        place(case.model, path)
        if case.config is not None:
            (root / name / "config.pbtxt").write_text(case.config)
        for relative, content in case.side_files.items():
            (root / name / relative).parent.mkdir(exist_ok=True)
            (root / name / relative).write_bytes(content)
    return root


def native_server(program, root):
    return binary_server([program], Launch(root))


def observe(start, cases, at_once=1):
    """Each case's outcome, from the server that `start()` gives. After a crash, the other cases get a new one.

    A crash hits every case that shares the server, and Triton's core has crashed while several models with sequences
    were loading and unloading at once. So each case that was hit runs again alone, where a crash is its own.
    """
    outcomes = {}

    def run(endpoint, name):
        if not endpoint.ending():
            with Client(endpoint, "grpc") as client:
                outcomes[name] = _outcome(client, name, cases[name])

    while pending := [name for name in cases if name not in outcomes]:
        with start() as endpoint, ThreadPoolExecutor(at_once) as pool:
            list(pool.map(run, [endpoint] * len(pending), pending))
    if at_once > 1:
        outcomes |= observe(start, {name: cases[name] for name, outcome in outcomes.items() if outcome.error})
    return outcomes


def _feed(request):
    return request[0] if isinstance(request, tuple) else request


def _outcome(client, name, case):
    try:
        client.load(name)
    except tritongen.Failed as error:
        is_refusal = error.finding.code == "request-failed"
        return Outcome(refusal=error.finding.message) if is_refusal else Outcome(error=error.finding.message)
    outcome, feeds = Outcome(), [_feed(request) for request in case.requests]
    try:
        outcome.config = client.config(name)
        outcome.failures = [_failure(client, name, feed) for feed in case.failing]
        if case.joins:
            outcome.answers = [reply for (reply,) in client.responses(name, "", feeds)]
            outcome.runs = _runs(client, name)
        else:
            outcome.answers = [client.infer(name, "", feed) for feed in feeds]
        outcome.stepped = [answer for turn in case.turns for answer in _send(client, name, turn)]
        client.unload(name)
    except tritongen.Failed as error:
        outcome.error = error.finding.message
    return outcome


def _send(client, name, steps):
    replies = [Future() for _ in steps]
    for step, reply in zip(steps, replies, strict=True):
        client._client.async_infer(
            name,
            client._inputs(step.feed),
            lambda result, error, reply=reply: reply.set_result(None if error else outputs_of(result)),
            sequence_id=step.sequence,
            sequence_start=step.start,
            sequence_end=step.end,
        )
    return [reply.result(60) for reply in replies]


def assert_stepped(case, answers):
    for step, answer in zip([step for turn in case.turns for step in turn], answers, strict=True):
        assert (answer is None) == (step.answer is None), (step, answer)
        _assert_same(answer or {}, step.answer or {})


def _runs(client, name):
    """A backend may count a run just after it has answered."""
    for _ in range(200):
        if runs := int(client.statistics(name).get("execution_count", 0)):
            return runs
    return 0


def _failure(client, name, feed):
    try:
        client.infer(name, "", feed)
    except tritongen.Failed as error:
        return error.finding.code
    return None


def assert_as_stated(case, outcome, reference, is_embedded):
    """`reference(model, feed)` gives the right outputs."""
    assert outcome.error is None
    refusal = f"not implement .*{case.unimplemented}" if is_embedded and case.unimplemented else case.refusal
    refusal = refusal or (is_embedded and case.faulty)
    if refusal:
        assert re.search(refusal, outcome.refusal or ""), outcome.refusal or "It loaded."
        return
    assert outcome.refusal is None
    if case.faulty:
        with pytest.raises(AssertionError):
            assert_stepped(case, outcome.stepped)
        return
    assert_stepped(case, outcome.stepped)
    assert outcome.failures == ["request-failed"] * len(case.failing)
    assert case.serves is None or case.serves(outcome.config), outcome.config
    assert outcome.runs == case.joins
    for request, answer in zip(case.requests, outcome.answers, strict=True):
        right = request[1] if isinstance(request, tuple) else reference(case.model, request)
        _assert_same(answer, {output.name: right[output.name] for output in outcome.config.output})


def assert_alike(case, ours, theirs):
    assert (ours.error, theirs.error) == (None, None)
    if case.unimplemented or case.faulty:
        assert (bool(ours.refusal), theirs.refusal) == (True, None)
        return
    assert bool(ours.refusal) == bool(theirs.refusal), (ours.refusal, theirs.refusal)
    if not ours.refusal:
        assert _served(ours.config) == _served(theirs.config)
        assert (ours.failures, ours.runs) == (theirs.failures, theirs.runs)
        for our_answer, their_answer in zip(ours.answers, theirs.answers, strict=True):
            _assert_same(our_answer, their_answer)


def _served(config):
    """The native ONNX backend completes the tensors in no particular order."""
    tensors = [sorted(entries, key=lambda entry: entry.name) for entries in (config.input, config.output)]
    return config.max_batch_size, tensors, config.WhichOneof("scheduling_choice")


def _assert_same(answer, right):
    assert answer.keys() == right.keys()
    for name, array in answer.items():
        assert (array.dtype, array.shape) == (right[name].dtype, right[name].shape), name
        if array.dtype.kind == "f":
            limit = 100 * np.finfo(np.float32).eps if array.itemsize > 2 else 2e-3
            np.testing.assert_allclose(array, right[name], rtol=limit, atol=limit, err_msg=name)
        else:
            np.testing.assert_array_equal(array, right[name], err_msg=name)
