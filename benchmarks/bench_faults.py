"""How many planted faults are caught, and how many right conversions fail, beside Polygraphy and format version 1.

All three judge the same answers from ONNX Runtime, with their default limits and no labels. With `--through-triton N`,
every Nth trial is also served, and put through the whole of `tritongen validate`.
"""

import argparse
import pickle
import shutil
import subprocess
import sys
from collections import Counter, defaultdict

from harness import ROOT, heading, report, scratch
from polygraphy.comparator import IterationResult, SimpleCompareFunc
from polygraphy.logger import G_LOGGER
from tasks import tasks
from trials import PRECISIONS, Trials, scores_of

VERSION_1 = "8f908f0"
VERSION_1_JUDGE = """
import pickle, sys
from tritongen.measure.scoring import DEFAULT_LIMITS, Scorer
while sys.stdin.buffer.peek():
    precision, batches, exchanges = pickle.load(sys.stdin.buffer)
    scorer = Scorer(DEFAULT_LIMITS[precision], list(exchanges[0][2]), batches)
    for feed, found, expected in exchanges:
        scorer.add(found, expected, feed)
    print(all(score.passed for score in scorer.scores()), flush=True)
"""


def start_version_1(folder):
    archive = subprocess.run(["git", "-C", ROOT, "archive", VERSION_1, "tritongen"], capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    command = [sys.executable, "-c", VERSION_1_JUDGE]
    return subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def passes_version_1(process, trial):
    pickle.dump((trial.precision, trial.batches, trial.exchanges), process.stdin)
    process.stdin.flush()
    return {b"True\n": True, b"False\n": False}[process.stdout.readline()]


def passes_polygraphy(trial):
    compare = SimpleCompareFunc()
    pairs = ((IterationResult(found), IterationResult(expected)) for _, found, expected in trial.exchanges)
    return all(all(compare(*pair).values()) for pair in pairs)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--through-triton", type=int, default=25, metavar="N")
arguments = parser.parse_args()
G_LOGGER.module_severity = G_LOGGER.CRITICAL

heading(f"Planted faults, seed {arguments.seed}")
failed, kinds, served = defaultdict(Counter), set(), Counter()
with scratch() as folder, start_version_1(folder) as version_1:
    for task in tasks(arguments.seed):
        trials = Trials(task, folder, arguments.seed)
        print(f"The {task.name} scores {trials.score:.3f}.", flush=True)
        groups = [
            ("right", trials.conversions(4)),
            *((precision, trials.faults(precision)) for precision in PRECISIONS),
        ]
        for group, trial in ((group, trial) for group, members in groups for trial in members):
            passed = all(score.passed for score in scores_of(trial))
            if group == "right" and trial.is_harmful:
                group = "harmful conversion"
            elif group != "right" and not trial.is_harmful:
                continue
            kinds |= {trial.what.partition(" at ")[0]} if group in PRECISIONS else set()
            verdicts = {"tritongen": passed, "version 1": passes_version_1(version_1, trial)}
            for judge, verdict in (verdicts | {"Polygraphy": passes_polygraphy(trial), "all": False}).items():
                failed[judge][group] += not verdict
            if passed != (group == "right"):
                print(
                    f"  {'missed' if passed else 'false alarm'}: {trial.precision}, {trial.what}, cost {trial.cost:.4f}"
                )
            if arguments.through_triton and failed["all"].total() % arguments.through_triton == 0:
                is_right = trials.validated(trial).passed == (group == "right")
                served.update(trials=1, right=is_right)
        shutil.rmtree(folder / "cache/conversions")

faults = sum(failed["all"][precision] for precision in PRECISIONS)
report("kinds of fault that cost more than the budget", len(kinds), at_least=15)
report("such faults", faults, at_least=300)
report("right conversions", failed["all"]["right"], at_least=100)
report("conversions that cost more than the budget", failed["all"]["harmful conversion"])
for judge in ("tritongen", "version 1", "Polygraphy"):
    is_ours, counts = judge == "tritongen", failed[judge]
    caught = sum(counts[precision] for precision in PRECISIONS)
    report(f"{judge}: faults caught, {caught}", 100 * caught / faults, "%", at_least=99 if is_ours else None)
    for precision in PRECISIONS:
        report(f"  at {precision} limits, of {failed['all'][precision]}", counts[precision])
    report("  right conversions failed", counts["right"], at_most=1 if is_ours else None)
    report("  harmful conversions failed", counts["harmful conversion"])
report(f"right verdicts of the {served['trials']} that also ran through Triton", served["right"])
