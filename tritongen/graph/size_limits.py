"""Names the axes that a model declares dynamic, though it runs at only some of their sizes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tritongen.findings import Finding, Severity, listed
from tritongen.graph.axes import Axes, Sizes, Spans
from tritongen.graph.search import Search
from tritongen.graph.size_survey import SizeRange, SizeSurvey
from tritongen.records.interface import SizeLimit

_LONGEST = 5120
"""Attention's memory grows with the square of the length. PyTorch's usual position table has 5,000 rows."""
_MOST_WORK = 1 << 38
"""Weights times length, for one trial: some seconds on a CPU."""
_MOST_SURVEYED_ALONE = 4
_MOST_PARTNERS = 6
_REEXPORT = "If it should take other sizes, export it again without a size baked into that node."


@dataclass(frozen=True)
class LimitedAxes:
    names: list[str]
    sizes: SizeRange
    failure: str
    """A size that fails, and why."""


def limited_axes(search: Search, base: Sizes, names: Sequence[str]) -> list[LimitedAxes]:
    """Find the limited axes. Those of one size are first tried together, since a file may name one length twice."""
    groups: dict[int, list[str]] = defaultdict(list)
    for name in names:
        if name not in search.dictated:
            groups[base[name]].append(name)
    limits = [limited for group in groups.values() for limited in _survey_group(search, base, group)]
    limits += [limited for name in names if name in search.dictated for limited in _check_dictated(search, base, name)]
    merged: dict[SizeRange, LimitedAxes] = {}
    for limited in limits:
        if limited.sizes.is_one_size and any(_changes_with_others(search, base, name) for name in limited.names):
            continue
        first = merged.setdefault(limited.sizes, replace(limited, names=[]))
        first.names.extend(limited.names)
    return list(merged.values())


def _survey_group(search: Search, base: Sizes, group: list[str]) -> list[LimitedAxes]:
    together = _survey(search, base, group)
    if not together or not 1 < len(group) <= _MOST_SURVEYED_ALONE:
        return together
    alone = [limited for name in group for limited in _survey(search, base, [name])]
    tied = [limited.names[0] for limited in alone if limited.sizes.is_one_size]
    if tied == group:
        return together
    untied = [limited for limited in alone if not limited.sizes.is_one_size]
    return untied + (_survey(search, base, tied) if tied else [])


def _survey(search: Search, base: Sizes, names: list[str]) -> list[LimitedAxes]:
    longest = min(_LONGEST, _MOST_WORK // max(1, search.hints.weight_count()))
    tables = [rows for rows in search.hints.position_tables() if rows <= longest]
    survey = SizeSurvey(search, base, names, tables, longest)
    sizes = survey.find_range()
    if sizes.is_any_size or not any(survey.errors.values()):
        return []
    return [LimitedAxes(names, sizes, _failure(survey.first_failure, survey.errors[survey.first_failure]))]


def _check_dictated(search: Search, base: Sizes, name: str) -> list[LimitedAxes]:
    """Confirm with one trial the size that a weight gives this axis."""
    size = base[name]
    larger = base | {name: size + 1}
    error = search.size_error(larger) if search.is_affordable(larger, base) else None
    return [LimitedAxes([name], SizeRange(size, size), _failure(size + 1, error))] if error else []


def _failure(size: int, error: str | None) -> str:
    return f"At {size} it fails in {error}"


def _changes_with_others(search: Search, base: Sizes, name: str) -> bool:
    """An axis may follow others without the file saying so, as a mask covers both the old and the new tokens."""
    if name in search.dictated:
        return False
    others = [other for other in base if other != name and other not in search.dictated]
    inner = [other for other in others if other not in search.axes.leading]
    nearest = sorted(others, key=lambda other: base[other] != base[name])[:_MOST_PARTNERS]
    partners = [
        others,
        inner,
        *([other] for other in nearest),
        *([n for n in inner if n != other] for other in nearest),
    ]
    for names in dict.fromkeys((name, *partner) for partner in partners if partner):
        for sizes in ({n: base[n] + 1 for n in names}, {n: 2 * base[n] for n in names}):
            if search.is_affordable(base | sizes, base) and not search.size_error(base | sizes):
                return True
    return False


def size_limit(axes: Axes, limited: LimitedAxes, given: Sequence[Spans], *, is_pinned: bool) -> SizeLimit:
    """Describe a limit. `given` holds the ranges that the user stated."""
    sizes, places = limited.sizes, tuple(_places(axes, limited.names))
    message = f"The model declares {_places_text(places)} dynamic, but runs {_sizes_text(sizes)}. {limited.failure}"
    if not sizes.is_one_size:
        spans = [spans.get(name) for spans in given for name in limited.names]
        is_known = all(span and (sizes.step == 1 or span.min == span.max) for span in spans)
        is_only_a_minimum = sizes.step == 1 and sizes.most is None
        severity: Severity = "info" if is_known or is_only_a_minimum else "warning"
        remedy = "Triton cannot refuse the other sizes in advance, so clients must pad or crop to one that runs."
        return SizeLimit(places=places, finding=Finding("sizes-limited", severity, axes.subject, message, remedy))
    if is_pinned:
        remedy = f"{_REEXPORT} Until then, the config fixes that size."
    else:
        remedy = f"{_REEXPORT} To serve only that size, give it with {axes.example(places[0][0])}."
    finding = Finding("one-size-only", "warning", axes.subject, message, remedy)
    return SizeLimit(places=places, only_size=sizes.least, finding=finding)


def pinned_limit(axes: Axes, name: str, size: int) -> SizeLimit:
    places = tuple(_places(axes, [name]))
    message = f"The model declares {_places_text(places)} dynamic, but runs as declared only at the size {size}."
    return SizeLimit(places=places, only_size=size, finding=Finding("one-size-only", "warning", axes.subject, message))


def _places_text(places: Sequence[tuple[str, int]]) -> str:
    return listed([f"axis {axis} of '{name}'" for name, axis in places], 4)


def _places(axes: Axes, names: Sequence[str]) -> Iterator[tuple[str, int]]:
    for tensor in axes.inputs:
        yield from ((tensor.name, axis) for axis, dim in enumerate(tensor.dims or ()) if dim in names)


def _sizes_text(sizes: SizeRange) -> str:
    if sizes.is_one_size:
        return f"only at the size {sizes.least}"
    if sizes.step is None:
        return "at only some sizes"
    ends = f" from {sizes.least}" if sizes.least > sizes.step else ""
    ends += f" up to {sizes.most}" if sizes.most else ""
    if sizes.step == 1:
        return f"only at sizes{ends}"
    if sizes.least % sizes.step:
        return f"at sizes such as {sizes.least} and {sizes.least + sizes.step}, {sizes.step} apart{ends}"
    return f"at multiples of {sizes.step}{ends}, and not at every size"
