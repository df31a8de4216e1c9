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
from markdown_it import MarkdownIt
from records import record, saved
from support import cli
from test_explain import layer, write

import tritongen
from tritongen.records.results import ClassChange, MetricResult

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
        validations=(bad.validations[0].model_copy(update={"metrics": (metric,)}),),
        explanations=tritongen.explain(path, profile=profile).explanations,
    )
    records = [bad, record("T4", "24.04", model=NAME), record("L4", "24.04", model=NAME), record("A10", model=NAME)]
    paths = {suffix: folder / f"out/report.{suffix}" for suffix in ("html", "md", "xml", "csv", "json")}
    done = cli("report", saved(folder / "records", *records), *(f"--output={path}" for path in paths.values()))
    assert done.returncode == 0, done.stderr
    return paths


def test_html(reports):
    page = Page(reports["html"].read_text(encoding="utf-8"))
    assert not {"script", "img", "i", "a"} & set(page.tags)
    assert all(address.startswith(("#", "data:")) for address in page.addresses)
    assert page.tags.count("svg") == 3
    order = ["Failed", SHOWN, "Matrix", "Throughput and latency", "<i>cat", "int8 75%", "<b>mm", "Provenance"]
    places = [page.text.index(text) for text in order]
    assert places == sorted(places)


def test_markdown(reports):
    page = Page(MarkdownIt("commonmark").enable("table").render(reports["md"].read_text(encoding="utf-8")))
    assert set(page.tags) == {"h2", "p", "table", "thead", "tbody", "tr", "th", "td", "ul", "li", "strong"}
    assert page.text.replace("\N{WORD JOINER}", "").count(SHOWN) == 5
    assert "@all" not in page.text


def test_junit(reports):
    (suite,) = ElementTree.parse(reports["xml"]).getroot()
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["6", "1", "2"]
    assert {case.get("classname") for case in suite} == {SHOWN}


def test_csv(reports):
    rows = list(csv.DictReader(io.StringIO(reports["csv"].read_text(encoding="utf-8"))))
    assert {row["model"] for row in rows} == {f"'{SHOWN}"}
    assert [(row["device"], row["top-1"]) for row in rows if row["status"] == "failed"] == [("T4", "0.5")]


def test_json_renders_to_the_same_reports(reports):
    assert json.loads(reports["json"].read_text())["exit_code"] == 1
    assert cli("report", reports["json"], "--format", "markdown").stdout == reports["md"].read_text(encoding="utf-8")


def test_an_unknown_suffix_is_refused_before_anything_is_written(reports, tmp_path):
    done = cli("report", reports["json"], "-o", tmp_path / "a.md", "-o", tmp_path / "b.pdf")
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])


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
