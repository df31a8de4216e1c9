"""How many harmful faults pass, and how many right conversions do not, with default settings and no labels.

benchmarks/faults/README.md defines the cases, and says how to add models and faults.
"""

import argparse
import importlib
import importlib.util
import json
import multiprocessing
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from harness import heading, report
from judging import VALIDATE, Selection, lines_of
from storage import cache_root
from trials import RIGHT

PARTS = [part for part in ("development", "held_out") if importlib.util.find_spec(part)]
PRECISIONS = ("fp32", "fp16", "bf16", "int8", "fp8")


def parse_arguments(modules):
    models = [name for module in modules.values() for name in module.TASKS]
    kinds = [RIGHT, *(kind for module in modules.values() for kind in module.FAULTS)]
    parser = argparse.ArgumentParser(description=__doc__)
    several = {"nargs": "+", "default": []}
    parser.add_argument("--part", choices=PARTS)
    parser.add_argument("--models", choices=models, **several)
    parser.add_argument("--precisions", choices=PRECISIONS, **several)
    parser.add_argument("--kinds", choices=kinds, metavar="KIND", help="faults by name, or `right`", **several)
    parser.add_argument("--no-validate", action="store_true", help="start no server, and judge in process")
    parser.add_argument("--harmless", action="store_true", help="also judge the faults that cost too little to count")
    parser.add_argument("--rebuild", action="store_true", help="make the good builds again, after `build` has changed")
    parser.add_argument("--jobs", type=int, default=2, help="models to work on at once")
    parser.add_argument("--output", type=Path, default=cache_root() / "cases.jsonl", help="gets a line for each case")
    return parser.parse_args()


def count(lines, **fields):
    return sum(all(line.get(key) == value for key, value in fields.items()) for line in lines)


def print_precision(precision, lines, has_targets):
    def share(what, part, whole, **target):
        if whole:
            report(f"  {what}: {part} of {whole}", 100 * part / whole, "%", **(target if has_targets else {}))

    print(precision)
    harmful, right, over = (count(lines, group=group) for group in ("harmful", RIGHT, "over budget"))
    missed, over_passed = (count(lines, group=group, status="passed") for group in ("harmful", "over budget"))
    most_inconclusive = {"fp32": 0, "fp16": 0, "int8": 5, "fp8": 5}.get(precision)
    share("harmful faults that do not pass", harmful - missed, harmful, at_least=97)
    share("right conversions failed", count(lines, group=RIGHT, status="failed"), right, at_most=1)
    inconclusive = count(lines, group=RIGHT, status="inconclusive")
    share("right conversions inconclusive", inconclusive, right, at_most=most_inconclusive)
    share("conversions over budget that do not pass", over - over_passed, over)
    renamed = [line for line in lines if "renamed" in line]
    changed = sum(line["renamed"] != line["status"] for line in renamed)
    share("verdicts changed by renaming", changed, len(renamed), at_most=0)
    report("  cases through validate", count(lines, route=VALIDATE))


def print_part(part, lines):
    print(f"\nThe {part.replace('_', '-')} part")
    report("models", len({line["model"] for line in lines}))
    report("kinds of fault that did harm", len({line["kind"] for line in lines if line["group"] == "harmful"}))
    for precision in PRECISIONS:
        if chosen := [line for line in lines if line["precision"] == precision]:
            print_precision(precision, chosen, has_targets=part == "held_out")


def main():
    modules = {part: importlib.import_module(part) for part in PARTS}
    given = parse_arguments(modules)
    selection = Selection(given.precisions, given.kinds, not given.no_validate, given.harmless, given.rebuild)
    parts = [given.part] if given.part else PARTS
    models = [(part, name) for part in parts for name in modules[part].TASKS if name in (given.models or [name])]
    heading("Planted faults")
    given.output.parent.mkdir(parents=True, exist_ok=True)
    lines, broken, started = [], [], time.monotonic()
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as pool, given.output.open("w") as file:
        # The slow models are listed last, and starting with them keeps both cores busy to the end.
        jobs = {pool.submit(lines_of, part, name, selection): name for part, name in reversed(models)}
        for job in as_completed(jobs):
            if error := job.exception():
                traceback.print_exception(error)
                broken.append(jobs[job])
                continue
            file.writelines(json.dumps(line) + "\n" for line in job.result())
            file.flush()
            lines += [line for line in job.result() if line["route"]]
            print(f"{jobs[job]}: {len(job.result())} cases, after {time.monotonic() - started:.0f} s", flush=True)
    for part in parts:
        print_part(part, [line for line in lines if line["part"] == part])
    print()
    report("all cases through validate", count(lines, route=VALIDATE), at_least=100)
    print(f"Each case has a line in {given.output}.")
    if broken:
        sys.exit(f"These models raised an error, and are not counted: {', '.join(broken)}.")


if __name__ == "__main__":
    main()
