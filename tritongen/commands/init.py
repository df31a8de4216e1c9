"""`init`: a commented spec, filled in from the graphs or from an existing repository."""

import json
import os
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from tritongen import templating
from tritongen.data.samples import Samples
from tritongen.errors import BadInput
from tritongen.files.atomic import write_file
from tritongen.files.digests import file_digest
from tritongen.files.urls import is_remote, is_url
from tritongen.findings import Finding
from tritongen.graph.interfaces import ProbeRequest, interface_of
from tritongen.graph.source import Source, open_source
from tritongen.options import Options, Sources, StrPath, source_list, spelling
from tritongen.preparing.output_kinds import inferred_kinds
from tritongen.pretrained.model import is_pretrained, open_pretrained
from tritongen.pretrained.services import MODEL_SUFFIX, notes_on, services
from tritongen.publishing.opening import is_in_store, read_repository
from tritongen.records.interface import Interface, Profile
from tritongen.records.results import Results
from tritongen.records.sequencing import Sequencing, State
from tritongen.spec.load import DEFAULT_SPEC, is_repository, spec_of_files
from tritongen.spec.matrix import Variant, expand
from tritongen.spec.options import ParsedOptions
from tritongen.spec.schema import Settings
from tritongen.targets.backends import TENSORRT


def init(
    models: Sources, output: StrPath = DEFAULT_SPEC, *, force: bool = False, **options: Unpack[Options]
) -> Results:
    """Write a spec for ONNX files, URLs, a pretrained model or a Triton repository. Only `force` replaces a file."""
    parsed = ParsedOptions.for_command("init", options)
    path = Path(output)
    if path.is_dir() or (path.exists() and not force):
        raise BadInput("output-exists", path, "This exists already.", "Choose another -o, or pass --force.")
    pretrained = [source for source in source_list(models) if is_pretrained(source) and not is_repository(source)]
    if any(is_repository(source) or _is_stored(source) for source in source_list(models) if source not in pretrained):
        return _of_repository(source_list(models), path, parsed)
    if any(open_pretrained(source).description.task for source in pretrained):
        return _of_service(source_list(models), path, parsed, force)
    settings, entries, needs_tensorrt = parsed.settings, [], False
    spec = spec_of_files(source_list(models))
    findings = list(notes_on(spec, {}))
    for variant in expand(spec, Settings(), options.get("name")):
        entry, interface = _spec_entry(variant, settings, path)
        entries.append(entry)
        findings += interface.findings
        needs_tensorrt |= bool(interface.plugins or interface.obstacle)
    text = templating.render(
        "tritongen.yaml.j2",
        models=entries,
        triton=parsed.repo_settings.triton,
        backend=settings.backend or (TENSORRT.name if needs_tensorrt else None),
        arch=settings.arch,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, text)
    return Results(command="init", path=str(path), findings=tuple(findings))


def _spec_entry(variant: Variant, settings: Settings, spec: Path) -> tuple[dict[str, object], Interface]:
    """Probe one model. Return the values that the spec's template needs for it, and its interface."""
    source = open_source(variant.source)
    samples = Samples(settings.data, settings.preprocess) if settings.data else None
    request = ProbeRequest(variant.name, settings.stated_profiles, settings.max_batch_size, settings.fix_graph, samples)
    request = replace(request, backend=settings.backend or TENSORRT.name)
    interface = interface_of(source, request)
    # Without an inner axis to bound, a range would only stand in the way of max_batch_size.
    shapes = interface.profiles[0] if interface.unstated or settings.shapes else {}
    state_obstacle = None
    if interface.suggested_state:
        try:
            shapes = _shapes_for_state(source, request, interface.suggested_state)
        except BadInput as error:
            state_obstacle = f"{error.finding.message} {error.finding.remedy}"
    # State can change whether the model batches, so a size that was only found must not be stated.
    states_batch_size = settings.max_batch_size is not None or not interface.suggested_state or state_obstacle
    entry: dict[str, object] = {
        "name": variant.name,
        "source": _as_written(source.location, spec),
        "sha256": file_digest(source.path) if is_url(variant.source) else None,
        "interface": interface,
        "shapes": shapes,
        "state_obstacle": state_obstacle,
        "states_batch_size": states_batch_size,
        "kinds": inferred_kinds(source, interface, samples),
        "fix_graph": settings.fix_graph,
        "data": settings.data and os.path.relpath(settings.data, spec.parent),
    }
    return entry, interface


def _shapes_for_state(source: Source, request: ProbeRequest, pairs: dict[str, str]) -> Profile:
    """Return shapes with which the spec builds both with and without `state`. Raise if Triton cannot keep that."""
    states = tuple(State(input=name, output=output) for name, output in pairs.items())
    requests = [replace(request, sequencing=Sequencing(states=states)), request]
    stateful = interface_of(source, requests[0])
    if any(request.profiles):
        return request.profiles[0]
    if not stateful.unstated:
        return {}
    shapes = {tensor.name: stateful.profiles[0][tensor.name] for tensor in stateful.client_inputs}
    try:
        for variant_request in requests:
            interface_of(source, replace(variant_request, profiles=(shapes,)))
    except BadInput:
        return {}
    return shapes


def _as_written(location: str, spec: Path) -> str:
    return location if is_remote(location) else os.path.relpath(location, spec.parent)


def _of_service(sources: list[str], path: Path, parsed: ParsedOptions, force: bool) -> Results:
    """Write the spec that `run` would expand the source into, and its class names in a file beside it."""
    if len(sources) > 1:
        message = "A model that becomes a service cannot be combined with other sources."
        raise BadInput("option-invalid", sources[1], message, "Write a spec for each, and join them.")
    name = expand(spec_of_files(sources), Settings(), parsed.options.get("name"))[0].name
    pretrained = open_pretrained(sources[0])
    settings = parsed.settings
    source = _as_written(pretrained.location, path)
    description = pretrained.description
    labels = path.with_name(f"{name}-labels.txt")
    if description.labels and labels.exists() and not force:
        raise BadInput("output-exists", labels, "This exists already.", "Choose another -o, or pass --force.")
    lengths = [sizes.max[-1] for sizes in settings.shapes.values()]
    text = templating.render(
        "service.yaml.j2",
        model=name + MODEL_SUFFIX,
        source=source,
        labels=labels.name if description.labels else None,
        description=description,
        ensembles=services(name, name + MODEL_SUFFIX, source, description, lengths),
        settings=settings,
        triton=parsed.repo_settings.triton,
        data=settings.data and os.path.relpath(settings.data, path.parent),
        flow=_in_one_line,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    if description.labels:
        write_file(labels, (pretrained.exported / "labels.txt").read_bytes())
    write_file(path, text)
    return Results(command="init", path=str(path))


def _in_one_line(value: object) -> str:
    """Return the value as one line of YAML. Text is quoted only where it has to be."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_in_one_line(item)}" for key, item in value.items()) + "}"
    is_plain = isinstance(value, str) and value.lower() != "null" and re.fullmatch(r"(hf://)?[\w./][\w./@-]*", value)
    return str(value) if is_plain else json.dumps(value, ensure_ascii=False)


def _is_stored(source: str) -> bool:
    return is_in_store(source) and not is_url(source)


def _copy_beside(location: str, spec: Path) -> tuple[Path, Finding]:
    """Copy a store's models beside the spec.

    A spec that read the store itself would be built from its own output after the first `publish`.
    """
    opened = read_repository(location)
    folder = spec.parent / f"{opened.name}-copy"
    if os.path.lexists(folder):
        message = f"The models of {location} would be copied here, and this exists already."
        raise BadInput("output-exists", folder, message, "Move it away, or choose an -o in another folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tritongen-", dir=folder.parent) as staging:
        shutil.copytree(opened.folder, Path(staging, "models")).rename(folder)
    message = f"It holds the models of {location} as they are now, and the spec builds from it."
    return folder, Finding("store-copied", "info", str(folder), message, "Keep it with the spec.")


def _of_repository(sources: list[str], path: Path, parsed: ParsedOptions) -> Results:
    from tritongen.takeover.spec_writing import spec_text

    if len(sources) > 1:
        message = "A repository cannot be combined with other sources."
        raise BadInput("option-invalid", sources[1], message, "Write its spec first, and add the others to that.")
    if key := next((key for key, value in parsed.options.items() if value is not None and key != "triton"), None):
        message = "The spec of a repository says what is there, so this does not apply."
        raise BadInput("option-invalid", spelling((key,)), message, "Leave it out, and set it in the spec afterwards.")
    repository = Path(sources[0])
    notes = []
    if _is_stored(sources[0]):
        repository, note = _copy_beside(sources[0], path)
        notes.append(note)
    if path.parent.resolve().is_relative_to(repository.resolve()):
        message = f"This is within {repository}, which is never changed."
        raise BadInput("output-invalid", path, message, "Choose an -o outside it.")
    text, findings = spec_text(repository, path.parent, parsed.repo_settings.triton)
    findings += notes
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, text)
    return Results(command="init", path=str(path), findings=tuple(findings))
