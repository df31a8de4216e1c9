"""The manual against the product. Commands in `console` blocks are run; those in any other block are only parsed.

A block marked `title=PATH` is a file that the reader saves, so it is written before the commands that follow it run.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote, urlsplit

import jsonschema
import pytest
import typer
from markdown_it import MarkdownIt
from ruamel.yaml import YAML
from support import ROOT

from tritongen.cli.app import make_app
from tritongen.errors import BadInput
from tritongen.spec.load import read_spec
from tritongen.spec.matrix import expand
from tritongen.spec.schema import Settings

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("examples/**/README.md"))]
# At the start of a line, of a CI step or of a part of a pipeline, after any variables.
COMMAND = re.compile(r"(?:^\s*(?:- )?(?:(?:run|script): )?|[|&;(]\s*)(?:\w+=\S* +)*(?:\S*/)?tritongen +(?=[a-z-])")


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page, language=None):
    fences = (token for token in tokens(page) if token.type == "fence")
    return [block for block in fences if language in (None, block.info.partition(" ")[0])]


def lines(block):
    """In a console block, what is not typed at the prompt is output."""
    joined = block.content.replace("\\\n", " ").splitlines()
    return [line[2:] for line in joined if line.startswith("$ ")] if block.info == "console" else joined


def commands(page):
    for line in (line for block in blocks(page) for line in lines(block) if not line.lstrip().startswith("#")):
        line = re.sub(r"\$\{\{.*?\}\}", "VALUE", line)
        for start in COMMAND.finditer(line):
            words = shlex.shlex(re.sub(r" \d>", " >", line[start.end() :]), posix=True, punctuation_chars=True)
            words.whitespace_split = True
            yield list(takewhile(lambda word: not re.fullmatch(r"[|&;<>()]+", word), words))


def specs(page):
    texts = [block.content for block in blocks(page, "yaml")]
    return [text for text in texts if re.search(r"^(existing_)?models:", text, re.MULTILINE)]


def links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    return [link.attrs.get("href") or link.attrs["src"] for link in inline if link.type in ("link_open", "image")]


def anchors(page):
    found = tokens(page)
    titles = [found[index + 1].content for index, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def pages_with(content, pages=PAGES):
    return pytest.mark.parametrize(
        "page", [page for page in pages if list(content(page))], ids=lambda page: str(page.relative_to(ROOT))
    )


def parse(arguments):
    root = typer.main.get_command(make_app())
    name, *rest = arguments
    with suppress(typer.Exit):  # --help and --version
        if name.startswith("-"):
            root.make_context("tritongen", list(arguments))
        else:
            assert name in root.commands, f"tritongen has no command '{name}'"
            root.commands[name].make_context(name, rest)


@cache
def schema_validator():
    schema = json.loads((ROOT / "docs/spec.schema.json").read_text())
    validator = jsonschema.validators.validator_for(schema)
    validator.check_schema(schema)
    return validator(schema)


def check_schema(text):
    schema_validator().validate(YAML(typ="safe").load(text))


def check_spec(text, folder):
    (folder / "tritongen.yaml").write_text(text, encoding="utf-8")
    expand(read_spec(folder / "tritongen.yaml"), Settings())


@pytest.mark.server
def test_generated_files_are_current(tmp_path):
    subprocess.run([sys.executable, ROOT / "docs/generate.py", tmp_path], check=True)
    written = [path.relative_to(tmp_path) for path in tmp_path.rglob("*.*")]
    assert Path("reference/spec.md") in written
    for name in written:
        assert (ROOT / "docs" / name).read_bytes() == (tmp_path / name).read_bytes(), "Run `python docs/generate.py`."


@pages_with(links, [*PAGES, ROOT / "CHANGELOG.md"])
def test_links_resolve(page):
    broken = []
    for link in (link for link in map(urlsplit, links(page)) if not link.scheme):
        target = page.parent / unquote(link.path) if link.path else page
        if not target.exists() or (link.fragment and target.suffix == ".md" and link.fragment not in anchors(target)):
            broken.append(link.geturl())
    assert not broken


@pytest.mark.server
@pages_with(commands)
def test_commands_parse(page):
    for arguments in commands(page):
        print("tritongen", shlex.join(arguments))
        parse(arguments)


def test_wrong_commands_are_found_wherever_they_stand(tmp_path):
    steps = ["- run: tritongen lint a --fast > b", "cd a && X=1 bin/tritongen lint \\\n  --fix | cat", "tritongen go"]
    (tmp_path / "page.md").write_text("".join(f"```yaml\n{step}\n```\n" for step in steps))
    found = list(commands(tmp_path / "page.md"))
    assert found == [["lint", "a", "--fast"], ["lint", "--fix"], ["go"]]
    for arguments in found:
        with pytest.raises((typer.TyperException, AssertionError)):
            parse(arguments)


def typed_lines(page, folder):
    """Saves each titled block in `folder` when the page gets to it."""
    for block in blocks(page):
        if title := re.search(r" title=(\S+)", block.info):
            (folder / title[1]).write_text(block.content, encoding="utf-8")
        elif block.info == "console":
            yield from lines(block)


@pytest.mark.server
@pages_with(lambda page: blocks(page, "console"))
def test_console_commands_run(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    variables = os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""}
    for line in typed_lines(page, tmp_path):
        expected = re.search(r"# exit (\d+)\s*$", line)
        shell = ["bash", "-o", "pipefail", "-c", line]
        done = subprocess.run(shell, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=600)
        report = f"{line}\n{done.stdout}{done.stderr}"
        assert done.returncode == (int(expected[1]) if expected else 0), report
        assert "Traceback" not in done.stderr, report


@pytest.mark.server
@pages_with(specs)
def test_specs_are_valid(page, tmp_path):
    for text in specs(page):
        check_spec(text, tmp_path)
        check_schema(text)


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/**/tritongen.yaml")), ids=lambda path: path.parent.name)
def test_the_json_schema_accepts_the_examples(path):
    check_schema(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "setting",
    [
        "precision: FP16",
        "precision: fp16, Int8",
        "arch: 8.9",
        "arch: [L4, 8.6]",
        "triton: 25.10",
        "concurrency: 4",
        "backend: TensorRT_RTX",
        "shapes:",
        "shapes: {a: [1, 3], b: {min: 1x1, opt: 2x2, max: [4, 4]}}",
        "config: 'version_policy { all {} }'",
    ],
)
def test_the_json_schema_is_as_lenient_as_the_reader(setting, tmp_path):
    text = f"{setting}\nmodels: {{m: {{source: m.onnx}}}}\n"
    check_spec(text, tmp_path)
    check_schema(text)


@pytest.mark.parametrize("setting", ["precision: fp17", "precison: fp16", "bench: {rate: 5}", "concurrency: many"])
def test_the_json_schema_refuses_what_the_reader_does(setting, tmp_path):
    text = f"{setting}\nmodels: {{m: {{source: m.onnx}}}}\n"
    with pytest.raises(BadInput):
        check_spec(text, tmp_path)
    with pytest.raises(jsonschema.ValidationError):
        check_schema(text)
