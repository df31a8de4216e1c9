import csv
import io
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import typer
from layer_info import layer, write
from markdown_it import MarkdownIt
from records import record, saved
from support import cli

import tritongen
from tritongen.cli.app import make_app
from tritongen.cli.output import BRIEF_COMMANDS, show
from tritongen.comparison.joining import compared_records, thresholds
from tritongen.records.results import Check, ClassChange, Conversion, Gate, MetricResult, OutputScore, Speedup
from tritongen.reports import sections
from tritongen.reports.blocks import ReportTable, StatusText

NAME = '=1+1</td></svg><script>alert(1)</script><img src="x">|**b**[a](http://x.invalid)@all $x^$ ]]>&lt;\x01猫'
SHOWN = NAME.replace("\x01", "\\x01")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.addresses, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for key, value in attributes if key.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    path, profile = write(folder, "e", [layer("<b>mm", types=["Int8"]), layer("copy", "Reformat")], [3, 1])
    bad = record("T4", model=NAME, score=0.5)
    lost = ClassChange(name="<i>cat", recall=0.1, reference=0.9, samples=10)
    metric = MetricResult(
        name="top-1",
        status="failed",
        value=0.5,
        reference=0.9,
        drop=0.4,
        drop_interval=(0, 1),
        samples=9,
        classes=(lost,),
    )
    bad = bad.updated(
        validations=(bad.validations[0].updated(metrics=(metric,)),),
        explanations=tritongen.explain(path, profile=profile).explanations,
    )
    records = [bad, record("T4", "24.04", model=NAME), record("L4", "24.04", model=NAME), record("A10", model=NAME)]
    paths = {suffix: folder / f"out/report.{suffix}" for suffix in ("html", "md", "xml", "csv", "json")}
    done = cli("report", saved(folder / "records", *records), *(f"--output={path}" for path in paths.values()))
    assert done.returncode == 0, done.stderr
    return paths


@pytest.mark.server
def test_html(reports):
    page = Page(reports["html"].read_text(encoding="utf-8"))
    assert not {"script", "img", "i", "a"} & set(page.tags)
    assert all(address.startswith(("#", "data:")) for address in page.addresses)
    assert page.tags.count("svg") == 3
    order = ["Failed", SHOWN, "Matrix", "<i>cat", "Throughput and latency", "int8 75%", "<b>mm", "Provenance"]
    places = [page.text.index(text) for text in order]
    assert places == sorted(places)


def test_markdown(reports):
    page = Page(MarkdownIt("commonmark").enable("table").render(reports["md"].read_text(encoding="utf-8")))
    assert set(page.tags) == {"h2", "h3", "p", "table", "thead", "tbody", "tr", "th", "td", "ul", "li", "strong"}
    assert page.text.replace("\N{WORD JOINER}", "").count(SHOWN) == 6
    assert "@all" not in page.text


def test_junit(reports):
    (suite,) = ElementTree.parse(reports["xml"]).getroot()
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["6", "1", "2"]
    assert {case.get("classname") for case in suite} == {SHOWN}


def test_csv(reports):
    rows = list(csv.DictReader(io.StringIO(reports["csv"].read_text(encoding="utf-8"))))
    assert {row["model"] for row in rows} == {f"'{SHOWN}"}
    assert [(row["device"], row["top-1"]) for row in rows if row["status"] == "failed"] == [("T4", "0.5")]


@pytest.mark.server
def test_json_renders_to_the_same_reports(reports):
    assert json.loads(reports["json"].read_text())["exit_code"] == 1
    assert cli("report", reports["json"], "--format", "markdown").stdout == reports["md"].read_text(encoding="utf-8")


def test_an_unknown_suffix_is_refused_before_anything_is_written(reports, tmp_path):
    done = cli("report", reports["json"], "-o", tmp_path / "a.md", "-o", tmp_path / "b.pdf")
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])


@pytest.mark.server
@pytest.mark.parametrize("width", [1280, 360])
def test_in_chromium(width, reports, tmp_path):
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    # In a frame, since a window cannot be that narrow, and so that the script is not the report's.
    measure = """const d = this.contentDocument, box = s => d.querySelector(s).getBoundingClientRect();
        document.title = [d.documentElement.scrollWidth - d.documentElement.clientWidth,
        box('h1').top, box('svg').width,
        this.contentWindow.performance.getEntriesByType('resource').length,
        getComputedStyle(d.querySelector('td.failed')).backgroundColor].join(';')"""
    shutil.copy(reports["html"], tmp_path)
    (tmp_path / "frame.html").write_text(f'<iframe src="report.html" width="{width}" onload="{measure}"></iframe>')
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    command.append("--host-resolver-rules=MAP * ~NOTFOUND")
    done = subprocess.run([*command, (tmp_path / "frame.html").as_uri()], capture_output=True, text=True, timeout=120)
    if "sandbox" in done.stderr.lower() and done.returncode:
        pytest.skip("chromium's sandbox does not start here")
    overflow, top, drawing, fetched, colour = re.search("<title>(.*?)</title>", done.stdout)[1].split(";")
    assert (overflow, fetched, colour) == ("0", "0", "rgb(180, 35, 24)")
    assert float(top) < 60
    assert 250 < float(drawing) < width


def full_run(status="passed", **options):
    """A run with something in every table, in which the check 'largest shape' has this status."""
    results = record(status=status, **options)
    logits = OutputScore(output="logits", passed=True, kind="classes", kind_reason="it has labels")
    checks = (
        Check(name="grpc", status="passed", samples=64, outputs=(logits,)),
        Check(name="largest shape", status=status),
    )
    limits = {"min_speedup": 0.95, "concurrency": 8, "pairs": 8}
    return results.updated(
        exit_code=int(status == "failed"),
        validations=(results.validations[0].updated(checks=checks),),
        conversions=(Conversion(model="m_int8", precision="int8", nodes=9, quantized_share=0.87),),
        speedups=(
            Speedup(model="m_int8", baseline="m_fp16", status="passed", ratio=1.5, interval=(1.4, 1.6), **limits),
        ),
    )


DETAILS = ["largest shape", "it has labels", "built", "87%", "1.500 (1.400 to 1.600)"]
"""One value each from the checks, the outputs, the builds, the conversions and the speed-ups."""


@pytest.fixture
def shown(capsys):
    def stdout(results, format="text", **options):
        show(results, format, **options)
        return capsys.readouterr().out

    return stdout


def test_the_terminal_leads_with_the_verdict_and_gives_a_passed_model_one_line(shown):
    lines = shown(full_run()).splitlines()
    (line,) = [line for line in lines if "m_int8" in line]
    assert lines[0] == "Passed."
    assert all(
        figure in line for figure in ("passed", "L4", "2 checks passed", "top-1 0.9000", "1,000 samples/s", "1.50x")
    )
    assert not any(detail in line for detail in DETAILS for line in lines)


@pytest.mark.parametrize("status", ["failed", "inconclusive"])
@pytest.mark.parametrize("format", ["text", "markdown"])
def test_a_brief_report_has_the_detail_of_what_did_not_pass(status, format, shown):
    text = shown(full_run(status), format)
    assert status.title() in text.splitlines()[0]
    assert ("largest shape" in text, "grpc" in text) == (True, False)


@pytest.mark.parametrize(
    ("statuses", "text"),
    [
        (["inconclusive"] * 8, "8 checks inconclusive"),
        (["failed", "passed", "passed"], "2 checks passed, 1 failed"),
        (["passed"], "1 check passed"),
    ],
)
def test_checks_are_counted_by_their_status(statuses, text, shown):
    results = full_run()
    checks = tuple(Check(name="grpc", status=status) for status in statuses)
    assert text in shown(results.updated(validations=(results.validations[0].updated(checks=checks),)), "markdown")


@pytest.mark.parametrize("pipeline", [None, "feature-extraction"])
def test_the_samples_of_a_service_are_not_taken_for_the_users(pipeline, shown):
    results = full_run()
    validation = results.validations[0].updated(sample_origin="real", pipeline=pipeline)
    headline = shown(results.updated(validations=(validation,))).splitlines()[0]
    assert ("that tritongen ships" in headline) == bool(pipeline)


@pytest.mark.parametrize("words", [None, ["--help"]])
def test_help_lists_each_command_once_under_its_job(words, capsys):
    make_app(words)(["--help"], standalone_mode=False)
    text = capsys.readouterr().out
    assert sorted(re.findall(r"^  ([a-z]+)  ", text, re.MULTILINE)) == sorted(
        typer.main.get_command(make_app()).commands
    )
    assert re.search(r"Start here:\n  run ", text) and re.search(r"Publish and deploy:\n  publish ", text)


def test_a_model_that_misses_a_gate_is_not_shown_as_passed(shown):
    results = full_run()
    gate = Gate.of(results.measurements[0], "speed", "failed", "Too slow.")
    assert re.search(r"m_int8 +failed", shown(results.updated(gates=(gate,), exit_code=1)))


def test_a_dry_run_shows_its_commands(shown):
    results = record(built=False)
    build = results.builds[0].updated(status="to build", command="trtexec --int8")
    assert "b: trtexec --int8" in shown(results.updated(command="build", builds=(build,)))


@pytest.mark.server
def test_full_reports_have_every_detail(shown):
    results = full_run()
    upgrade = compared_records([[full_run(triton="24.04"), results]], None, thresholds(None, None))
    texts = [shown(results, verbose=True), shown(results.updated(command="merge")), shown(results, "html")]
    for text in (*texts, shown(upgrade, verbose=True), shown(upgrade, "html")):
        assert [detail for detail in DETAILS if detail not in text] == []


def test_only_commands_with_the_verbose_flag_are_brief():
    commands = typer.main.get_command(make_app()).commands
    assert {name for name in commands if any("--verbose" in p.opts for p in commands[name].params)} == BRIEF_COMMANDS


@pytest.mark.parametrize("format", ["text", "markdown", "html"])
def test_a_new_section_reaches_every_format(format, shown, monkeypatch):
    def power(results):
        yield ReportTable("", ["Host", "Status"], [(f"{results.host}-psu", StatusText("inconclusive"))])

    monkeypatch.setattr(sections, "SECTIONS", [*sections.SECTIONS, sections.Section("Power draw", power)])
    text = shown(record(), format)
    assert text.index("Power draw") < text.index("h-psu")
