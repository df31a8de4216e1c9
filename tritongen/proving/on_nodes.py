"""Validates, measures and explains each model beside its GPU: in a pod, or on a remote Docker host."""

import dataclasses
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

from tritongen.building.build import BuiltRepository
from tritongen.data.samples import split_function
from tritongen.errors import BadInput, Failed, NoNode, TritongenError, Unavailable
from tritongen.files.cache import scratch_folder
from tritongen.inference.loading import known_evidence
from tritongen.inference.tokenizer import text_preprocess
from tritongen.inference.under_test import ModelUnderTest
from tritongen.recording.blame import with_blame
from tritongen.recording.replaying import merged
from tritongen.records.model import MODEL_RECORD, FileRef, OnnxRecord, plans_of
from tritongen.records.results import Results, Validation
from tritongen.repository.listing import StoredModel, judged_alone, list_models
from tritongen.runners.choice import image_runner
from tritongen.runners.jobs import RECORDING, Job, execute
from tritongen.runners.kubernetes.runner import IN_FLIGHT
from tritongen.spec.schema import RepositorySettings, Settings
from tritongen.targets.releases import DEFAULT_RELEASE
from tritongen.verdict.rule import worst

_JOINED = (
    "findings",
    "validations",
    "measurements",
    "capacity",
    "speedups",
    "gates",
    "caveats",
    "explanations",
    "expectations",
    "differences",
)


def tools_image(repo_settings: RepositorySettings) -> str:
    if not repo_settings.tools_image:
        message = "Validating on a node takes an image with both Triton and tritongen."
        raise BadInput("option-invalid", "--tools-image", message, "Build one with docker/Dockerfile, and name it.")
    return repo_settings.tools_image.replace("{release}", repo_settings.triton or DEFAULT_RELEASE)


def prove_on_nodes(
    built: BuiltRepository, results: Results, record: Path | None = None, against: Path | None = None
) -> Results:
    """Run a job for each model and architecture, and join their results.

    The folders `record` and `against` hold a recording for each model and architecture.
    """
    repo_settings = built.repo_settings
    image = tools_image(built.repo_settings)
    models = list_models(built.repository, [model.name for model in results.models]) if results.models else []
    listed = {prepared.variant.name: prepared.variant.settings.arch for prepared in built.prepared_models}
    checks = [(model, arch) for model in judged_alone(models) for arch in _archs(model, listed)]
    checks = [(model, arch) for model, arch in checks if arch in (None, *(repo_settings.only_arch or [arch]))]
    runner = image_runner(image, repo_settings)
    cancelled = threading.Event()
    gpus = runner.gpus()
    turn = nullcontext() if runner.is_cluster else threading.Lock()

    def check_on_node(model: StoredModel, arch: str | None) -> Results:
        name = "-".join(filter(None, [model.name, repo_settings.triton, arch, "check"]))
        gpu = next((gpu for gpu in gpus if arch in (None, gpu.arch)), None)
        with scratch_folder() as scratch, turn:
            try:
                if arch and not runner.is_cluster and gpu is None:
                    raise NoNode("no-node", name, f"The Docker host has no {arch} GPU.")
                recording_name = "-".join(filter(None, [model.name, arch]))
                old = against / recording_name if against and (against / recording_name).is_dir() else None
                work = _work(name, model, arch, repo_settings, scratch, records=record is not None, against=old)
                response = execute(runner, dataclasses.replace(work, gpu=gpu, cancelled=cancelled))
                if response.get("error"):
                    raise Failed("validation-failed", name, response["error"], "Check --tools-image.")
                if record and (work.folder / RECORDING).is_file():
                    record.mkdir(0o700, parents=True, exist_ok=True)
                    shutil.unpack_archive(work.folder / RECORDING, record / recording_name)
                return _join_node_results(
                    [Results.model_validate(output) for output in response["outputs"].values()], arch
                )
            except TritongenError as error:
                return _unserved(model, arch, error)

    pool = ThreadPoolExecutor(IN_FLIGHT)
    try:
        parts = [future.result() for future in [pool.submit(check_on_node, model, arch) for model, arch in checks]]
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)
    results = results.updated(
        **{key: tuple(item for part in (results, *parts) for item in getattr(part, key)) for key in _JOINED}
    )
    if against is None:
        return results
    return results.updated(validations=tuple(with_blame(list(_with_replays(results.validations)), models)))


def _with_replays(validations: Sequence[Validation]) -> Iterator[Validation]:
    """Merge each validation with the replay of the same version. A step that only ensembles replayed stays as it is."""
    replays: dict[object, Validation] = {}
    for replayed in validations:
        if replayed.replay:
            key = (replayed.model, replayed.version, replayed.device)
            known = replays.setdefault(key, replayed)
            if worst([known.status, replayed.status]) != known.status:
                replays[key] = replayed
    for validation in validations:
        if not validation.replay:
            replay = replays.pop((validation.model, validation.version, validation.device), None)
            yield merged(validation, replay) if replay else validation
    yield from replays.values()


def _archs(model: StoredModel, listed: dict[str, tuple[str, ...]]) -> Sequence[str | None]:
    """Return the architectures that all its steps have plans for.

    Without plans, those in the spec, or None for any node.
    """
    return model.common_archs if any(plans_of(record) for record in model.records) else listed.get(model.name) or [None]


def _work(
    name: str,
    model: StoredModel,
    arch: str | None,
    repo_settings: RepositorySettings,
    scratch: Path,
    *,
    records: bool = False,
    against: Path | None = None,
) -> Job:
    record, root = model.record, model.folder.parent
    assert record
    names = [record.bench.baseline, f"{record.model}_{record.bench.baseline}"] if record.bench.baseline else []
    baselines = [baseline for name in names if (root / name).is_dir() for baseline in list_models(root, [name])]
    others = model.siblings() if model.makes_calls else model.members
    linked = dict(
        pair
        for stored in [model, *others, *baselines]
        for version in stored.built_versions
        for pair in _files(version, scratch)
    )
    server = repo_settings.server if repo_settings.server and repo_settings.server_kind != "docker" else "tritonserver"
    served = ["--server", server, "--results", "results"]
    commands = [[command, "repo", f"--name={model.name}", *served] for command in ("validate", "bench")]
    if against:
        linked |= {f"against/{path.name}": path for path in against.iterdir()}
        commands.append([*commands[0], "--against=against"])
    if records:
        commands[0].append("--record=recording")
    if model.plans:
        commands.append(["explain", "repo", "--measure", f"--arch={arch}"])
    # The verdict is given once, on what all the nodes found.
    request = {"action": "commands", "commands": [[*command, "--no-strict"] for command in commands]}
    return Job(name, scratch / "job", request, linked=linked, arch=arch, uses_gpu=True, timeout=3600)


def _files(model: StoredModel, scratch: Path) -> Iterator[tuple[str, Path]]:
    """Yield one version's files, and those that it is judged with. Its record is rewritten to point at the copies."""
    record = model.record
    subject = ModelUnderTest(model, Settings())
    inside = f"repo/{model.name}"
    assert record
    yield from ((f"{inside}/{name}", model.folder / name) for name in record.files)
    is_top = record.version == max(record.versions, default=record.version)
    inputs = f"inputs/{model.name}" if is_top else f"inputs/{model.name}/{record.version}"
    changes: dict[str, object] = {}
    expected = subject.expected.file if record.expected and subject.expected else None
    for key, path in (
        ("data", subject.data and subject.data.file),
        ("targets", subject.targets),
        ("expected", expected),
        ("tokenizer", texts.tokenizer if (texts := text_preprocess(model)) else None),
    ):
        if path:
            yield from _tree(f"{inputs}/{key}", path)
            changes[key] = FileRef(location=f"../../{inputs}/{key}/{path.name}", digest=record.references[key].digest)
    if isinstance(record, OnnxRecord):
        source = subject.original
        yield from ((f"{inputs}/source/{name}", path) for name, path in source.files.items())
        changes["source"] = FileRef(location=f"../../{inputs}/source/model.onnx", digest=record.source.digest)
    if isinstance(record, OnnxRecord) and record.reference:
        yield from ((f"{inputs}/reference/{name}", path) for name, path in subject.recorded_reference.files.items())
        changes["reference"] = FileRef(location=f"../../{inputs}/reference/model.onnx", digest=record.reference.digest)
    metrics = []
    for metric in record.metrics:
        file, function = split_function(Path(metric.function or ""))
        if file.is_absolute():
            yield from _tree(f"{inputs}/metrics", file)
            metric = metric.updated(function=f"{inputs}/metrics/{file.name}:{function}")
        metrics.append(metric)
    rewritten = scratch / f"{model.name}.{record.version}.record"
    rewritten.write_text(record.updated(**changes, metrics=tuple(metrics)).to_json(), encoding="utf-8")
    record_folder = inside if is_top else f"{inside}/{record.version}"
    yield f"{record_folder}/{MODEL_RECORD}", rewritten


def _tree(prefix: str, path: Path) -> Iterator[tuple[str, Path]]:
    for file in sorted(entry for entry in path.rglob("*") if entry.is_file()) if path.is_dir() else [path]:
        yield f"{prefix}/{os.path.relpath(file, path.parent)}", file


def _join_node_results(parts: list[Results], arch: str | None) -> Results:
    """Join a node's results, leaving out the other architectures, which have jobs of their own."""
    name = next((validation.model for part in parts for validation in part.validations), None)
    joined = {key: [item for part in parts for item in getattr(part, key)] for key in _JOINED}
    joined["validations"] = [
        validation
        for validation in joined["validations"]
        if validation.status != "not run" or validation.arch in (arch, None)
    ]
    for key in ("explanations", "expectations", "gates"):
        joined[key] = [item for item in joined[key] if item.model == name]
    joined["findings"] = [
        dataclasses.replace(finding, message=f"On {arch}: {finding.message}") if arch else finding
        for part in parts
        for finding in part.findings
        # Where nothing could run, the validations say why, and the other nodes may have run.
        if not (part.exit_code == Unavailable.exit_code and part.validations and finding.severity == "error")
    ]
    return Results(command="run").updated(**joined)


def _unserved(model: StoredModel, arch: str | None, error: TritongenError) -> Results:
    is_absent = isinstance(error, NoNode)
    known = dict(known_evidence(ModelUnderTest(model, Settings()))) | {"arch": arch}
    for plan in model.plans:
        if plan.arch == arch:
            known["precision"] = plan.precision
    validation = Validation(**known, status="not run" if is_absent else "failed", detail=error.finding.message)
    finding = dataclasses.replace(error.finding, severity="warning" if is_absent else "error")
    return Results(command="run", validations=(validation,), findings=(finding,))
