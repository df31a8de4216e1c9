"""`lint` on many models and on a large one; with --mutants N, also its agreement with Triton.

The mutants of a config against its model need the native ONNX backend, whose server TRITONGEN_TEST_TRITONSERVER names.
"""

import os
import shutil
import sys

import onnx
from harness import TRITONGEN, cost, heading, median, report, scratch
from model_mutants import SEEDS as MODEL_SEEDS
from model_mutants import compare_with_models
from mutants import SEEDS, compare, write_model
from zoo import io, model, op


def linted(root):
    return median([cost(TRITONGEN, "lint", root, "--triton", "25.06") for _ in range(3)])


def report_agreement(title, verdicts):
    report(title, sum(bool(refusal) for _, refusal, _ in verdicts), f"of {len(verdicts)}")
    for name, missed in (("Missed refusals", True), ("False errors", False)):
        wrong = [verdict for verdict in verdicts if bool(verdict[1]) == missed != bool(verdict[2])]
        report(name, len(wrong), at_most=0)
        for verdict in wrong:
            print(*verdict, sep="\n")


heading("Lint")
with scratch() as folder:
    seconds = {}
    for count in (200, 2000):
        write_model(folder / f"{count}/m0", "plain_batch", SEEDS["plain_batch"])
        for index in range(1, count):
            shutil.copytree(folder / f"{count}/m0", folder / f"{count}/m{index}")
        seconds[count] = linted(folder / str(count)).seconds
    report("200 ONNX models", seconds[200], "s", at_most=2)
    report("2,000 models, against 200", seconds[2000] / seconds[200], "x", at_most=12)

    large = model([op("MatMul", "x w", "y")], [io("x", ["N", 25_000])], [io("y", ["N", 30_000])])
    weight = large.graph.initializer.add(name="w", data_type=1, dims=[25_000, 30_000], data_location=1)
    weight.external_data.add(key="location", value="weights")
    (folder / "large/m/1").mkdir(parents=True)
    onnx.save(large, folder / "large/m/1/model.onnx")
    with (folder / "large/m/1/weights").open("wb") as file:
        file.truncate(3_000_000_000)
    taken = linted(folder / "large")
    report("A model with 3 GB of external data", taken.seconds, "s", at_most=1)
    report("  its peak memory", taken.megabytes, "MB", at_most=200)

if "--mutants" in sys.argv:
    count = int(sys.argv[-1])
    with scratch() as folder:
        report_agreement("Mutants that Triton refused", compare(folder, count, seed=2)[len(SEEDS) :])
    if program := os.environ.get("TRITONGEN_TEST_TRITONSERVER"):
        with scratch() as folder:
            verdicts = compare_with_models(folder, count, 2, program)[len(MODEL_SEEDS) :]
        report_agreement("Mutants that the native ONNX backend refused", verdicts)
