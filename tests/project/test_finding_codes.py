"""The registry of finding codes against the source that reports them."""

import ast
import re
import typing
from functools import cache

import pytest
from support import ROOT

from tritongen.finding_codes import CODES, GROUPS
from tritongen.linting.rules import RULES
from tritongen.records.comparison import Aspect

REPORTERS = {"Finding", "TritongenError", "BadInput", "Failed", "Unavailable", "RequestFailed"}
HYPHENATED = re.compile(r"[a-z][a-z0-9]*(-[a-z0-9]+)+")
# Codes also reach a reporter through helpers and tables, so every hyphenated literal counts as one, except these.
NOT_CODES = re.compile(
    r"utf-.*|content-type|cuda-bindings|gpu-runtime|nvidia-container-runtime-hook|site-packages|system-out"
    r"|version-compatible|top-1|.*-classification|question-answering"
)


def text_of(node):
    """A string literal, or an f-string with `{}` for each value."""
    if isinstance(node, ast.JoinedStr):
        return "".join(text_of(part) or "{}" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def choices(node):
    if isinstance(node, ast.IfExp):
        return choices(node.body) | choices(node.orelse)
    return {text_of(node)} - {None}


def first_arguments(tree, functions):
    found = set()
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        if ast.unparse(call.func).rpartition(".")[2] in functions:
            for argument in [*call.args[:1], *(keyword.value for keyword in call.keywords if keyword.arg == "code")]:
                found |= choices(argument)
    return found


def doctors_parts(tree):
    tables = [node.iter for node in ast.walk(tree) if isinstance(node, ast.For) and isinstance(node.iter, ast.Tuple)]
    rows = [row for table in tables for row in table.elts if isinstance(row, ast.Tuple)]
    return first_arguments(tree, {"_part"}) | {text_of(row.elts[0]) for row in rows}


# For each code that is put together at run time, what fills it in, given the module that does so.
FILLERS = {
    "known-{}": lambda tree: first_arguments(tree, {"note"}),
    "no-{}": doctors_parts,
    "{}-regressed": lambda tree: set(typing.get_args(Aspect)) - {"outlier", "answers"},
    "{}-inconclusive": lambda tree: {"answers", "accuracy", "speed"},
}


def codes_in(source):
    """A template that `FILLERS` lacks is returned as it is, and so shows up as an unregistered code."""
    tree = ast.parse(source)
    compared = {inner for node in ast.walk(tree) if isinstance(node, ast.Compare) for inner in ast.walk(node)}
    texts = {text_of(node) for node in ast.walk(tree) if node not in compared} - {None}
    found = {text for text in texts if HYPHENATED.fullmatch(text) and not NOT_CODES.fullmatch(text)}
    found |= first_arguments(tree, REPORTERS)
    for template in texts & FILLERS.keys():
        fillers = FILLERS[template](tree)
        found = found - fillers - {template} | {template.format(filler) for filler in fillers}
    return found


@cache
def used():
    registries = {ROOT / "tritongen/finding_codes.py", ROOT / "tritongen/linting/rules.py"}
    files = set(ROOT.glob("tritongen/**/*.py")) - registries
    return {code: str(file.relative_to(ROOT)) for file in files for code in codes_in(file.read_text(encoding="utf-8"))}


@pytest.mark.server
def test_every_code_in_the_source_is_registered():
    unknown = {code: file for code, file in used().items() if code not in CODES and code not in RULES}
    assert unknown == {}, "Add each to tritongen/finding_codes.py, or to NOT_CODES if it is no code."


def test_every_registered_code_is_in_the_source():
    assert CODES.keys() - used().keys() == set()


def test_a_code_is_registered_once_with_a_sentence():
    assert sum(map(len, GROUPS.values())) == len(CODES)
    assert not CODES.keys() & RULES.keys()
    assert [code for code, meaning in CODES.items() if not meaning.endswith(".")] == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('raise tritongen.Failed("broken", name, "It broke.")', {"broken"}),
        ('Finding(code="one" if ready else "other", severity="info")', {"one", "other"}),
        ('refuse(name, "through-helper")', {"through-helper"}),
        ('BadInput(f"bad-{kind}", name, message)', {"bad-{}"}),
        ('Finding(f"known-{code}"); note("new-fact", message)', {"known-new-fact"}),
        ('finding.code in ("only-matched",); text.encode("utf-8")', set()),
    ],
)
def test_codes_are_found_however_they_are_passed(source, expected):
    assert codes_in(source) == expected
