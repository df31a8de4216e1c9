"""Every name that the manual shows, or showed at an earlier commit, exists in the product.

test_docs.py checks the commands and the specs in code blocks. This file checks inline code and the Python examples.
"""

import dataclasses
import inspect
import re
import tomllib
import typing
from functools import cache

import pytest
import typer
from markdown_it import MarkdownIt
from pydantic import BaseModel
from ruamel.yaml import YAML
from support import ROOT

import tritongen
from tritongen.cli.app import make_app
from tritongen.finding_codes import CODES
from tritongen.linting.rules import RULES
from tritongen.spec.schema import Spec

EARLIER = tomllib.loads((ROOT / "tests/golden/documented_names.toml").read_text())
WRITTEN_PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("examples/**/README.md"))]
    if page.name != "contributing.md" and not page.read_text(encoding="utf-8").startswith("<!-- Written by")
]
PYTHON_OBJECTS = {"tritongen": tritongen, "results": tritongen.Results, "endpoint": tritongen.Endpoint}
FILE_NAME = re.compile(r".*\.(json|yaml|md|txt|py|onnx|plan|npz|pbtxt|before-tuning)")
OTHER_NAMES = {
    "other programs": "curl pillow save_pretrained tokenizers tritonserver userns-remap nvidia class_agnostic",
    "flags": "--allow-client-shm --model-repository --fp16 --int8 --profilingVerbosity --input-data --save-inputs",
    "Triton's config": "allow_ragged_batch batch_input cc_model_filenames dims dynamic_batching graph_spec",
    "Triton's sequences": "sequence_batching sequence_end sequence_id sequence_start",
    "examples": "deploy digits_fp16 digits_full digits_int8 digits_small embed embed_query embed_tokenize sm75 sm89",
    "tensors": "past_key_values.0.key score text text_pair",
    "columns of samples": "class hypothesis premise question sentence sentence1 sentence2 target y",
    "ours, but in no schema": "finding repeated_responses responses s3 tritongen_load",
}


@cache
def flags_by_command():
    commands = typer.main.get_command(make_app()).commands
    return {
        name: {"--help", *(flag for option in command.params for flag in [*option.opts, *option.secondary_opts])}
        for name, command in commands.items()
    }


def classes_in(annotation):
    """Return the classes with fields that a type can hold, also inside a list, a mapping or a union."""
    if isinstance(annotation, type) and (issubclass(annotation, BaseModel) or dataclasses.is_dataclass(annotation)):
        return [annotation]
    return [found for inner in typing.get_args(annotation) for found in classes_in(inner)]


def choices_in(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [found for inner in typing.get_args(annotation) for found in choices_in(inner)]


@cache
def fields_of(owner):
    """Return each field's type, under the name that it has in YAML or JSON."""
    if dataclasses.is_dataclass(owner):
        return typing.get_type_hints(owner)
    owner.model_rebuild()
    return {field.alias or name: field.annotation for name, field in owner.model_fields.items()}


def classes_under(root):
    found = [root]
    for owner in found:
        for annotation in fields_of(owner).values():
            found += [inner for inner in classes_in(annotation) if inner not in found]
    return found


def has_path(owners, path):
    """Follow a path such as `models.NAME.source` or `findings[].code` from any of these classes."""
    for key in re.findall(r"\b[a-z]\w*", path):
        annotations = [fields_of(owner)[key] for owner in owners if key in fields_of(owner)]
        if not annotations:
            return False
        owners = [inner for annotation in annotations for inner in classes_in(annotation)]
    return True


def has_python_name(name):
    start, _, path = name.partition(".")
    owner = PYTHON_OBJECTS[start]
    if owner is tritongen:
        return path in tritongen.__all__
    return hasattr(owner, path) or has_path([owner], path)


def takes_keyword(function, keyword):
    parameters = inspect.signature(getattr(tritongen, function), eval_str=True).parameters
    shared = [typing.get_args(one.annotation)[0] for one in parameters.values() if one.kind is one.VAR_KEYWORD]
    return keyword in parameters or any(keyword in options.__annotations__ for options in shared)


@cache
def known_words():
    """Return the commands, the finding codes, the values of choices, and the other names."""
    owners = [*classes_under(Spec), *classes_under(tritongen.Results)]
    choices = [choice for owner in owners for field in fields_of(owner).values() for choice in choices_in(field)]
    return {*flags_by_command(), *CODES, *RULES, *choices, *" ".join(OTHER_NAMES.values()).split()}


@cache
def variables():
    sources = [path.read_text(encoding="utf-8") for path in ROOT.glob("tritongen/**/*.py")]
    return {name for source in sources for name in re.findall(r'"(TRITONGEN_\w+)"', source)}


def unknown_in_inline_code(code):
    words = code.removeprefix("tritongen ").split()
    if code.startswith("tritongen ") and words[0] not in flags_by_command():
        yield words[0]
    flags = flags_by_command().get(words[0]) or set().union(*flags_by_command().values())
    yield from set(re.findall(r"(?<![\w-])--[a-z][\w-]*", code)) - flags - known_words()
    yield from set(re.findall(r"TRITONGEN_\w+", code)) - variables()
    if FILE_NAME.fullmatch(code) or code in known_words():
        return
    if re.fullmatch(r"tritongen\.\w+", code):
        if not has_python_name(code):
            yield code
    elif re.fullmatch(r"[a-z]\w*(-\w+)+", code):
        yield code  # It has the form of a finding code, and is none.
    elif re.fullmatch(r"[a-z][\w.\[\]]*", code):
        if not has_path([*classes_under(Spec), *classes_under(tritongen.Results)], code):
            yield code
    elif re.match(r"[a-z]\w*: ", code):
        [(key, value)] = YAML(typ="safe").load(code).items()
        paths = [f"{key}.{inner}" for inner in value if inner not in known_words()] if isinstance(value, dict) else []
        yield from (path for path in [key, *paths] if not has_path(classes_under(Spec), path))


def unknown_in_python(code):
    names = re.findall(rf"\b(?:{'|'.join(PYTHON_OBJECTS)})\.[\w.\[\]]+", code)
    yield from (name for name in names if not has_python_name(name))
    for function, arguments in re.findall(r"tritongen\.(\w+)\((.*)\)", code):
        if function in tritongen.__all__:
            yield from (keyword for keyword in re.findall(r"(\w+)=", arguments) if not takes_keyword(function, keyword))


def unknown_in_json_table(text):
    """In the table of JSON paths, each key of the second column must lie under each path of the first."""
    for table in re.findall(r"^\| JSON path \|.*\n((?:\|.*\n)+)", text, re.MULTILINE):
        for row in table.splitlines():
            parents, keys = (re.findall(r"`(.+?)`", cell) for cell in row.split("|")[1:3])
            paths = [*parents, *(f"{parent}.{key}" for parent in parents for key in keys)]
            yield from (path for path in paths if not has_path([tritongen.Results], path))


def unknown_names(text):
    found = set(unknown_in_json_table(text))
    for token in MarkdownIt("commonmark").enable("table").parse(text):
        if token.type == "fence" and token.info == "python":
            found.update(unknown_in_python(token.content))
        for child in token.children or ():
            if child.type == "code_inline":
                found.update(unknown_in_inline_code(child.content))
    return found


@pytest.mark.parametrize("page", WRITTEN_PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_names_on_a_page_exist(page):
    unknown = unknown_names(page.read_text(encoding="utf-8"))
    assert unknown == set(), "Correct the page. If the name is not tritongen's own, add it to OTHER_NAMES."


@pytest.mark.parametrize(
    ("text", "wrong"),
    [
        ("`tritongen deploy`", "deploy"),
        ("`--max-drops`", "--max-drops"),
        ("`lint REPO --max-drop 0.1`", "--max-drop"),
        ("`max_drops`", "max_drops"),
        ("`builder.max_drop`", "builder.max_drop"),
        ("`quantization: {level: 2}`", "quantization.level"),
        ("`findings[].throughput`", "findings[].throughput"),
        ("| JSON path | Keys |\n|---|---|\n| `summary` | `layers`, `code` |\n", "summary.code"),
        ("`never-validated`", "never-validated"),
        ("`TRITONGEN_HOME`", "TRITONGEN_HOME"),
        ("`tritongen.Result`", "tritongen.Result"),
        ("```python\nprint(results.is_proven)\n```", "results.is_proven"),
        ("```python\ntritongen.lint(path, fix=True, quick=True)\n```", "quick"),
    ],
)
def test_a_wrong_name_is_found(text, wrong):
    assert unknown_names(text) == {wrong}


def test_the_earlier_commands_and_flags_exist():
    for command, flags in EARLIER["flags"].items():
        assert set(flags.split()) - flags_by_command()[command] == set(), command


@pytest.mark.parametrize(("section", "root"), [("spec", Spec), ("json", tritongen.Results)])
def test_the_earlier_keys_exist(section, root):
    for parents, keys in EARLIER[section].items():
        paths = [f"{parent}.{key}" for parent in parents.split() for key in keys.split()]
        assert [path for path in paths if not has_path([root], path)] == []


def test_the_earlier_codes_exist():
    assert set(EARLIER["codes"].split()) - {*CODES, *RULES} == set()


def test_the_earlier_python_names_exist():
    assert [name for name in EARLIER["python"].split() if not has_python_name(name)] == []
    assert tritongen.Failed("usage", "a subject", "A message.").finding.code == "usage"
    for function, keywords in EARLIER["keywords"].items():
        assert [keyword for keyword in keywords.split() if not takes_keyword(function, keyword)] == []
