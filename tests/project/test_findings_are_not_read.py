"""Findings are for users. No code decides anything by a finding's code or text."""

import ast

import pytest
from support import ROOT

FIELDS = {"code", "message", "remedy"}
SEARCHES = {"startswith", "endswith", "partition", "rpartition", "split", "find", "get", "search", "match", "fullmatch"}
BY_DESIGN = ("linting/",)
"""There a code names a rule, which users can ignore and other rules depend on."""


def is_field(node):
    return isinstance(node, ast.Attribute) and node.attr in FIELDS


def read_lines(source):
    """The lines on which such a field is compared, searched or used as a key, also under another name."""
    nodes = list(ast.walk(ast.parse(source)))
    assigned = (node for node in nodes if isinstance(node, ast.Assign) and is_field(node.value))
    aliases = {ast.unparse(node.targets[0]) for node in assigned if node.value.attr == "code"}
    lines = []
    for node in nodes:
        read = []
        if isinstance(node, ast.Compare):
            read = [node.left, *node.comparators]
        elif isinstance(node, ast.Subscript):
            read = [node.slice]
        elif isinstance(node, ast.Match):
            read = [node.subject]
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in SEARCHES:
            read = [node.func.value, *node.args]
        if any(is_field(part) or (isinstance(part, ast.Name) and part.id in aliases) for part in read):
            lines.append(node.lineno)
    return lines


@pytest.mark.server
def test_no_module_reads_a_finding_back():
    package = ROOT / "tritongen"
    found = {
        p.relative_to(package).as_posix(): read_lines(p.read_text(encoding="utf-8")) for p in package.rglob("*.py")
    }
    readers = {name: lines for name, lines in found.items() if lines and not name.startswith(BY_DESIGN)}
    assert readers == {}


@pytest.mark.parametrize(
    ("source", "is_read"),
    [
        ('error.finding.code == "no-node"', True),
        ('finding.code.startswith("batching-")', True),
        ("WAYS[finding.code]", True),
        ('"flag" in finding.message', True),
        ("code = error.finding.code\ncode in REFUSED", True),
        ('print(f"{finding.code}: {finding.message}")', False),
    ],
)
def test_each_way_of_reading_is_found(source, is_read):
    assert bool(read_lines(source)) == is_read
