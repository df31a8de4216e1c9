"""`auto` times its candidates in turns, and spends validation and repair only on one that can win."""

from types import SimpleNamespace as Names

import numpy as np
import pytest
from planted_gpus import plant
from small_models import samples
from zoo import io, model, op

import tritongen
from tritongen.auto_precision import engine_race
from tritongen.auto_precision import search as choosing
from tritongen.auto_precision.contest import Candidate, Contest, Outcome, Timing
from tritongen.auto_precision.engine_times import time_in_turns
from tritongen.inference import loading
from tritongen.precisions import FASTEST_FIRST
from tritongen.records.results import Measurement, ServerTime


def contest_of(timings):
    contest = Contest({precision: Candidate(precision, "none") for precision in FASTEST_FIRST}, is_timed=True)
    contest.timings = timings
    return contest


def raced(planted, seed, noise):
    """On a GPU whose speed drifts threefold, and whose other work delays one run in five."""
    rng, runs = np.random.default_rng(seed), iter(range(10**6))

    def timer(ms):
        def run():
            drift = 2 + np.sin(next(runs) / 25 + seed)
            return ms * drift * rng.lognormal(0, noise) + 2 * noise * (rng.random() < 0.2)

        return run

    times = time_in_turns({name: timer(ms) for name, ms in planted.items()}, lambda _: True, seconds=0)
    return contest_of({precision: Timing(ms) for precision, ms in times.items()})


@pytest.mark.parametrize(
    ("planted", "noise", "allowed"),
    [
        ({"fp8": 2.47, "fp16": 2.11, "fp32": 5.6}, 0.2, {"fp16"}),
        ({"int8": 0.84, "fp16": 1.2, "fp32": 2.6}, 0.05, {"int8"}),
        ({"int8": 2, "fp8": 2, "fp16": 2, "fp32": 5}, 0.3, {"fp16"}),
        ({"int8": 2, "fp16": 2, "fp32": 2}, 0.5, {"fp32"}),
    ],
)
def test_drift_and_noise_choose_no_precision_that_is_not_faster(planted, noise, allowed):
    assert {raced(planted, seed, noise).leader for seed in range(30)} == allowed


def test_an_inconclusive_gain_leaves_the_higher_precision():
    contest = contest_of({"fp8": Timing([1, 2.6] * 5), "fp16": Timing([2] * 10), "fp32": Timing([6] * 10)})
    contest.outcomes["fp16"] = Outcome()
    choice = contest.choice("m", "sm90")
    assert (choice.precision, choice.lost[1].precision, choice.lost[1].reason) == ("fp16", "fp8", "unproven")


def test_an_engine_that_stops_answering_leaves_the_race():
    answers = iter([1.0] * 5 + [None])
    times = time_in_turns({"a": lambda: next(answers), "b": lambda: 2.0}, lambda _: True, seconds=0)
    assert times == {"b": [2.0] * 20}


@pytest.mark.parametrize(("interval", "best"), [((99, 101), "fp16"), ((80, 120), "fp32")])
def test_on_nodes_a_gain_must_exceed_the_uncertainty_of_both_measurements(interval, best):
    common = {"arch": "sm86", "device": "A10", "batch_size": 8, "throughput_interval": interval}
    measurements = [
        Measurement.model_construct(
            model=name, server_ms=ServerTime(queue=0, copy_in=0, compute=ms, copy_out=0), **common
        )
        for name, ms in (("m_fp16", 1), ("m_fp32", 1.3))
    ]
    (race,) = engine_race._from_measurements(measurements, {"fp16": "m_fp16", "fp32": "m_fp32"})
    assert contest_of(race.timings).leader == best


@pytest.fixture
def layer(save, tmp_path):
    rng = np.random.default_rng(0)
    weights = {"w": rng.standard_normal((64, 64), np.float32)}
    source = save(model([op("MatMul", "x w", "y")], [io("x", ["N", 64])], [io("y", ["N", 64])], weights))
    return source, samples(tmp_path / "c.npz", x=rng.standard_normal((128, 64), np.float32))


@pytest.mark.server
def test_a_slower_precision_is_neither_validated_nor_repaired(layer, monkeypatch, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    plant(monkeypatch)["sm86"] = {"int8": 5, "fp16": 2, "fp32": 4}
    validated, try_out = [], choosing.try_out

    def noted(built, *rest):
        validated.append(built.prepared_models[0].variant.precision)
        return try_out(built, *rest)

    monkeypatch.setattr(choosing, "try_out", noted)
    options = {"backend": "tensorrt_rtx", "arch": "sm86", "precision": "auto", "calibration": layer[1]}
    results = tritongen.build(layer[0], tmp_path / "r", **options)
    assert (validated, results.choices[0].precision) == (["fp16"], "fp16")
    assert [build.status for build in results.builds] == ["cached"]


@pytest.mark.server
def test_a_real_server_times_every_candidate(layer, monkeypatch, tmp_path):
    """Its CPU passes for a GPU."""
    monkeypatch.setattr(choosing, "local_gpus", lambda: [Names(arch="sm86")])
    monkeypatch.setattr(loading, "_placement", lambda *_: {"device": "A GPU"})
    options = {"backend": "onnxruntime", "precision": "auto", "calibration": layer[1], "bench": {"max_seconds": 0.1}}
    (choice,) = tritongen.build(layer[0], tmp_path / "r", **options).choices
    timed = {loss.precision for loss in choice.lost if loss.throughput or loss.reason == "inaccurate"}
    assert choice.device == "A GPU" and choice.throughput and timed | {choice.precision} == {"int8", "fp16", "fp32"}
