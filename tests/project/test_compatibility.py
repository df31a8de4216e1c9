"""What was released keeps working. The files in golden/ are never regenerated: a new format gets a new folder."""

import json
import shutil
from pathlib import Path

import pytest
from support import config_of, snapshot

import tritongen
from tritongen.records.model import ModelRecord, PlanRecord

GOLDEN = sorted((Path(__file__).parents[1] / "golden").glob("v*"))
KINDS = {"model": ModelRecord, "plan": PlanRecord, "results": tritongen.Results}


@pytest.fixture(params=GOLDEN, ids=lambda path: path.name)
def golden(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "golden")


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {(path, value)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {leaf for key, inner in items for leaf in leaves(inner, (*path, key))}


def test_records_open_whole(golden):
    kinds = set()
    for path in golden.rglob("*.json"):
        stored = json.loads(path.read_text())
        assert leaves(stored) - leaves(json.loads(KINDS[stored["kind"]].load(path).to_json())) == set(), path
        kinds.add(stored["kind"])
    assert kinds == set(KINDS)


@pytest.mark.server
def test_the_spec_gives_the_same_configs(golden):
    assert tritongen.build(golden / "tritongen.yaml", golden / "again").passed
    for name in ("net_onnx", "net_rtx"):
        assert config_of(golden / "again" / name) == config_of(golden / "repository" / name)


@pytest.mark.server
def test_the_repository_lints_merges_and_validates(golden):
    assert tritongen.lint(golden / "repository").passed
    assert tritongen.merge(golden / "repository", golden / "merged").passed
    assert snapshot(golden / "merged/net_rtx/1") == snapshot(golden / "repository/net_rtx/1")
    assert tritongen.validate(golden / "repository", name="net_onnx", server="embedded").passed


@pytest.mark.server
def test_the_results_compare_and_publish(golden):
    cells = tritongen.compare(golden / "results", golden / "report.html").comparison.cells
    assert sorted(cell.status for cell in cells) == ["not run", "not run", "passed"]
    assert tritongen.publish(golden / "repository", golden / "live", results=golden / "results", name="net_onnx").passed


def test_a_later_format_is_refused_by_name(golden):
    (golden / "later.json").write_text('{"schema": 99, "command": "run"}')
    with pytest.raises(tritongen.BadInput, match="Upgrade tritongen"):
        tritongen.compare(golden / "later.json")
