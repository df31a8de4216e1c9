"""`bundle`: what a platform team needs to run a repository."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tritongen import progress
from tritongen.bundling.contents import image_contents
from tritongen.bundling.destination import Polled
from tritongen.bundling.hardware import Hardware, choose_hardware
from tritongen.bundling.image import BaseImage, choose_image, flags_for, served_records
from tritongen.bundling.rendering import check_reference, object_name, render_files
from tritongen.bundling.requests import Input, request_for
from tritongen.bundling.requirements import bundle_requirements
from tritongen.bundling.writing import FILES, IMAGE_FOLDER, check_output, write_bundle
from tritongen.errors import BadInput
from tritongen.files.digests import digest_of, file_digest
from tritongen.files.stores import FileStore
from tritongen.findings import Finding
from tritongen.linting.model import Target
from tritongen.linting.repository import lint_repository
from tritongen.options import Options, Sources, StrPath
from tritongen.publishing.destination.reading import read_destination
from tritongen.publishing.opening import ReadRepository, is_in_store, read_live
from tritongen.publishing.proof import Allowed
from tritongen.publishing.proof_gate import proof_findings
from tritongen.records.bundle import Bundle
from tritongen.records.results import Results
from tritongen.repository.contents import Contents
from tritongen.repository.listing import StoredModel, list_models
from tritongen.server.launch import widest_sharing
from tritongen.spec.options import ParsedOptions


def bundle(
    repository: StrPath,
    output: StrPath,
    *,
    tag: str | None = None,
    name: str | Sequence[str] | None = None,
    force: bool = False,
    results: Sources = (),
    unvalidated: bool = False,
    allow_inconclusive: bool = False,
    allow_worse: bool = False,
    triton: str | None = None,
    image: str | None = None,
    arch: str | Sequence[str] | None = None,
    shared_memory: str | None = None,
) -> Results:
    """Write a Dockerfile, Compose and Kubernetes files, and a client. Every model must be proven, and must load.

    For a destination of `publish`, the image holds no models, and its Triton polls that destination.
    """
    opened = _read(repository)
    root = opened.folder
    folder = Path(output)
    polled = Polled.of(opened.place) if opened.place else None
    options: Options = {"triton": triton, "image": image, "arch": arch}
    parsed = ParsedOptions.of(options | {"bench": {"shared_memory": shared_memory}} if shared_memory else options)
    if tag is not None:
        check_reference(tag, "--tag")
    names = [name] if isinstance(name, str) else list(name or ())
    if polled and names:
        message = "A Triton that polls a destination loads every model there."
        raise BadInput("option-invalid", "--name", message, "Publish these models to a destination of their own.")
    models = _with_steps(list_models(root, names))
    check_output(folder, [root, Path(repository), *(model.folder for model in models)], force)
    hardware = choose_hardware(models, parsed.settings.arch)
    base = choose_image(models, parsed.repo_settings.triton, parsed.repo_settings.image, hardware.archs)
    check_reference(base.name, "--image")
    requirements, findings = bundle_requirements(models)
    findings = [*base.findings, *findings, *_lint(root, models, base, hardware)]
    if not polled:  # What a destination serves has passed the gate of `publish`.
        findings += proof_findings(root, models, results, Allowed(unvalidated, allow_inconclusive, allow_worse))
    if any(finding.severity == "error" for finding in findings):
        return opened.shown(Results(command="bundle", repository=str(root), findings=tuple(findings), exit_code=1))

    benches = [parsed.settings.bench] if shared_memory else [record.bench for record in served_records(models)]
    sharing = widest_sharing(bench.shared_memory for bench in benches)
    flags = flags_for(models, base, sharing != "none")
    flags = polled.flags(flags) if polled else flags
    contents = image_contents([] if polled else models, requirements, base.rtx is not None)
    asked = [model for model in models if not model.config.model_transaction_policy.decoupled]
    requests = {model.name: request_for(model.for_step(-1)) for model in asked}
    title = object_name("-".join(names) or opened.name)
    described = Bundle(
        folder=str(folder),
        files=(*FILES, f"{IMAGE_FOLDER}/"),
        name=title,
        base_image=base.name,
        tag=tag or f"{title}:{_digest(contents, base, flags)[:12]}",
        models=tuple(model.name for model in models),
        needs_gpu=hardware.gpus > 0,
        archs=hardware.archs,
        flags=tuple(flags),
        requirements=tuple(requirements),
        destination=opened.place and opened.place.shown,
    )
    sequences = [m.name for m in asked if any(s.config.HasField("sequence_batching") for s in (m, *m.steps))]
    files = root.rglob("*") if polled else contents.values()
    size = sum(file.stat().st_size for file in files if isinstance(file, Path))
    texts = render_files(described, base, hardware, requests, sequences, sharing, size, polled)
    with progress.step("Copying the models"):
        write_bundle(folder, texts, contents)
    findings += _client_notes(models, requests)
    findings += polled.notes(title) if polled else ()
    return opened.shown(Results(command="bundle", repository=str(root), findings=tuple(findings), bundle=described))


def _read(repository: StrPath) -> ReadRepository:
    """Open the repository. A folder counts as a destination once something has been published to it."""
    place = FileStore(str(repository))
    models = read_destination(place).values() if Path(repository).is_dir() else ()
    is_published = any(release.action != "found" for model in models for release in model.history)
    return read_live(place) if is_published or is_in_store(repository) else ReadRepository(Path(repository))


def _with_steps(models: Sequence[StoredModel]) -> list[StoredModel]:
    by_name = {used.name: used for model in models for used in (model, *model.members)}
    for name in by_name:
        if name.encode(errors="replace").decode() != name:
            message = "This name is not UTF-8, so no client can ask for the model."
            raise BadInput("path-unusable", by_name[name].folder, message, "Rename the folder.")
    for model in by_name.values():
        is_python_based = model.traits.serves == "code" or not model.traits.is_in_stock_images
        if is_python_based and not re.fullmatch(r"[\w.+@=,-]+", model.name, re.ASCII):
            message = "Triton's Python backend hands this name to a shell without quotes, and then fails to start."
            remedy = "Rename the model, with only ASCII letters, digits, '_', '-' and '.'."
            raise BadInput("path-unusable", model.folder, message, remedy)
    return [by_name[name] for name in sorted(by_name)]


def _lint(root: Path, models: Sequence[StoredModel], base: BaseImage, hardware: Hardware) -> list[Finding]:
    """Lint the models, except for their backends.

    The image gets the one for TensorRT-RTX, and `choose_image` has checked the others.
    """
    target = Target(base.release if base.is_stock else None, hardware.archs)
    names = [model.name for model in models]
    linted = lint_repository(root, target, ignore=["backend-not-in-release"], only=names)
    return [finding for finding in [*linted.findings, *linted.not_run_findings] if finding.severity != "info"]


def _digest(contents: Contents, base: BaseImage, flags: Sequence[str]) -> str:
    """Return a digest of the image's contents.

    As a tag, it makes Kubernetes roll out changed models, and keeps a node from using a stale image.
    """
    files = {name: file_digest(file) if isinstance(file, Path) else file.hex() for name, file in contents.items()}
    return digest_of([files, base.name, base.rtx, flags])


def _client_notes(models: Sequence[StoredModel], requests: Mapping[str, Sequence[Input]]) -> Iterator[Finding]:
    for name in (model.name for model in models):
        if name not in requests:
            message = "It is decoupled and answers only on a stream, so client.py sends it nothing."
            yield Finding("request-guessed", "warning", name, message, "Try it with a streaming gRPC client.")
        elif not requests[name] or any(tensor.is_guessed for tensor in requests[name]):
            message = "The repository does not tell which sizes and values it takes, so client.py guesses them."
            yield Finding("request-guessed", "warning", name, message, "Put a real request into client.py.")
