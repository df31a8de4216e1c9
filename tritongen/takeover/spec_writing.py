"""The spec of an existing Triton repository. Its files are only read, and no model is run."""

import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf.text_format import ParseError

from tritongen import pbtxt, templating
from tritongen.errors import BadInput
from tritongen.files.text import read_text
from tritongen.findings import Finding
from tritongen.graph.source import open_source
from tritongen.repository.calls import makes_calls, named_models
from tritongen.repository.config import config_fields
from tritongen.repository.listing import StoredModel, list_models
from tritongen.repository.store import CONFIG, MAX_CONFIG_BYTES
from tritongen.spec.load import check_options
from tritongen.spec.schema import Spec
from tritongen.takeover.inherited import local_folder_digest
from tritongen.takeover.survey import Survey

_FIRST = ("name", "platform", "backend", "default_model_filename", "max_batch_size")
_RUNTIMES_DOMAINS = ("ai.onnx", "com.microsoft", "com.ms.internal", "org.pytorch.aten")


@dataclass(frozen=True)
class _Version:
    number: int
    source: str | None = None
    note: str = ""
    """Why it has no source."""
    suggestion: str | None = None
    """The source that it could be given."""


@dataclass
class _Entry:
    name: str
    folder: str
    backend: str
    is_python: bool
    digest: str
    config: str | None = None
    """The config, as YAML."""
    versions: list[_Version] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    calls: list[str] = field(default_factory=list)


def spec_of_repository(repository: Path) -> tuple[Spec, list[Finding]]:
    """Return a spec that copies every model as it is.

    Its output is the repository's name, to which `upgrade` adds a side.
    """
    models = {model.name: {"folder": model.folder.absolute()} for model in list_models(repository)}
    output = repository if repository.name not in ("", "..") else repository.resolve()
    return check_options(Spec, {"existing_models": models, "output": output}), list(_outside_models(repository))


def spec_text(repository: Path, home: Path, triton: str | None) -> tuple[str, list[Finding]]:
    """Return the spec's YAML, and the findings about it. `home` is the folder that the spec will be in."""
    spec, strays = spec_of_repository(repository)
    findings = list(strays)
    entries = []
    for name in spec.existing_models:
        survey = Survey.of(repository.resolve() / name)
        entries.append(_entry(survey, home.resolve(), findings))
    output = f"{repository.resolve().name}-built"
    notes = [finding.message for finding in strays]
    return templating.render("existing.yaml.j2", models=entries, output=output, triton=triton, notes=notes), findings


def _outside_models(repository: Path) -> Iterator[Finding]:
    paths = sorted(repository.iterdir())
    if others := [path.name for path in paths if not path.is_dir() or path.name.startswith(".")]:
        message = f"These belong to no model, and are not carried: {', '.join(others)}."
        remedy = "If a model needs one, move it into that model's folder."
        yield Finding("file-left-out", "warning", str(repository), message, remedy)


def _entry(survey: Survey, home: Path, findings: list[Finding]) -> _Entry:
    name = survey.folder.name
    top = survey.at(max(survey.versions, default=1))
    entry = _Entry(
        name,
        os.path.relpath(survey.folder, home),
        top.backend,
        top.traits.serves == "code",
        local_folder_digest(survey.folder),
    )
    if entry.is_python and makes_calls(survey.folder):
        entry.calls = named_models(survey.folder, survey.config)
    model_findings = list(survey.findings(name))
    if CONFIG not in survey.files:
        entry.notes.append("It has no config.pbtxt, so Triton completes one from the model.")
    elif fault := _config_fault(survey.folder / CONFIG):
        message = f"Its config.pbtxt is carried as it is, since a spec cannot hold it: {fault}"
        model_findings.append(
            Finding("model-carried", "warning", name, message, "`tritongen lint` shows the line at fault.")
        )
    elif survey.config.ListFields():
        fields = config_fields(survey.config)
        entry.config = _yaml({key: fields[key] for key in _FIRST if key in fields} | fields)
    if not survey.versions:
        message, remedy = "It has no version folder, so Triton cannot load it.", "Add one, such as 1."
        model_findings.append(Finding("version-missing", "warning", name, message, remedy))
    # A subfolder is listed once, with its slash.
    top_level = {re.sub(r"/.*", "/", path, flags=re.DOTALL) for path in survey.files_of(None)}
    if shared := sorted(top_level - {CONFIG}):
        entry.notes.append(f"Carried beside its versions: {', '.join(shared)}")
    entry.notes += [finding.message for finding in model_findings]
    entry.versions = [_version(survey.at(number), home) for number in survey.versions]
    for version in entry.versions:
        if not version.suggestion:
            continue
        message = f"Version {version.number} is carried as it is: {version.note}"
        remedy = f"To build it from an ONNX model, set `existing_models.{name}.versions.{version.number}.source`."
        model_findings.append(
            Finding("model-carried", "info" if survey.at(version.number).record else "warning", name, message, remedy)
        )
    findings += model_findings
    return entry


def _config_fault(path: Path) -> str | None:
    try:
        config = pbtxt.parse(read_text(path, "a config", MAX_CONFIG_BYTES))
        pbtxt.checked_fields(pbtxt.to_mapping(config))
    except (BadInput, ValueError, ParseError, RecursionError) as error:
        return str(error).partition("\n")[0]
    return None


def _version(model: StoredModel, home: Path) -> _Version:
    number, kind, record = model.version, model.traits.serves, model.onnx_record
    if kind in ("code", "steps"):
        return _Version(number)
    is_onnx = kind == "onnx"
    obstacle = _why_not_probed(model.onnx_file) if is_onnx else None
    if record and (obstacle or not is_onnx or _digest(model.onnx_file) != record.source.digest):
        location = record.source.location
        location = location if "://" in location else os.path.relpath(model.folder.resolve() / location, home)
        note = f"tritongen built it, in {record.precision}, and it is still validated against {location}."
        return _Version(number, None, note, location)
    if is_onnx and not obstacle:
        return _Version(number, os.path.relpath(model.onnx_file, home))
    if obstacle:
        note = f"it cannot be probed. {obstacle}"
    elif kind == "plans":
        note = "it is a TensorRT plan, and nothing names its source."
    else:
        note = f"tritongen does not build for the {model.backend} backend."
    return _Version(number, None, note, "model.onnx")


def _digest(path: Path) -> str:
    return open_source(str(path)).digest


def _why_not_probed(path: Path) -> str | None:
    """Return why the ONNX file cannot be probed, as far as reading it shows.

    `build` reports what only running it shows.
    """
    from tritongen.graph.declared import declared_inputs, declared_outputs
    from tritongen.graph.onnx_file import check_external_files, external_files, graphs_of, load_model

    try:
        model = load_model(path)
        check_external_files(path, external_files(model, path))
        declared_inputs(model, path.name)
        declared_outputs(model, path.name)
    except BadInput as error:
        return error.finding.message
    domains = {node.domain for graph in graphs_of(model.graph) for node in graph.node}
    domains -= {"", *(function.domain for function in model.functions)}
    custom = sorted(name for name in domains if name == "ai.onnx.contrib" or not name.startswith(_RUNTIMES_DOMAINS))
    return f"It needs custom operators, of the domain {custom[0]}." if custom else None


def _yaml(fields: dict[str, Any]) -> str:
    from ruamel.yaml import YAML

    yaml = YAML(typ="safe", pure=True)
    text = io.StringIO()
    # Escaped, since YAML takes some characters beyond ASCII for the end of a line.
    yaml.allow_unicode, yaml.width, yaml.sort_base_mapping_type_on_output = False, 1 << 20, False  # type: ignore[assignment]
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.default_flow_style = None if any(isinstance(value, dict | list) for value in fields.values()) else False
    yaml.dump(fields, text)
    return text.getvalue().rstrip("\n")
