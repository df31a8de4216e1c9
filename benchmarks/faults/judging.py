"""Chooses the cases of one model, sends each down a route, and returns a line of results for each."""

import importlib
from dataclasses import dataclass

from conversions import right_conversions
from injector import PRECISIONS
from running import with_names
from storage import cache_root, digest
from trials import RIGHT, Trials
from verdicts import Verdict, judged, validated

IN_PROCESS, VALIDATE = "in process", "validate"
_NOT_JUDGED = Verdict("not judged", "")


@dataclass(frozen=True)
class Selection:
    """An empty list selects everything."""

    precisions: list[str]
    kinds: list[str]
    validates: bool = True
    judges_harmless: bool = False
    rebuilds: bool = False


def lines_of(part, model, selection):
    module = importlib.import_module(part)
    trials = Trials(module.TASKS[model](), cache_root())
    if selection.rebuilds:
        trials.forget_builds()
    lines, served = [], []
    for case in _cases(trials, module.FAULTS, selection):
        line = {"part": part, "model": model, "precision": case.conversion.precision, "kind": case.kind}
        line |= {"level": case.level, "strength": case.strength, "drop": round(case.drop, 5)}
        line |= {"harmful": case.is_harmful, "group": case.group, "route": _route(trials.task, case, selection)}
        if line["route"] == VALIDATE:
            served.append((case, line))
        elif line["route"] == IN_PROCESS:
            line |= _in_process(trials, case)
        else:
            line |= _NOT_JUDGED._asdict()
        lines.append(line)
    for (_, line), verdict in zip(served, validated([case for case, _ in served]), strict=True):
        line |= verdict._asdict()
    return lines


def _cases(trials, faults, selection):
    def is_selected(precision):
        return precision in selection.precisions or not selection.precisions

    if RIGHT in selection.kinds or not selection.kinds:
        conversions = right_conversions(trials.task, trials.random("conversions"))
        yield from (trials.right(conversion) for conversion in conversions if is_selected(conversion.precision))
    for precision in filter(is_selected, PRECISIONS):
        if trials.task.is_slow and not selection.kinds:
            yield from trials.in_rotation(faults, precision)
            continue
        for kind in (kind for kind in faults if kind in selection.kinds or not selection.kinds):
            yield from trials.faulty(kind, faults[kind], precision)


def _route(task, case, selection):
    """Only `validate` generates samples, so a build without any has no other route."""
    if case.group == "harmless" and not selection.judges_harmless:
        return None
    if not case.conversion.has_samples:
        return VALIDATE if selection.validates else None
    is_drawn = _is_drawn(task, case, VALIDATE, one_in=16 if task.is_large else 7)
    return VALIDATE if selection.validates and is_drawn else IN_PROCESS


def _in_process(trials, case):
    """Judges the case, and some cases once more under other names. A large model gets only one renamed build."""
    answer = case.answerer()
    found = judged(case.repository, answer)._asdict()
    is_plain_int8 = (case.conversion.precision, case.conversion.title) == ("int8", "max")
    if is_plain_int8 if trials.task.is_large else _is_drawn(trials.task, case, "renamed", one_in=8):
        renamed, names = trials.renamed
        back = {new: old for old, new in names.items()}
        repository = renamed.repository(case.conversion)
        found["renamed"] = judged(repository, lambda feed: with_names(names, answer(with_names(back, feed)))).status
    return found


def _is_drawn(task, case, purpose, one_in):
    """The draw depends on the case alone, so that no selection changes it."""
    return int(digest(task.name, case.conversion.precision, case.kind, case.level, purpose), 16) % one_in == 0
