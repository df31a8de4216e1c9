"""What replaying a recording costs, and whether `upgrade` blames the right model."""

import argparse

import numpy as np
from harness import ROOT, TRITONGEN, cost, heading, median, report, scratch
from team_repository import CHANGES, changed_copy, running, team_repository, traces_of

import tritongen

DIGITS = ROOT / "examples/digits"
# Speed is not what is looked at here, so it is measured as briefly as it can be.
BRIEF = {"concurrency": 1, "bench": {"max_seconds": 0.05}, "min_speedup": 0.01}


def replay_costs(folder):
    heading("Replaying a recording of the digits model")
    tritongen.build(DIGITS / "model.onnx", folder / "repo", backend="onnxruntime")
    images, random, replays = np.load(DIGITS / "samples.npz")["image"], np.random.default_rng(0), {}
    for count in (1000, 10_000, 100_000):
        data, recording = folder / f"{count}.npz", folder / f"recording-{count}"
        chosen = images[random.integers(len(images), size=count)]
        np.savez(data, image=chosen + random.normal(0, 0.01, chosen.shape).astype(np.float32))
        command = [TRITONGEN, "validate", folder / "repo"]
        recorded = cost(*command, "--data", data, "--record", recording)
        # In turns. The source model's answers are cached by now, which favours `validate`.
        pairs = [(cost(*command, "--data", data), cost(*command, "--against", recording)) for _ in range(3)]
        validated, replays[count] = map(median, zip(*pairs, strict=True))
        report(f"{count:,} samples: --against", replays[count].seconds, "s")
        report("  as a multiple of validate", replays[count].seconds / validated.seconds, at_most=1)
        report("  memory of --against", replays[count].megabytes, "MB")
        report("  memory of --record", recorded.megabytes, "MB")
    for few, many in ((1000, 10_000), (10_000, 100_000)):
        report(f"time, {many:,} against {few:,}", replays[many].seconds / replays[few].seconds, at_most=11)
        report(f"memory, {many:,} against {few:,}", replays[many].megabytes / replays[few].megabytes, at_most=1.2)


def blamed(old, before, after, traces, output):
    results = tritongen.upgrade(old, output, from_=before, to=after, data=traces, **BRIEF)
    rows = results.comparison.models
    return [row.model for row in rows if row.status == "failed" and not row.follows_from], results.exit_code


def blame(folder, unchanged_runs):
    heading("Blame in an upgrade of eight models, between two running servers")
    old = team_repository(folder / "old")
    traces, right = traces_of(old, folder / "traced"), 0
    with running(old, folder / "server") as before:
        for index, (name, (culprit, _)) in enumerate(CHANGES.items()):
            with running(changed_copy(old, folder / f"new{index}", name), folder / f"server{index}") as after:
                found, _ = blamed(old, before, after, traces, folder / f"out{index}/r")
            print(f"  {name}: {', '.join(found) or 'nothing'}", flush=True)
            right += found == [culprit]
        report(f"changes blamed on the right model alone, of {len(CHANGES)}", right, at_least=len(CHANGES))
        with running(old, folder / "twin") as after:
            runs = [blamed(old, before, after, traces, folder / f"same{n}/r") for n in range(unchanged_runs)]
    report(f"unchanged runs that blame a model, of {len(runs)}", sum(bool(found) for found, _ in runs), at_most=0)
    report("unchanged runs that exit with 0", sum(status == 0 for _, status in runs))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["costs", "blame"])
    parser.add_argument("--unchanged-runs", type=int, default=20)
    given = parser.parse_args()
    if given.only != "blame":
        with scratch() as folder:
            replay_costs(folder)
    if given.only != "costs":
        with scratch() as folder:
            blame(folder, given.unchanged_runs)
