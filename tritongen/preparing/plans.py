"""Prepares a model's TensorRT plan builds, one for each architecture."""

import dataclasses
from collections.abc import Mapping, Sequence

from tritongen import containers
from tritongen.errors import BadInput, NoGpu, TargetRefuses
from tritongen.findings import Finding
from tritongen.graph.for_plans import check_for_plans, plan_source
from tritongen.graph.source import Source
from tritongen.plans import trtexec
from tritongen.plans.builds import PlanBuild, check_arch, check_precision, default_archs
from tritongen.plans.limits import check_options
from tritongen.plans.requests import PreparedGraph, bound_datatype, builder_profiles
from tritongen.plans.toolchains import BuildEnvironment, Library, as_on_orin, find_environment
from tritongen.preparing.client_types import with_servable_shape_tensors
from tritongen.preparing.conversion_request import ConversionRequest
from tritongen.preparing.graphs import prepare_graph
from tritongen.preparing.plugins import check_plugins_kept, unconverted_graph
from tritongen.preparing.rewriting import rewritten_for_plans
from tritongen.records.base import Precision
from tritongen.records.interface import Interface, narrow_profiles
from tritongen.spec.matrix import Variant
from tritongen.spec.schema import RepositorySettings
from tritongen.targets.gpus import Gpu, local_gpus
from tritongen.targets.jetson import ORIN
from tritongen.targets.tensorrt import Feature


def prepare_plan_builds(
    variant: Variant, repo_settings: RepositorySettings, library: Library, model: Source, interface: Interface
) -> tuple[list[PlanBuild], list[PreparedGraph]]:
    check_for_plans(variant.name, interface)
    builder = variant.settings.builder
    has_gpus = repo_settings.runner == "kubernetes" or containers.is_remote() or bool(local_gpus())
    # An image is ten gigabytes, so it is pulled only if something can then be built.
    can_build = has_gpus or Feature.OFFLINE_BUILDS.is_in_any_version(library)
    pull = can_build and not repo_settings.dry_run
    environment = find_environment(library, builder, repo_settings, pull=pull, archs=variant.settings.arch)
    toolchain, gpus = environment.toolchain, environment.gpus()
    check_options(variant.name, environment, builder, interface, variant.precision)
    check_plugins_kept(variant, model, interface, toolchain)
    model, interface = rewritten_for_plans(variant, model, interface, toolchain)
    interface = with_servable_shape_tensors(variant.name, interface, toolchain)
    archs = _archs(variant, environment, gpus, dry_run=repo_settings.dry_run)
    is_remote = environment.is_cluster or containers.is_remote()
    if is_remote and toolchain.image and not repo_settings.image:
        _check_jetson_image(variant.name, archs, toolchain.image)
    precisions = {arch: variant.settings.arch_precision.get(arch, variant.precision) for arch in archs}
    for arch, precision in precisions.items():
        check_arch(variant.name, arch, environment, builder)
        check_precision(variant.name, arch, interface.precision if precision == "fp32" else precision)
    simulates = variant.simulates
    if simulates == "first" and not set(archs) <= {gpu.arch for gpu in local_gpus()}:
        simulates = "all"  # Some plan will not run here.
    request = ConversionRequest(variant, model, interface, variant.precision, toolchain, simulates)
    graphs, graph_for = _graphs(request, precisions)
    renamed = {}
    if toolchain.builder == "trtexec":
        named = builder_profiles(interface, is_calibrated=any(graph.calibration for graph in graphs))[0]
        renamed = trtexec.renames(list(named), [tensor.name for tensor in interface.inputs], toolchain.version)
    plan_builds = []
    for arch in archs:
        graph = graph_for[arch]
        graph = dataclasses.replace(graph, model=plan_source(graph.model, interface, renamed, toolchain))
        name = dataclasses.replace(
            variant, name=variant.name.removesuffix(f"_{variant.precision}"), precision=graph.precision
        ).build_name(repo_settings.triton, arch)
        arch_environment = environment
        if arch == ORIN and toolchain.image and not is_remote and all(gpu.arch != ORIN for gpu in gpus):
            arch_environment = as_on_orin(environment, repo_settings)
        plan_builds.append(PlanBuild(name, variant, arch, arch_environment, graph, interface, renamed, gpus))
    return plan_builds, graphs


def _archs(variant: Variant, environment: BuildEnvironment, gpus: Sequence[Gpu], *, dry_run: bool) -> Sequence[str]:
    """Return the architectures that the spec lists, or else those that can be built for."""
    if environment.is_cluster and dry_run and not variant.settings.arch:
        message = "A dry run does not ask the cluster which GPUs it has."
        raise BadInput("option-invalid", "--arch", message, "Name the architectures.")
    archs = variant.settings.arch or default_archs(environment, variant.precision, gpus)
    if not archs:
        reason = "no node has GPU Feature Discovery's labels" if environment.is_cluster else "this machine has none"
        message = f"TensorRT builds only on the GPU that the plan is for, and {reason}."
        remedy = "Build on a GPU, or use --backend onnxruntime. With --arch, --dry-run shows the commands."
        raise NoGpu("no-gpu", variant.name, message, remedy)
    return archs


def _check_jetson_image(name: str, archs: Sequence[str], image: str) -> None:
    """Refuse a remote build for Jetson Orin in an image that is not for Jetson.

    The image is chosen before another machine's GPUs are known, and one image builds for all of them.
    """
    if ORIN in archs and not image.endswith("-igpu"):
        message = f"Jetson Orin ({ORIN}) needs an image of its own on JetPack 6, and not {image}."
        remedy = f"Build for it alone with --arch {ORIN}, and for the others with their --arch. Or name an --image."
        raise TargetRefuses("arch-unsupported", name, message, remedy)


def _graphs(
    request: ConversionRequest, precisions: Mapping[str, Precision]
) -> tuple[list[PreparedGraph], dict[str, PreparedGraph]]:
    """Return the distinct graphs, and the graph for each architecture.

    Architectures with the same settings share one graph, and so its scales.
    """
    prepare = unconverted_graph if request.interface.obstacle else prepare_graph
    alike: dict[tuple[Precision, tuple[str, ...]], list[str]] = {}
    for arch, precision in precisions.items():
        alike.setdefault((precision, request.variant.settings.arch_keep.get(arch, ())), []).append(arch)
    graphs, graph_for = list[PreparedGraph](), dict[str, PreparedGraph]()
    for (precision, kept), archs in alike.items():
        graph = prepare(dataclasses.replace(request, variant=request.variant.keeping(kept), precision=precision))
        if graph.conversion:
            graph = dataclasses.replace(graph, conversion=graph.conversion.updated(archs=tuple(archs)))
        graphs.append(graph)
        graph_for |= dict.fromkeys(archs, graph)
    return graphs, graph_for


def with_full_batches(name: str, interface: Interface) -> Interface:
    """Widen every profile to `max_batch_size`.

    Triton batches requests up to that size at any shape, and a batch that fits no profile fails whole. Leaving dynamic
    batching out of the config would not help, since the TensorRT backend then adds it.
    """
    size = interface.max_batch_size
    narrow = narrow_profiles(interface.profiles, size)
    if not narrow:
        return interface
    ranges = [(tensor, sizes) for profile in narrow for tensor, sizes in profile.items()]
    tensor, least = min(ranges, key=lambda named: named[1].max[0])
    message = (
        f"Triton joins requests into batches of up to {size} rows at any shape, but the profile with {tensor}={least} "
        f"takes only {least.max[0]}. Each such profile is built for {size} rows, which needs more GPU memory."
    )
    remedy = f"To save that memory, set `max_batch_size: {least.max[0]}`, or make a variant of each profile."
    profiles = tuple(
        {tensor: sizes.updated(max=(size, *sizes.max[1:])) for tensor, sizes in profile.items()}
        if profile in narrow
        else profile
        for profile in interface.profiles
    )
    findings = (*interface.findings, Finding("profiles-uneven", "warning", name, message, remedy))
    return interface.updated(profiles=profiles, findings=findings)


def plan_findings(plan_builds: Sequence[PlanBuild]) -> list[Finding]:
    """Return what the plans' clients must know and cannot learn from the ONNX file."""
    plan_build = plan_builds[0]
    name, interface, toolchain = plan_build.variant.name, plan_build.interface, plan_build.environment.toolchain
    findings = list(plan_build.environment.findings)
    ranged = [(tensor, sizes) for tensor, sizes in interface.profiles[0].items() if sizes.min != sizes.max]
    if ranged and not interface.max_batch_size and not plan_build.variant.settings.stated_profiles:
        input_name, input_range = ranged[0]
        message = f"No range was given, so the plans accept '{input_name}' only as {input_range}."
        findings.append(Finding("shape-assumed", "warning", name, message, "Set the range with --shape."))
    for tensor in interface.inputs + interface.outputs:
        declared = interface.as_served(tensor).datatype
        bound = bound_datatype(declared, toolchain, is_input=tensor in interface.inputs)
        if bound != declared:
            message = f"TensorRT {toolchain.version} binds '{tensor.name}' as {bound}, not {declared}."
            findings.append(Finding("type-narrowed", "warning", name, message, f"Clients must use {bound}."))
    if plan_build.builder.sparsity and not interface.pruned_layers:
        message = "Sparse kernels are allowed, but no layer's weights are pruned 2:4 along the summed axis."
        findings.append(
            Finding("sparsity-unused", "warning", name, message, "Prune the model; `explain` shows each layer.")
        )
    elif interface.pruned_layers and not plan_build.builder.sparsity:
        message = f"Layers pruned 2:4: {interface.pruned_layers}. Sparse kernels are not allowed."
        findings.append(Finding("sparsity-off", "info", name, message, "Pass --sparsity, with fp16 or int8."))
    for old, new in plan_build.renamed.items():
        message = f"trtexec {toolchain.version} cannot name the input '{old}', so in the plans it is '{new}'."
        remedy = f"To keep the name, {plan_build.environment.way_to_the_api}."
        findings.append(Finding("input-renamed", "warning", name, message, remedy))
    return findings
