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
from tritongen.records.canonical import profiles_text, ranges_text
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
    """Without plans, until those are built."""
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
    """`configured` holds the state and the controls of an existing model."""
    settings, folder = variant.settings, repository / variant.name
    check_writable(repository, variant.name)
    read_record(folder)
    source = open_source(variant.source, variant.sha256)
    if any(path.resolve().is_relative_to(folder.resolve()) for path in source.files.values()):
        message = f"It lies inside {folder}, which the build would replace."
        raise BadInput("output-invalid", source.location, message, "Build from a copy elsewhere, or change -o.")
    outputs = tuple(dict.fromkeys([*settings.outputs, *settings.state.values()])) if settings.outputs else ()
    original, source = source, with_outputs(folded(source, variant.folding), outputs, prunes=True)
    backend_name, findings = choose_backend(variant, repo_settings)
    serves_onnx = backend(backend_name).serves == "onnx"
    runtime, profiles = runtime_of(repo_settings) if serves_onnx else None, settings.stated_profiles
    sample_path = _sample_path(settings)
    samples = Samples(sample_path, settings.preprocess) if sample_path else None
    request = ProbeRequest(
        variant.name,
        profiles,
        settings.max_batch_size,
        settings.fix_graph,
        samples,
        runtime,
        settings.shape_values,
        sequencing=configured or sequencing_of_spec(variant.name, settings),
        backend=backend_name,
        reference=settings.reference,
    )
    interface = with_client_types(variant.name, interface_of(source, request), settings)
    refuse_squeezed_batch_axis(interface, builds_plans=not serves_onnx)
    findings += reference_findings(variant, interface, serves_onnx=serves_onnx)
    interface = interface if serves_onnx else with_full_batches(variant.name, interface)
    labels, contents = label_files(variant.name, interface, settings.labels)
    class_names = next((contents[file] for file in labels.values()), b"")
    assert isinstance(class_names, bytes)
    findings += check_data(settings, interface, class_names.decode().split("\n")[:-1])
    if variant.needs_calibration and settings.calibration and not is_calibration_cache(settings.calibration):
        calibration = Samples(settings.calibration, settings.preprocess)
        check_samples(SampleCheck(calibration, interface.client_inputs, needs_labels=False))
    served = edited(source, interface.edits)
    plan_builds: list[PlanBuild] = []
    if serves_onnx:
        findings += _only_for_plans(variant)
        graphs = [prepare_graph(ConversionRequest(variant, served, interface, variant.precision, None))]
        onnx = retyped(without_plugins(graphs[0].model, interface), interface.client_types)
        # Triton's layout for external data: model.onnx is a folder, with the graph in it under the same name.
        prefix = f"{settings.version}/{MODEL_FILE}/" if onnx.external else f"{settings.version}/"
        contents |= {prefix + name: path for name, path in onnx.files.items()}
    else:
        plan_builds, graphs = prepare_plan_builds(
            variant, repo_settings, cast(Library, backend_name), served, interface
        )
        interface = plan_builds[0].interface
        served = widened(served, interface.edits.widened)
        findings += plan_findings(plan_builds)
        caches = (graph.calibration for graph in graphs if graph.calibration)
        contents |= {f"{settings.version}/{path.name}": path for path in caches}
        contents |= {f"{settings.version}/{name}": path for name, path in plugin_files(settings.builder).items()}
    converted = conversion_recipe(variant) if variant.precision != "fp32" else None
    plugins = [path_digest(path) for path in settings.builder.plugins if plan_builds]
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
        recipe=digest_of(
            [
                served.digest,
                backend_name,
                variant.precision,
                profiles_text(interface.profiles),
                plan_options(settings.builder),
                plugins,
                converted,
                *([ranges_text(interface.shape_tensors)] if settings.shape_values else []),
                *([interface.client_types.model_dump()] if interface.client_types else []),
            ]
        ),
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


def prepare_what_builds(
    variant: Variant, repo_settings: RepositorySettings, repository: Path, refused: list[Build]
) -> list[PreparedModel]:
    """Leaves out the architectures that the target refuses, and adds a failed build to `refused` for each."""

    def judged(archs: tuple[str, ...]) -> PreparedModel | Finding:
        try:
            return prepare_model(variant.with_settings(arch=archs), repo_settings, repository)
        except TargetRefuses as error:
            return error.finding

    archs, backend_name = variant.settings.arch, choose_backend(variant, repo_settings)[0]
    whole = judged(archs)
    if isinstance(whole, PreparedModel):
        return [whole]
    apart = {arch: judged((arch,)) for arch in archs} if backend(backend_name).serves == "plans" else {}
    for arch, found in (apart or {"": whole}).items():
        if isinstance(found, Finding):
            refused.append(
                Build(
                    name=variant.build_name(repo_settings.triton, arch),
                    model=variant.name,
                    backend=backend_name,
                    precision=variant.settings.arch_precision.get(arch, variant.precision),
                    triton=repo_settings.triton,
                    arch=arch or None,
                    status="failed",
                    detail=f"{found.message} {found.remedy}",
                )
            )
    rest = tuple(arch for arch, found in apart.items() if isinstance(found, PreparedModel))
    return [model for model in ([judged(rest)] if rest else []) if isinstance(model, PreparedModel)]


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
    """They are not refused, since one spec may serve machines with and without a GPU."""
    for key in (key for key in ("arch_precision", "arch_keep") if getattr(variant.settings, key)):
        message = f"`{key}` does not apply, since ONNX Runtime serves one graph on every architecture."
        yield Finding("only-for-plans", "info", variant.name, message, "Build plans with --backend tensorrt.")


def _sample_path(settings: Settings) -> Path | None:
    """A calibrated model is far off on generated inputs, so without `data` it is judged on its calibration."""
    if settings.data is None and settings.calibration and not is_calibration_cache(settings.calibration):
        return settings.calibration
    return settings.data


def runtime_of(repo_settings: RepositorySettings) -> TritonRelease | None:
    """The release that will load the ONNX file. If its image is on this machine, that overrides the release table."""
    if not repo_settings.triton and not repo_settings.image:
        return None
    listed = release(repo_settings.triton or "")
    if repo_settings.image or repo_settings.server_kind == "docker" or not listed.onnxruntime:
        return as_probed(listed, repo_settings.image or stock_image(listed, [gpu.arch for gpu in local_gpus()]))
    return listed
