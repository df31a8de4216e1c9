"""Prepares one variant: decides its record, its files and its plan builds, and writes nothing to the repository."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from tritongen.data.sample_check import check_samples
from tritongen.data.samples import SampleCheck, Samples
from tritongen.errors import BadInput, TargetRefuses
from tritongen.files.digests import digest_of, path_digest
from tritongen.findings import Finding
from tritongen.graph.client_tensors import retyped, with_outputs
from tritongen.graph.interfaces import ProbeRequest, interface_of
from tritongen.graph.source import MODEL_FILE, Source, edited, open_source, widened
from tritongen.plans.builds import PlanBuild
from tritongen.plans.requests import PreparedGraph, plan_options, plugin_files
from tritongen.plans.toolchains import Library
from tritongen.precision.calibration_cache import is_calibration_cache
from tritongen.preparing.backend_choice import choose_backend
from tritongen.preparing.checks import check_data
from tritongen.preparing.client_types import with_client_types
from tritongen.preparing.conversion_request import ConversionRequest
from tritongen.preparing.graphs import conversion_recipe, prepare_graph
from tritongen.preparing.plans import plan_findings, prepare_plan_builds, with_full_batches
from tritongen.preparing.plugins import recorded_reference, reference_findings, without_plugins
from tritongen.preparing.rewriting import refuse_squeezed_batch_axis
from tritongen.records.base import Backend
from tritongen.records.canonical import profiles_text, ranges_text
from tritongen.records.interface import Interface
from tritongen.records.model import OnnxRecord
from tritongen.records.results import Build
from tritongen.records.sequencing import Sequencing
from tritongen.repository.config import model_config
from tritongen.repository.contents import Contents, label_files
from tritongen.repository.recorded_settings import with_settings
from tritongen.repository.references import refer, refer_to_file
from tritongen.repository.sequence_batching import sequencing_of_spec
from tritongen.repository.store import check_writable, read_record
from tritongen.runners.probes import as_probed
from tritongen.spec.matrix import Variant
from tritongen.spec.schema import RepositorySettings, Settings
from tritongen.steps.folding import folded
from tritongen.targets.backends import backend
from tritongen.targets.gpus import local_gpus
from tritongen.targets.jetson import stock_image
from tritongen.targets.releases import TritonRelease, release


@dataclass(frozen=True)
class PreparedModel:
    variant: Variant
    record: OnnxRecord
    """The model's record, which has no plans yet."""
    contents: Contents
    plan_builds: Sequence[PlanBuild]
    findings: Sequence[Finding]
    source: Source
    graphs: Sequence[PreparedGraph]
    """Each graph that is served, or that plans are built from."""

    def plan_build_for(self, arch: str) -> PlanBuild:
        return next(plan_build for plan_build in self.plan_builds if plan_build.arch == arch)


def prepare_model(
    variant: Variant, repo_settings: RepositorySettings, repository: Path, configured: Sequencing | None = None
) -> PreparedModel:
    """Decide a variant's record, files and plan builds. `configured` is an existing model's state and controls."""
    settings, folder = variant.settings, repository / variant.name
    check_writable(repository, variant.name)
    read_record(folder)  # Raises for a record that cannot be read.
    original = _open_outside(variant, folder)
    outputs = tuple(dict.fromkeys([*settings.outputs, *settings.state.values()])) if settings.outputs else ()
    source = with_outputs(folded(original, variant.folding), outputs, prunes=True)
    backend_name, findings = choose_backend(variant, repo_settings)
    serves_onnx = backend(backend_name).serves == "onnx"

    runtime = runtime_of(repo_settings) if serves_onnx else None
    sample_path = _sample_path(settings)
    interface = _probe(variant, source, backend_name, runtime, sample_path, configured)
    refuse_squeezed_batch_axis(interface, builds_plans=not serves_onnx)
    findings += reference_findings(variant, interface, serves_onnx=serves_onnx)
    if not serves_onnx:
        interface = with_full_batches(variant.name, interface)
    labels, contents = label_files(variant.name, interface, settings.labels)
    class_names = next((contents[file] for file in labels.values()), b"")
    assert isinstance(class_names, bytes)
    findings += _check_all_samples(variant, interface, class_names.decode().split("\n")[:-1])

    served = edited(source, interface.edits)
    plan_builds: list[PlanBuild] = []
    if serves_onnx:
        findings += _only_for_plans(variant)
        graphs = [prepare_graph(ConversionRequest(variant, served, interface, variant.precision, None))]
        contents |= _onnx_files(graphs[0], interface, settings)
    else:
        library = cast(Library, backend_name)
        plan_builds, graphs = prepare_plan_builds(variant, repo_settings, library, served, interface)
        interface = plan_builds[0].interface
        served = widened(served, interface.edits.widened)
        findings += plan_findings(plan_builds)
        contents |= _files_beside_plans(graphs, settings)

    recipe = _recipe(variant, served, backend_name, interface, builds_plans=bool(plan_builds))
    record = OnnxRecord(
        name=variant.name,
        model=variant.model,
        version=settings.version,
        versions=variant.versions,
        backend=backend_name,
        precision=interface.precision if variant.precision == "fp32" else variant.precision,
        triton=repo_settings.triton,
        image=repo_settings.image,
        source=refer(original.location, original.path, original.digest, folder),
        folding=variant.folding,
        outputs=outputs,
        reference=recorded_reference(variant, folder),
        interface=interface,
        recipe=recipe,
        labels=labels,
        renamed=dict(plan_builds[0].renamed) if plan_builds else {},
        cuda_graphs=settings.cuda_graphs,
        instances=settings.instances,
        warmup=settings.warmup,
        config=settings.config,
    )
    record = _with_conversion(record, variant, graphs, folder)
    record = with_settings(record, settings, folder, default_data=sample_path)
    model_config(record)  # Mistakes under `config` show now, not after the plans are built.
    findings += [finding for graph in graphs for finding in graph.findings]
    return PreparedModel(variant, record, contents, plan_builds, [*interface.findings, *findings], served, graphs)


def _open_outside(variant: Variant, folder: Path) -> Source:
    """Open the variant's source, and refuse one that lies in the folder that the build replaces."""
    source = open_source(variant.source, variant.sha256)
    if any(path.resolve().is_relative_to(folder.resolve()) for path in source.files.values()):
        message = f"It lies inside {folder}, which the build would replace."
        raise BadInput("output-invalid", source.location, message, "Build from a copy elsewhere, or change -o.")
    return source


def _probe(
    variant: Variant,
    source: Source,
    backend_name: Backend,
    runtime: TritonRelease | None,
    sample_path: Path | None,
    configured: Sequencing | None,
) -> Interface:
    """Find the model's interface by running it, and add the types that its clients use."""
    settings = variant.settings
    request = ProbeRequest(
        variant.name,
        settings.stated_profiles,
        settings.max_batch_size,
        settings.fix_graph,
        Samples(sample_path, settings.preprocess) if sample_path else None,
        runtime,
        settings.shape_values,
        sequencing=configured or sequencing_of_spec(variant.name, settings),
        backend=backend_name,
        reference=settings.reference,
    )
    return with_client_types(variant.name, interface_of(source, request), settings)


def _check_all_samples(variant: Variant, interface: Interface, class_names: Sequence[str]) -> list[Finding]:
    """Check the samples for validation, and those for calibration if the precision needs them."""
    settings = variant.settings
    findings = check_data(settings, interface, class_names)
    if variant.needs_calibration and settings.calibration and not is_calibration_cache(settings.calibration):
        calibration = Samples(settings.calibration, settings.preprocess)
        check_samples(SampleCheck(calibration, interface.client_inputs, needs_labels=False))
    return findings


def _onnx_files(graph: PreparedGraph, interface: Interface, settings: Settings) -> Contents:
    onnx = retyped(without_plugins(graph.model, interface), interface.client_types)
    # Triton's layout for external data: model.onnx is a folder, with the graph in it under the same name.
    prefix = f"{settings.version}/{MODEL_FILE}/" if onnx.external else f"{settings.version}/"
    return {prefix + name: path for name, path in onnx.files.items()}


def _files_beside_plans(graphs: Sequence[PreparedGraph], settings: Settings) -> Contents:
    """Return the calibration caches and the plugin libraries."""
    caches = {graph.calibration.name: graph.calibration for graph in graphs if graph.calibration}
    return {f"{settings.version}/{name}": path for name, path in (caches | plugin_files(settings.builder)).items()}


def _recipe(
    variant: Variant, served: Source, backend_name: Backend, interface: Interface, *, builds_plans: bool
) -> str:
    """Return the digest of all that the served graph or the plans are made from."""
    settings = variant.settings
    conversion = conversion_recipe(variant) if variant.precision != "fp32" else None
    plugins = [path_digest(path) for path in settings.builder.plugins] if builds_plans else []
    parts = [
        served.digest,
        backend_name,
        variant.precision,
        profiles_text(interface.profiles),
        plan_options(settings.builder),
        plugins,
        conversion,
    ]
    if settings.shape_values:
        parts.append(ranges_text(interface.shape_tensors))
    if interface.client_types:
        parts.append(interface.client_types.model_dump())
    return digest_of(parts)


def prepare_what_builds(
    variant: Variant, repo_settings: RepositorySettings, repository: Path, refused: list[Build]
) -> list[PreparedModel]:
    """Prepare the variant without the architectures that the target refuses, and add those to `refused`."""

    def attempt(archs: tuple[str, ...]) -> PreparedModel | Finding:
        try:
            return prepare_model(variant.with_settings(arch=archs), repo_settings, repository)
        except TargetRefuses as error:
            return error.finding

    archs, backend_name = variant.settings.arch, choose_backend(variant, repo_settings)[0]
    whole = attempt(archs)
    if isinstance(whole, PreparedModel):
        return [whole]
    by_arch = {arch: attempt((arch,)) for arch in archs} if backend(backend_name).serves == "plans" else {}
    for arch, result in (by_arch or {"": whole}).items():
        if isinstance(result, Finding):
            refused.append(
                Build(
                    name=variant.build_name(repo_settings.triton, arch),
                    model=variant.name,
                    backend=backend_name,
                    precision=variant.settings.arch_precision.get(arch, variant.precision),
                    triton=repo_settings.triton,
                    arch=arch or None,
                    status="failed",
                    detail=f"{result.message} {result.remedy}",
                )
            )
    accepted = tuple(arch for arch, result in by_arch.items() if isinstance(result, PreparedModel))
    if not accepted:
        return []
    prepared = attempt(accepted)
    return [prepared] if isinstance(prepared, PreparedModel) else []


def _with_conversion(record: OnnxRecord, variant: Variant, graphs: Sequence[PreparedGraph], folder: Path) -> OnnxRecord:
    """Add what validation needs to simulate the same conversion."""
    settings = variant.settings
    if variant.precision == "fp32" and not settings.arch_precision:
        return record
    quantization = settings.quantization
    if repair := next((graph.repair for graph in graphs if graph.repair), None):
        quantization = quantization.updated(method=repair.method, keep=(*quantization.keep, *repair.keep))
    record = record.updated(quantization=quantization)
    if not settings.calibration or is_calibration_cache(settings.calibration):
        return record
    samples = Samples(settings.calibration)
    return record.updated(calibration=refer_to_file(samples.file, folder), calibration_function=samples.function)


def _only_for_plans(variant: Variant) -> Iterator[Finding]:
    """Note the settings that only plans use. They are allowed, so that one spec suits machines with no GPU too."""
    for key in ("arch_precision", "arch_keep"):
        if getattr(variant.settings, key):
            message = f"`{key}` does not apply, since ONNX Runtime serves one graph on every architecture."
            yield Finding("only-for-plans", "info", variant.name, message, "Build plans with --backend tensorrt.")


def _sample_path(settings: Settings) -> Path | None:
    """Return `data`, or else the calibration samples, since a calibrated model is far off on generated inputs."""
    if settings.data is None and settings.calibration and not is_calibration_cache(settings.calibration):
        return settings.calibration
    return settings.data


def runtime_of(repo_settings: RepositorySettings) -> TritonRelease | None:
    """Return the Triton release that will load the ONNX file. A local image of it overrides the table of releases."""
    if not repo_settings.triton and not repo_settings.image:
        return None
    listed = release(repo_settings.triton or "")
    if repo_settings.image or repo_settings.server_kind == "docker" or not listed.onnxruntime:
        return as_probed(listed, repo_settings.image or stock_image(listed, [gpu.arch for gpu in local_gpus()]))
    return listed
