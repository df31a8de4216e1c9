"""What the embedded backends keep of a sequence, and for how long. They share this code, so one is tested."""

import dataclasses
import sys

import numpy as np
import pytest
from fake_gpu import Backend
from plan_conformance import KEEP, config
from sequence_cases import X4, Y4, sequences, state, step


@pytest.fixture
def backend(tmp_path, monkeypatch):
    return Backend(tmp_path, monkeypatch, 10)


@pytest.fixture
def clock(backend, monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(sys.modules["implicit_state"], "time", made := Clock())
    return made


@pytest.fixture
def send(backend):
    """The model has two slots, and Triton ends a sequence that is idle for 60 s. Gives the sum so far, or the error."""
    execute = backend.load("stateful", config(2, X4, Y4, sequences(KEEP, state("mem", [4]))))

    def send(sequence, x, flags="", rows=1):
        made = step(sequence, x, None, flags, 4)
        (answer,) = execute(dataclasses.replace(made, feed={"x": np.repeat(made.feed["x"], rows, axis=0)}))
        return answer if isinstance(answer, str) else answer["y"][0, 0] / 2

    return send


def test_sequences_that_time_out_are_forgotten(backend, clock, send):
    for sequence in range(1, 200):
        clock.now += 61
        assert send(sequence, 1, "S") == 1
    assert list(backend.model.states.held) == [198, 199]
    assert "has no state" in send(1, 1)


def test_a_sequence_whose_request_waited_long_in_a_queue_keeps_its_state(clock, send):
    send(1, 1, "S")
    send(2, 1, "S")
    clock.now += 1000
    assert (send(2, 1), send(1, 5)) == (2, 6)


def test_cancelled_sequences_do_not_push_out_a_live_one(send):
    send(1, 7, "S")
    for cancelled in range(2, 9):
        send(cancelled, 1, "S")
    assert send(1, 1) == 8


def test_a_failed_request_leaves_the_state_as_it_was_but_still_starts_and_ends(backend, send):
    send(1, 3, "S")
    assert "no optimization profile" in send(1, 1, rows=9)
    assert send(1, 1) == 4
    assert "no optimization profile" in send(1, 1, "S", rows=9)
    assert send(1, 1) == 1
    assert "no optimization profile" in send(1, 1, "E", rows=9)
    assert backend.model.states.held == {}


def test_states_of_different_shapes_in_one_batch_fail_and_say_why(backend):
    execute = backend.load("stateful", config(2, X4, Y4, sequences(KEEP, state("mem", [4]))))
    execute(step(1, 1, None, "S", 4))
    backend.model.states.held[1][1]["mem"] = np.zeros((1, 5), np.float32)
    for answer in execute(step(1, 1, None, "", 4), step(2, 1, None, "S", 4)):
        assert "needs a max_batch_size of 0 or 1" in answer
