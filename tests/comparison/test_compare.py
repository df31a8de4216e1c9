import pytest
from records import ensemble_over_plans, record, saved
from support import ROOT, cli_json, codes

import tritongen
from tritongen.records.results import Speedup
from tritongen.reports.tables import cell_text
from tritongen.verdict.decision import verdict_of


def compare(tmp_path, *records, **options):
    return tritongen.compare(saved(tmp_path / "r", *records), **options)


def failed(results):
    return [cell.key for cell in results.comparison.cells if cell.status == "failed"]


@pytest.mark.server
def test_the_published_turing_scores():
    status, found = cli_json("compare", ROOT / "examples/turing/published.json")
    cells = [cell for cell in found["comparison"]["cells"] if cell["status"] != "passed"]
    assert [(c["model"], c["precision"], c["arch"], c["fallback"]) for c in cells] == [
        ("lite", "int8", "sm75", None),
        ("pro", "int8", "sm75", "arch_precision: {sm75: fp16}"),
    ]
    assert (status, [finding["code"] for finding in found["findings"]]) == (1, ["gpu-outlier"] * 2)
    assert "did not measure" in found["parts"][0]["note"]


@pytest.mark.parametrize(
    ("change", "expected", "status"),
    [
        ({}, [], 0),
        ({"score": 0.89, "throughput": 970, "load": 2.9, "memory": 1150}, [], 0),
        ({"score": 0.99, "throughput": 2000}, [], 0),
        ({"built": False}, ["build-regressed"], 1),
        ({"datatype": "INT64"}, ["interface-regressed"], 1),
        ({"score": 0.88}, ["accuracy-regressed"], 1),
        ({"status": "failed"}, ["accuracy-regressed"], 1),
        ({"throughput": 850}, ["speed-regressed"], 1),
        ({"throughput": 850, "spread": 0.2}, ["speed-inconclusive"], 0),
        ({"load": 9}, ["load-regressed"], 0),
        ({"memory": 2000}, ["memory-regressed"], 0),
        ({"score": 0.1, "throughput": 1, "samples": "other"}, ["not-comparable"] * 2, 0),
        ({"throughput": 1, "concurrency": 1}, ["not-comparable"], 0),
        ({"throughput": 1, "load": 90, "server": "embedded"}, ["not-comparable"], 0),
    ],
)
def test_changes_against_the_oldest_release(change, expected, status, tmp_path):
    results = compare(tmp_path, record(**change), record(triton="24.04"), strict=False)
    assert (results.comparison.baseline, codes(results), results.exit_code) == ("24.04", expected, status)
    assert failed(results) == [("m", "int8", "L4", "25.06")] * status
    is_open = bool({"not-comparable", "speed-inconclusive"} & set(expected))
    assert tritongen.compare(tmp_path / "r").exit_code == (4 if is_open else status)


def test_the_cpus_of_different_hosts_are_not_raced(tmp_path):
    results = compare(tmp_path, record("cpu", "24.04"), record("cpu", throughput=10, host="other"))
    assert codes(results, "warning") == ["not-comparable"]


def test_gpus_of_one_architecture_are_kept_apart(tmp_path):
    results = compare(tmp_path, record("A10", score=0.95), record("A2", score=0.6), record("T4", score=0.95))
    assert failed(results) == [("m", "int8", "A2", "25.06")]


def test_two_bad_gpus_do_not_hide_each_other(tmp_path):
    scores = {"A10": 0.95, "A2": 0.6, "T4": 0.62, "L4": 0.95}
    results = compare(tmp_path, *(record(device, score=score) for device, score in scores.items()))
    assert {key[2] for key in failed(results)} == {"A2", "T4"}


def test_missing_cells_are_not_run(tmp_path):
    results = compare(tmp_path, record("T4", "24.04"), record("L4", "24.04"), record("L4"))
    assert [cell.key for cell in results.comparison.cells if cell.status == "not run"] == [("m", "int8", "T4", "25.06")]
    assert (results.exit_code, tritongen.compare(tmp_path / "r", strict=False).exit_code) == (4, 0)


def test_the_fallback_is_the_fastest_precision_that_passed_there(tmp_path):
    others = [
        record("T4", precision="fp32"),
        record("T4", precision="fp16"),
        record("T4", precision="bf16", built=False),
    ]
    results = compare(tmp_path, record("T4", status="failed"), record("L4", precision="fp8"), *others)
    assert {cell.precision: cell.fallback for cell in results.comparison.cells if cell.fallback}[
        "int8"
    ] == "arch_precision: {sm75: fp16}"


def test_what_an_upgrade_mends_does_not_fail_it(tmp_path):
    results = compare(tmp_path, record(triton="24.04", built=False), record())
    assert (results.exit_code, codes(results, "warning")) == (0, ["cell-failed"])
    assert tritongen.compare(tmp_path / "r", baseline="25.06").exit_code == 1


def test_one_release_before_and_after(tmp_path):
    folders = [
        saved(tmp_path / str(n), results)
        for n, results in enumerate([record("T4"), record(), record("T4"), record(score=0.885)])
    ]
    assert tritongen.compare(folders[:2]).comparison.releases == ("25.06",)
    assert failed(tritongen.compare(folders)) == [("m", "int8", "L4", "25.06 #2")]


def test_the_newest_record_in_a_folder_holds_and_a_comparison_can_be_read_again(tmp_path):
    old, new = record(status="failed"), record()
    first = compare(tmp_path, new, old, output=tmp_path / "r/all.json")
    assert first.passed
    assert tritongen.compare(tmp_path / "r").comparison == first.comparison


@pytest.mark.server
@pytest.mark.parametrize("content", [None, "{", '{"schema": 1, "command": "lint"}', '{"schema": 99}'])
def test_unusable_records(content, tmp_path):
    if content:
        (tmp_path / "x.json").write_text(content)
    status, found = cli_json("compare", tmp_path)
    assert (status, bool(found["findings"][0]["remedy"])) == (2, True)


@pytest.mark.server
@pytest.mark.parametrize(
    ("change", "headline"),
    [({}, "Passed"), ({"throughput": 850, "spread": 0.2}, "Inconclusive"), ({"samples": "other"}, "Inconclusive")],
)
def test_what_is_not_proven_is_not_headed_passed(change, headline, tmp_path):
    compare(tmp_path, record(triton="24.04"), record(**change), output=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert (f"<h1>{headline}</h1>" in page, 'class="ok"' in page) == (True, headline == "Passed")


def test_a_missing_model_is_not_passed(tmp_path):
    before = saved(tmp_path / "before", record(model="a"), record(model="b"))
    results = tritongen.compare([before, saved(tmp_path / "after", record(model="a"))])
    assert (verdict_of(results).headline, codes(results, "warning")) == ("Inconclusive", ["cell-missing"])


def test_speed_on_the_embedded_cpu_server_condemns_no_release(tmp_path):
    old, slower = (record("cpu", "24.04", server="embedded", throughput=speed) for speed in (1000, 500))
    results = compare(tmp_path, old, record("cpu", "25.06", server="embedded", throughput=500))
    assert (verdict_of(results).headline, codes(results, "warning")) == ("Inconclusive", ["speed-inconclusive"])
    assert not tritongen.compare([saved(tmp_path / "before", old), saved(tmp_path / "after", slower)]).passed


def test_a_cell_shows_the_figure_that_it_was_judged_by(tmp_path):
    limits = {"min_speedup": 0.95, "concurrency": 8, "pairs": 8, "baseline_release": "24.04"}
    race = Speedup(model="m_int8", baseline="m_int8", status="failed", ratio=0.7, interval=(0.65, 0.75), **limits)
    results = compare(
        tmp_path, record(triton="24.04", throughput=461), record(throughput=708).updated(speedups=(race,))
    )
    assert cell_text(results.comparison.cells[1]) == "failed: 0.70x the speed"


@pytest.mark.server
@pytest.mark.parametrize(("triton", "release"), [(None, "RTX 1.7"), ("25.06", "25.06")])
@pytest.mark.parametrize(("device", "devices"), [(None, ("sm86", "sm89")), ("L4", ("sm86", "L4"))])
def test_an_ensemble_stands_on_the_gpus_and_the_release_of_its_plans(device, devices, triton, release, tmp_path):
    matrix = compare(tmp_path, ensemble_over_plans(device, triton=triton)).comparison
    assert (matrix.devices, matrix.releases, matrix.baseline) == (devices, (release,), None)
    assert {(cell.model, cell.precision) for cell in matrix.cells} == {("net", "fp16"), ("reader", "ensemble")}
    assert [cell.status for cell in matrix.cells] == ["not run", "passed" if device else "not run"] * 2


@pytest.mark.server
def test_an_ensemble_is_compared_across_versions_of_tensorrt(tmp_path):
    sides = [saved(tmp_path / version, ensemble_over_plans("L4", version)) for version in ("1.6", "1.7")]
    cells = tritongen.compare(sides).comparison.cells
    assert [c.release for c in cells if (c.model, c.status) == ("reader", "passed")] == ["RTX 1.6", "RTX 1.7"]
