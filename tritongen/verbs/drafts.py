"""Everything about a variant that can be decided before the repository is touched."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tritongen.errors import BadInput, Unavailable
from tritongen.files.digests import digest_of, path_digest
from tritongen.findings import Finding
from tritongen.graph.for_plans import check_for_plans, plan_source
from tritongen.graph.question import Question, interface_of
from tritongen.graph.source import MODEL_FILE, Source, edited, open_source
from tritongen.plans.cells import Cell, default_archs, plan_cell
from tritongen.plans.toolchains import Library, find_workshop
from tritongen.records.base import Backend
from tritongen.records.interface import Interface
from tritongen.records.model import ModelRecord
from tritongen.repository.config import model_config
from tritongen.repository.contents import Contents, label_files
from tritongen.repository.references import refer
from tritongen.repository.store import check_writable, read_record
from tritongen.spec.matrix import Variant
from tritongen.spec.schema import Job
from tritongen.targets.gpus import local_gpus
from tritongen.targets.releases import release


@dataclass(frozen=True)
class Draft:
    variant: Variant
    record: ModelRecord
    """Without plans, until those are built."""
    contents: Contents
    cells: Sequence[Cell]
    findings: Sequence[Finding]


def draft(variant: Variant, job: Job, repository: Path) -> Draft:
    settings, folder = variant.settings, repository / variant.name
    check_writable(repository, variant.name)
    read_record(folder)
    source = open_source(variant.source, variant.sha256)
    if any(path.resolve().is_relative_to(folder.resolve()) for path in source.files.values()):
        message = f"It lies inside {folder}, which the build would replace."
        raise BadInput("output-invalid", source.location, message, "Build from a copy elsewhere, or change -o.")
    backend, findings = _backend(variant, job)
    runtime = release(job.triton) if job.triton and backend == "onnxruntime" else None
    profiles = (settings.shapes,) if settings.shapes else ()
    question = Question(variant.name, profiles, settings.max_batch_size, settings.fix_graph, settings.data, runtime)
    interface = interface_of(source, question)
    labels, contents = label_files(variant.name, interface, settings.labels)
    if variant.precision not in ("fp32", interface.precision):
        message = f"The graph computes in {interface.precision}, not {variant.precision}."
        raise BadInput("precision-unsupported", variant.name, message, "Give a graph in that precision.")
    served = edited(source, interface.edits)
    cells: list[Cell] = []
    if backend == "onnxruntime":
        # Triton's layout for external data: model.onnx is a folder, with the graph in it under the same name.
        prefix = f"{settings.version}/{MODEL_FILE}/" if served.external else f"{settings.version}/"
        contents |= {prefix + name: path for name, path in served.files.items()}
    else:
        cells = _cells(variant, job, backend, served, interface)
        findings += _guessed_rows(variant, interface)
    data = settings.data
    record = ModelRecord(
        name=variant.name,
        model=variant.model,
        version=settings.version,
        backend=backend,
        precision=variant.precision,
        triton=job.triton,
        image=job.image,
        source=refer(source.location, source.path, source.digest, folder),
        interface=interface,
        recipe=digest_of([served.digest, backend, variant.precision, repr(interface.profiles)]),
        labels=labels,
        instances=settings.instances,
        warmup=settings.warmup,
        config=settings.config,
        data=refer(str(data), data, path_digest(data), folder) if data else None,
        tolerance=settings.tolerance,
        concurrency=settings.concurrency,
    )
    model_config(record)  # Mistakes under `config` show now, not after the plans are built.
    return Draft(variant, record, contents, cells, [*interface.findings, *findings])


def _backend(variant: Variant, job: Job) -> tuple[Backend, list[Finding]]:
    if variant.settings.backend:
        return variant.settings.backend, []
    backend: Backend = "onnxruntime"
    if not local_gpus():
        reason = "this machine has no GPU"
    else:
        try:
            find_workshop("tensorrt", variant.settings.builder)
            backend, reason = "tensorrt", "a GPU and a TensorRT builder are in reach"
        except Unavailable:
            reason = "no TensorRT builder is in reach"
    message = f"Using the {backend} backend, because {reason}."
    ignored = backend == "onnxruntime" and variant.settings.arch
    message += " No plans are built for the architectures given." if ignored else ""
    remedy = "Choose another with --backend; tensorrt_rtx builds plans without a GPU."
    return backend, [Finding("backend-chosen", "warning" if ignored else "info", variant.name, message, remedy)]


def _cells(variant: Variant, job: Job, library: Library, model: Source, interface: Interface) -> list[Cell]:
    check_for_plans(variant.name, interface)
    workshop, gpus = find_workshop(library, variant.settings.builder), local_gpus()
    archs = variant.settings.arch or default_archs(workshop, variant.precision, gpus)
    if not archs:
        message = "TensorRT builds only on the GPU that the plan is for, and this machine has none."
        raise Unavailable("no-gpu", variant.name, message, "Build on a GPU, or use --backend onnxruntime.")
    model = plan_source(model, interface)
    return [plan_cell(variant.cell_name(job.triton, a), variant, a, workshop, model, interface, gpus) for a in archs]


def _guessed_rows(variant: Variant, interface: Interface) -> list[Finding]:
    ranged = [(name, sizes) for name, sizes in interface.profiles[0].items() if sizes.min != sizes.max]
    if interface.max_batch_size or variant.settings.shapes or not ranged:
        return []
    message = "No range was given, so the plans accept '{}' only as {}.".format(*ranged[0])
    return [Finding("shape-assumed", "warning", variant.name, message, "Set the range with --shape.")]
