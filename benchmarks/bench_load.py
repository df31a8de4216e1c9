"""The load generator beside perf_analyzer, on a model of known timing, as a regression gate, and under `tune`.

Name parts to run only those: analyzer, percentiles, regressions, tuning.
"""

import csv
import json
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import numpy as np
from harness import TRITONGEN, cost, heading, minilm, report, scratch
from perf_analyzer import perf_analyzer
from planted_limits import heavy_engine
from timed_model import write_timed
from zoo import write

import tritongen
from tritongen.benchmarking.speedup import compare_speed
from tritongen.inference.loading import bring_up
from tritongen.inference.under_test import ModelUnderTest
from tritongen.repository.listing import list_models
from tritongen.spec.schema import Settings
from tritongen.tuning import search
from tritongen.tuning.tuner import Tuner


def analyzer(folder):
    """In three turns, on the same samples. A turn in which perf_analyzer does not settle gives it no figure."""
    program, repository = perf_analyzer(folder), folder / "repo"
    tritongen.build([minilm(), write("plain_batch", folder).rename(folder / "plain_batch.onnx")], repository)
    values = {"input_ids": list(range(1000, 1032)), "attention_mask": [1] * 32, "token_type_ids": [0] * 32}
    tokens = {"data": [{name: {"content": content, "shape": [32]} for name, content in values.items()}]}
    (folder / "tokens.json").write_text(json.dumps(tokens))
    with tritongen.serve(repository) as endpoint:
        for name, concurrency, data in (("minilm", 1, [folder / "tokens.json"]), ("plain_batch", 8, [])):
            ours = [TRITONGEN, "bench", repository, "--name", name, "--server", f"grpc://{endpoint.grpc}"]
            ours += ["--concurrency", concurrency, "--results", folder / name, *(f"--data={sample}" for sample in data)]
            theirs = [*program, "-m", name, "-i", "grpc", "-u", endpoint.grpc, f"--concurrency-range={concurrency}"]
            theirs += ["-f", folder / "report.csv", *(f"--input-data={sample}" for sample in data)]
            seconds, their_seconds, rows = [cost(*ours).seconds], [], []
            for _ in range(3):
                with suppress(SystemExit):
                    their_seconds.append(cost(*theirs).seconds)
                    rows += csv.DictReader((folder / "report.csv").read_text().splitlines())
                seconds += [cost(*ours).seconds for _ in range(2)]
            taken = [tritongen.Results.load(path).measurements[0] for path in (folder / name).glob("*.json")]
            rates = [float(row["Inferences/Second"]) for row in rows]
            rate = statistics.median(turn.throughput for turn in taken) / statistics.median(rates)
            their_p50 = statistics.median(float(row["p50 latency"]) / 1000 for row in rows)
            p50 = statistics.median(turn.latency_ms.p50 for turn in taken) / their_p50
            report(f"{name}, concurrency {concurrency}: perf_analyzer's throughput", statistics.median(rates), "/s")
            report(
                f"  its own spread, over the {len(rates)} turns that settled", 100 * (max(rates) / min(rates) - 1), "%"
            )
            report("  our throughput, as a multiple", rate, "x", at_least=0.9 if name == "plain_batch" else None)
            if name == "minilm":
                report("  difference in throughput", 100 * abs(rate - 1), "%", at_most=5)
                report("  difference in p50", 100 * abs(p50 - 1), "%", at_most=10)
                in_short_turns(ours, theirs, folder)
            share = statistics.median(seconds) / statistics.median(their_seconds)
            report(f"  our time, as a share of its {statistics.median(their_seconds):.0f} s", share, at_most=0.25)


def in_short_turns(ours, theirs, folder):
    """The model's own speed drifts within perf_analyzer's half minute, so here it gets three windows of a second."""
    ratios = []
    for _ in range(10):
        taken = json.loads(subprocess.run([*map(str, ours), "--format=json"], capture_output=True).stdout)
        cost(*theirs, "--measurement-interval=1000", "--stability-percentage=100")
        (row,) = csv.DictReader((folder / "report.csv").read_text().splitlines())
        ratios.append(taken["measurements"][0]["throughput"] / float(row["Inferences/Second"]))
    report("  difference in throughput, in ten short turns", 100 * abs(statistics.median(ratios) - 1), "%", at_most=5)


def percentiles(folder):
    """Every request takes 10 ms, and every 50th 200 ms more."""
    repository = write_timed(folder / "repo/m", 0.01, stall=0.2, stall_every=50)
    bench = {"rates": [50], "arrival": "constant", "max_seconds": 8, "margin": 0.0001}
    closed, opened = tritongen.bench(repository, concurrency=1, bench=bench).measurements
    service = np.where(np.arange(1, 5001) % 50, 10.0, 210.0)
    finished, queued = 0.0, []
    for index, needed in enumerate(service):
        finished = max(finished, 20.0 * index) + needed
        queued.append(finished - 20.0 * index)
    for loop, taken, truth in (("closed", closed, service), ("open", opened, queued)):
        for rank in (50, 90, 99):
            expected = np.percentile(truth, rank)
            report(
                f"{loop} loop p{rank}, where queueing alone gives {expected:.0f} ms",
                getattr(taken.latency_ms, f"p{rank}"),
                "ms",
            )


def regressions(folder):
    """Compute-bound models, so that they feel the noise: a neighbour that takes a core in random bursts."""
    for name, layers in {"base": 100, "same": 100, "slow": 200}.items():
        tritongen.build(heavy_engine(folder / f"{name}.onnx", layers), folder / "repo")
    # Part of a request's time is the server's, so find on a quiet machine how many layers add 15% to the whole.
    bench = {"baseline": "base", "min_speedup": 1}
    doubled = [tritongen.bench(folder / "repo", name="slow", concurrency=1, bench=bench).speedups[0] for _ in range(3)]
    layers = 100 + round(15 / (1 / statistics.median(doubled_value.ratio for doubled_value in doubled) - 1))
    tritongen.build(heavy_engine(folder / "slow.onnx", layers), folder / "repo")
    bursts = (
        "import random, time\nwhile 1:\n t = time.time() + random.random() / 4\n while time.time() < t: pass\n "
        "time.sleep(random.random())"
    )
    with ExitStack() as stack:
        endpoint = stack.enter_context(tritongen.serve(folder / "repo"))
        lives = [
            stack.enter_context(bring_up(endpoint, ModelUnderTest(stored, Settings(concurrency=1)), unload=False))
            for stored in list_models(folder / "repo")
        ]
        stack.callback(subprocess.Popen([sys.executable, "-c", bursts]).kill)
        started = time.monotonic()
        same, slow = zip(*([compare_speed(live, lives[0], None) for live in lives[1:]] for _ in range(20)), strict=True)
    report("Unchanged model called a regression, of 20", sum(speedup.status == "failed" for speedup in same), at_most=1)
    report("  called inconclusive", sum(speedup.status == "inconclusive" for speedup in same))
    report(
        "Model that takes 15% longer caught, of 20", sum(speedup.status == "failed" for speedup in slow), at_least=19
    )
    report("  its median speed against the baseline", statistics.median(speedup.ratio for speedup in slow), "x")
    report("  seconds for a verdict", (time.monotonic() - started) / 40, "s")


def tuning_(folder):
    tritongen.build(heavy_engine(folder / "m.onnx", 20), folder / "repo")
    bench = {"max_p99_ms": 10}
    (found,) = tritongen.tune(folder / "repo", bench=bench).tunings
    with tritongen.serve(folder / "repo") as endpoint, ExitStack() as stack:
        subject = ModelUnderTest(
            list_models(folder / "repo")[0], Settings(bench=bench | {"max_seconds": 0.5}), results=folder
        )
        tuner = Tuner(endpoint, subject, stack)
        settings = sorted(
            search.all_settings(tuner.space), key=lambda point: (point.instances, point.batch_size, point.delay_us)
        )
        best = max(map(tuner.trial, settings), key=lambda trial: search.merit(trial, tuner.budget))
        # The best of many noisy figures is too high, so the winners meet again, in turns.
        turns = [
            [tuner.trial(candidate.setting).throughput for candidate in (found.best, best, found.current)]
            for _ in range(8)
        ]
    ours, exhaustive, default = map(statistics.median, zip(*turns, strict=True))
    report(f"tune's best ({found.best.setting}) against an exhaustive search's", ours / exhaustive, "x", at_least=0.95)
    report(f"  its measurements, as a share of {len(settings)}", len(found.trials) / len(settings), at_most=0.25)
    report("  its gain over the default config", ours / default, "x")


heading("Load")
PARTS = {"analyzer": analyzer, "percentiles": percentiles, "regressions": regressions, "tuning": tuning_}
for part in sys.argv[1:] or PARTS:
    with scratch() as scratch_folder:
        PARTS[part](scratch_folder)
