"""The keys of tritongen.yaml. Each attribute's docstring is its entry in the spec reference."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from tritongen.errors import BadInput, suggest
from tritongen.files.urls import is_remote
from tritongen.precisions import PrecisionName
from tritongen.records.base import AnyCase, Backend, Precision, SpecModel
from tritongen.records.checks import Bench, Expect, KindAlone, Metric, OutputKind, Preprocess, Quantization, Tolerance
from tritongen.records.interface import ShapeRange
from tritongen.records.model import Digest, FolderName, Name, Requirement
from tritongen.records.sequencing import Control
from tritongen.spec.paths import File, located
from tritongen.spec.servers import ServerName, parse_server
from tritongen.spec.shapes import parse_range
from tritongen.spec.steps import ListedStep
from tritongen.targets.arch import parse_arch
from tritongen.targets.releases import parse_release

MAX_BATCH_SIZE = 65536


def _listed(value: object) -> object:
    """Make a list of one value, a list, or text with commas."""
    items = value if isinstance(value, list | tuple) else [value]
    split = (re.split(r"[,;]", item) if isinstance(item, str) else [item] for item in items)
    return [item.strip() if isinstance(item, str) else item for part in split for item in part if item != ""]


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _source(text: str, info: ValidationInfo) -> str:
    return text if is_remote(text) else str(located(Path(text), info))


def _program(text: str, info: ValidationInfo) -> str:
    """Make a path absolute, and leave a word or a URL as it is."""
    return str(located(Path(text), info).absolute()) if "/" in text and "://" not in text else text


def _storage(text: str, info: ValidationInfo) -> str:
    if "://" in text and (not text.startswith("s3://") or "@" in text or "?" in text):
        raise ValueError("Storage is a folder or s3://BUCKET/PREFIX, with its credentials in the AWS_* variables")
    return text if "://" in text else str(located(Path(text), info).absolute())


def _sha256(text: str) -> str:
    digest = text.strip().lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise ValueError("A SHA-256 digest is 64 hexadecimal digits, as sha256sum prints them")
    return digest


def _metric(metric: Metric, info: ValidationInfo) -> Metric:
    """Look for a custom metric's file beside the spec. If it is not there, the module must be installed."""
    if metric.kind != "custom":
        return metric
    if not metric.function or ":" not in metric.function:
        raise ValueError("A custom metric needs `function`, written module:function")
    module, _, name = metric.function.rpartition(":")
    file = located(Path(module if module.endswith(".py") else f"{module.replace('.', '/')}.py"), info)
    return metric.updated(function=f"{file.absolute()}:{name}") if file.is_file() else metric


def _config(fields: object) -> dict[str, Any]:
    from tritongen import pbtxt  # Most specs pass nothing through.

    return pbtxt.checked_fields(fields)


def _source_alone(value: object) -> object:
    if value is None:
        return {}
    return {"source": value} if isinstance(value, str) else value


def _plain_numbers(versions: object) -> object:
    """Refuse versions that are not plain numbers. `1` and `01` would be one key, and one of them would be lost."""
    for key in versions if isinstance(versions, dict) else ():
        if not re.fullmatch(r"0|[1-9][0-9]{0,17}", str(key)):
            raise ValueError(f"'{key}' is not a version: write a whole number, with no prefix or leading zero")
    return versions


def _auto_alone(precisions: tuple[str, ...]) -> tuple[str, ...]:
    if "auto" in precisions and len(precisions) > 1:
        raise ValueError("`auto` chooses among all precisions, so it stands alone")
    return precisions


PrecisionOrAuto = Annotated[Literal[PrecisionName, "auto"], AnyCase]
Listed = BeforeValidator(_listed)
Unique = AfterValidator(lambda items: tuple(dict.fromkeys(items)))
OnnxSource = Annotated[str, BeforeValidator(_path_as_text), AfterValidator(_source)]
Sha256 = Annotated[str, AfterValidator(_sha256)]
Program = Annotated[str, AfterValidator(_program)]
Arch = Annotated[str, AfterValidator(parse_arch)]
ConfigFields = Annotated[dict[str, Any], PlainValidator(_config, json_schema_input_type=dict[str, Any] | str)]
Range = Annotated[ShapeRange, PlainValidator(parse_range, json_schema_input_type=str | list[int])]


class Builder(SpecModel):
    """How TensorRT plans are built."""

    kind: Annotated[Literal["api", "trtexec"], AnyCase] | None = None
    """The tool that builds the plans.

    Default: `trtexec` in an image; on the host, TensorRT's Python API if it can be imported, otherwise `trtexec`.
    """
    python: Program | None = None
    """The Python that has TensorRT. Default: the one that runs tritongen."""
    trtexec: Program | None = None
    """The path of a `trtexec` on this host, as on Jetson."""
    workspace_mb: PositiveInt | None = None
    """The most scratch memory that a layer may use, in MiB."""
    optimization_level: Annotated[int, Field(ge=0, le=5)] | None = None
    """How long TensorRT searches for fast kernels, from 0 (the quickest build) to 5. TensorRT's default is 3."""
    tf32: bool = True
    """Let FP32 matrix products run in TF32."""
    sparsity: bool = False
    """Allow sparse kernels for weights that are pruned 2:4."""
    disabled_tactic_sources: tuple[Annotated[Literal["cublas", "cublas_lt", "cudnn"], AnyCase], ...] = ()
    """Libraries whose kernels the plan may not use, which saves the server their memory. TensorRT 11 and RTX use
    none of them."""
    plugins: tuple[File, ...] = ()
    """Plugin libraries. They are copied into the repository, and the server gets the flag that loads them."""
    timing_cache: File | None = None
    """A folder of kernel timings, one file for each GPU and TensorRT, which shortens later builds."""
    hardware_compatibility: Annotated[Literal["ampere_plus", "same_compute_capability"], AnyCase] | None = None
    """With `ampere_plus`, one GPU builds a plan for every architecture from sm80 on, at some cost in speed."""
    version_compatible: bool = False
    """Let later TensorRT versions load the plan. The server must then allow plans to run code."""
    dla_core: NonNegativeInt | None = None
    """Build for this DLA core, with the GPU for the layers that it lacks."""
    flags: tuple[str, ...] = ()
    """Extra `trtexec` arguments, or, for the API, names of `BuilderFlag`s."""
    timeout: PositiveFloat = 3600
    """The time limit for building one plan, in seconds."""


class Checks(SpecModel):
    """How a model is validated. Python models and ensembles take these too."""

    data: File | None = None
    """The samples to probe, validate and measure the model with. Default: generated samples."""
    preprocess: Preprocess | None = None
    """How images in `data` and `calibration` become inputs, what a `decode_image` step does, and how UINT8
    pixels are scaled."""
    targets: File | None = None
    """The right answer for each sample in `data`: text, CSV, `.npy` or COCO JSON. Default: an array named
    `labels` beside the samples, or the images' subfolders."""
    expected: File | None = None
    """The outputs that each sample in `data` should get, in any format of samples. Default, for a Python model or an
    ensemble: the arrays in `data` that are named after its outputs."""
    metrics: tuple[Annotated[Metric, AfterValidator(_metric)], ...] = ()
    """Task metrics and their budgets. Default: with labels, top-1 and macro-F1, mAP or R², the first with a budget of
    0.01; otherwise cosine and agreement, with no budget."""
    max_drop: Annotated[float, Field(ge=0)] | None = None
    """The most that the first metric may drop. Above 0.01, it is also the share of decisions that may change."""
    tolerance: Tolerance = Tolerance()
    """How far the outputs may be from the source model's."""
    output_kinds: dict[str, Annotated[OutputKind, KindAlone]] = {}
    """The kind of each output, by name. Default: inferred from the source model's answers."""
    time_budget: PositiveFloat | None = None
    """The time limit for validating one model, in seconds. Default: no limit."""


def check_output_kinds(outputs: Sequence[str], checks: Checks) -> None:
    for name in checks.output_kinds:
        if name not in outputs:
            raise BadInput("spec-invalid", "output_kinds", f"'{name}' is not an output.", suggest(name, outputs))


class Settings(Checks):
    """A model's settings are allowed at the top of the spec, on a model and on a variant. The innermost wins."""

    backend: Backend | None = None
    """The backend that serves the model.

    Default: `tensorrt` if a builder and a GPU are available; then `tensorrt_rtx`, if it is installed, there is a GPU,
    and no Triton release, image or other server is named; otherwise `onnxruntime`.
    """
    precision: Annotated[
        tuple[PrecisionOrAuto, ...], Listed, Unique, Field(min_length=1), AfterValidator(_auto_alone)
    ] = ("fp32",)
    """The precisions to build.

    Several give one Triton model each, named `NAME_PRECISION`. With `auto`, each architecture gets the fastest
    precision that keeps the accuracy budget.
    """
    arch_precision: dict[Arch, Precision] = {}
    """Other precisions for single architectures, such as `sm75: fp16`. The model keeps one folder and one config."""
    quantization: Quantization = Quantization()
    """How the precision is lowered."""
    arch_keep: dict[Arch, tuple[str, ...]] = {}
    """For each architecture, the nodes that its plan keeps in higher precision, besides `quantization.keep`."""
    arch: Annotated[tuple[Arch, ...], Listed, Unique] = ()
    """The architectures to build plans for, as `sm89`, `8.9` or a GPU's name. Default: the GPUs present."""
    max_batch_size: Annotated[NonNegativeInt, Field(le=MAX_BATCH_SIZE)] | None = None
    """The largest batch, if the model proves safe up to it; 0 turns batching off. Default: the largest batch
    in `shapes`, or 8."""
    shapes: dict[str, Range] = {}
    """The shape of each input, by name: `MIN:OPT:MAX` or one shape, including the batch axis."""
    profiles: tuple[dict[str, Range], ...] = ()
    """Several optimization profiles, each written as `shapes` is. They replace `shapes`."""
    shape_values: dict[str, Range] = {}
    """The range of values of each input that holds sizes, such as the target of a Resize.

    Write `MIN:OPT:MAX`, as in `32x32:64x64:256x256`. A plan cannot be built without it.
    """
    tensor_types: dict[str, Annotated[Literal["uint8", "fp16", "int32"], AnyCase]] = {}
    """A smaller type for clients to use, by input or output name: `fp16` for FP32, `int32` for INT64, or `uint8` for
    images, which the graph then scales as `preprocess` says.
    """
    outputs: Annotated[tuple[str, ...], Listed, Unique, Field(min_length=1)] = ()
    """The outputs to serve. Default: all."""
    state: dict[str, str] = {}
    """For each state input, the output that gives its value in the next request of a sequence.

    Triton keeps these tensors, and clients send and receive only the others.
    """
    initial_state: dict[str, File] = {}
    """For an input in `state`, a `.npy` file with its value at the start of a sequence. Default: zeros."""
    controls: dict[str, Annotated[Control, AnyCase]] = {}
    """For each control input, the signal that Triton sends through it: the `start` or `end` of a sequence, whether the
    row is `ready`, or the sequence's id, `corrid`.
    """
    cuda_graphs: bool = False
    """Have the server replay plans as CUDA graphs, which helps small batches."""
    builder: Builder = Builder()
    """How plans are built."""
    fix_graph: bool = False
    """Correct wrong declarations and rewrite unsupported nodes in the served copy, instead of refusing the model or
    working around them.

    For ONNX Runtime, it also replaces TensorRT's NMS plugins.
    """
    reference: OnnxSource | None = None
    """An ONNX file or URL to validate against instead of the source, such as the same model without its plugins."""
    version: PositiveInt = 1
    """The version folder to write. Other versions stay."""
    labels: File | dict[str, File] | None = None
    """A file with one class name a line, or a mapping from output names to such files."""
    instances: Annotated[PositiveInt, Field(le=1024)] | None = None
    """The number of instances of the model on each device. Default: Triton's."""
    warmup: bool = True
    """Have Triton run a valid sample, at the smallest and largest batch, before it reports the model ready."""
    config: ConfigFields = {}
    """Any fields of Triton's model config, as a mapping or as pbtxt text. `input` and `output` entries merge
    by name; other fields replace the generated ones, and `null` removes one."""
    calibration: File | None = None
    """Samples to calibrate INT8 and FP8 with, or a TensorRT calibration cache."""
    bench: Bench = Bench()
    """How speed is measured, and the speed that is required."""
    expect: Expect = Expect()
    """What the built plans must contain, such as sparse kernels."""
    concurrency: Annotated[tuple[Annotated[PositiveInt, Field(le=4096)], ...], Listed, Unique] = ()
    """The numbers of concurrent requests to measure at. Default: 1 and 8."""

    @property
    def stated_profiles(self) -> tuple[dict[str, ShapeRange], ...]:
        return self.profiles or ((self.shapes,) if self.shapes else ())


class _VersionSettings(Checks):
    sha256: Sha256 | None = None
    """The digest that the ONNX file must have."""
    calibration: File | None = None
    """Samples to calibrate this version with."""
    quantization: Quantization = Quantization()
    """How the precision of this version is lowered."""
    arch_keep: dict[Arch, tuple[str, ...]] = {}
    """For each architecture, the nodes of this version that its plan keeps in higher precision."""
    fix_graph: bool = False
    """Correct wrong declarations, and rewrite nodes safely, in this version's copy."""


class Version(_VersionSettings):
    """One version of a model; its `source` alone is enough. All versions share one config."""

    source: OnnxSource
    """An ONNX file or an http(s) URL."""


class Model(Settings):
    source: OnnxSource | None = None
    """An ONNX file, an http(s) URL, `hf://ORG/NAME[@REVISION]`, or a folder that Transformers, Sentence Transformers or
    timm saved.

    The last two become a whole service, unless an ensemble uses the model. Give this or `versions`.
    """
    sha256: Sha256 | None = None
    """The digest that the ONNX file must have."""
    versions: Annotated[
        dict[PositiveInt, Annotated[Version, BeforeValidator(_source_alone, json_schema_input_type=Version | str)]],
        BeforeValidator(_plain_numbers),
    ] = {}
    """The source of each version, by number. All are served, unless `config` sets `version_policy`."""
    name: Name | None = None
    """The Triton model's name. Default: its key under `models`."""
    variants: dict[Name, Settings | None] = {}
    """Variants by name. Each becomes a Triton model named `NAME_VARIANT`, whose settings override the model's."""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.versions and (self.source or self.sha256):
            raise ValueError("With `versions`, each version has its own `source` and `sha256`; move them there")
        if not self.versions and not self.source:
            raise ValueError("The key 'source' is missing")
        return self


class ExistingVersion(_VersionSettings):
    """One version of an existing model; its `source` alone is enough. With no source, its files are copied."""

    source: OnnxSource | None = None
    """The ONNX file or URL to build this version from, in place of the model file that its folder has."""
    reference: OnnxSource | None = None
    """The ONNX model to validate a copied version against. `upgrade` rebuilds plans from it."""


class ExistingModel(Settings):
    """A model of any backend that keeps its own config and files. `tritongen init REPO` writes these entries.

    Its `config` is the whole config, and by default that of the folder. So it refuses `max_batch_size`, `labels`,
    `instances`, `warmup`, `cuda_graphs`, `version`, `state`, `initial_state`, `controls`, `tensor_types` and
    `outputs`, which shape a generated one.
    """

    folder: File
    """The model's folder in the existing repository. It is only read, and all its files are copied."""
    folder_digest: Digest | None = None
    """The digest of the folder when `init` read it. `publish` replaces the model only if it has not changed since."""
    config: ConfigFields = {}
    """The whole config, as a mapping or as pbtxt text. Default: the folder's config.pbtxt, or none if it has none."""
    versions: Annotated[
        dict[
            NonNegativeInt,
            Annotated[
                ExistingVersion, BeforeValidator(_source_alone, json_schema_input_type=ExistingVersion | str | None)
            ],
        ],
        BeforeValidator(_plain_numbers),
    ] = {}
    """The source of each version, by number; it may be empty. Default: the folder's versions, copied as they are."""
    source: OnnxSource | None = None
    """For a model with one version, the `source` of that version."""
    requirements: tuple[Requirement, ...] = ()
    """For a Python model, the packages that the embedded server installs for it."""
    calls: Annotated[tuple[FolderName, ...], Listed] = ()
    """For a Python model, the models that it calls through BLS, as under `python_models`."""


class PythonModel(Checks):
    """A model for Triton's Python backend, such as pre- or post-processing."""

    source: File
    """A file that defines `TritonPythonModel`, or a folder with a `model.py` and what that needs."""
    config: ConfigFields
    """Its Triton config, with at least `input` and `output`."""
    requirements: tuple[Requirement, ...] = ()
    """Packages that the embedded server installs for it. An image must bring its own."""
    calls: Annotated[tuple[FolderName, ...], Listed] = ()
    """The models that it calls through BLS. They are part of its proof, and are published and bundled with it."""
    shapes: dict[str, Range] = {}
    """The sizes to validate dynamic inputs at."""


class Ensemble(Checks):
    """A pipeline of models and built-in steps. Its inputs are the tensors that no step gives."""

    steps: Annotated[tuple[ListedStep, ...], Field(min_length=1)]
    """The steps. Triton orders models by the tensors that they share; list built-in steps in the order they run."""
    reference: OnnxSource | None = None
    """`hf://ORG/NAME[@REVISION]` or a saved folder. The ensemble must answer as that model's own pipeline does."""
    calibration: File | None = None
    """Samples to calibrate the models after a built-in step with, in the form of `data`. Default: `data`."""
    outputs: tuple[str, ...] = ()
    """The tensors that clients receive. Default: those that no step reads."""
    shapes: dict[str, Range] = {}
    """The sizes to validate dynamic inputs at."""
    config: ConfigFields = {}
    """Fields of Triton's model config, which replace the generated ones."""

    @property
    def has_built_in_steps(self) -> bool:
        return any(step.kind for step in self.steps)

    @model_validator(mode="after")
    def _check_calibration(self) -> Self:
        if self.calibration and not self.has_built_in_steps:
            raise ValueError("Only an ensemble with built-in steps passes `calibration` on; give it to the model")
        return self


class Toleration(SpecModel):
    """A Kubernetes toleration, written as in a pod's spec."""

    key: str | None = None
    """The taint's key. Without one, every taint matches."""
    operator: Literal["Equal", "Exists"] | None = None
    """How the taint is matched. Default: `Equal`."""
    value: str | None = None
    """The value that the taint must have, for `Equal`."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The effect to tolerate. Default: all."""


class Kubernetes(SpecModel):
    """The cluster that `runner: kubernetes` builds on."""

    storage: Annotated[str, AfterValidator(_storage)] | None = None
    """Where pods fetch models and leave plans: `s3://BUCKET/PREFIX`, or the folder where `volume_claim` is mounted
    on this machine."""
    volume_claim: str | None = None
    """A PersistentVolumeClaim that all nodes can write to."""
    context: str | None = None
    """The kubeconfig context to use. Default: the current one."""
    namespace: str | None = None
    """The namespace for the pods. Default: the context's."""
    node_selector: dict[str, str] = {}
    """Labels that a node must have, beside those of its architecture."""
    tolerations: tuple[Toleration, ...] = ()
    """Tolerations for the pods, besides the one for the `nvidia.com/gpu` taint."""
    image_pull_secrets: Annotated[tuple[str, ...], Listed] = ()
    """The names of the secrets to pull images with, in the pods' namespace."""
    service_account: str | None = None
    """The pods' service account. Its token is not mounted."""
    runtime_class: str | None = None
    """The pods' RuntimeClass, such as `nvidia`, if that is not the nodes' default."""
    resources: dict[Literal["requests", "limits"], dict[str, str]] = {}
    """The container's resources. A limit of one `nvidia.com/gpu` is added, unless a MIG instance is named."""
    user: PositiveInt | None = None
    """The pods' uid. Default: yours, or for root, 65534."""
    node_wait: PositiveFloat = 10
    """Seconds to wait for a node of the architecture to exist. An autoscaler needs several hundred."""
    queue_wait: PositiveFloat = 3600
    """Seconds to wait for a free GPU, and again for the pod to start."""

    @property
    def is_remote(self) -> bool:
        return "://" in (self.storage or "")


class RepositorySettings(SpecModel):
    """The settings of the whole repository. They are allowed only at the top of the spec."""

    output: File | None = None
    """The repository to write. Default: `model_repos/` and the first model's name."""
    triton: Annotated[str, AfterValidator(parse_release)] | None = None
    """The Triton release that will serve, such as `25.06`."""
    image: str | None = None
    """The Triton image. Default: `nvcr.io/nvidia/tritonserver:RELEASE-py3`."""
    server: Program | None = None
    """The server to validate and measure on: `embedded`, `docker`, the path of a `tritonserver`, or a URL."""
    runner: Annotated[Literal["local", "docker", "kubernetes"], AnyCase] | None = None
    """Where plans are built. With `kubernetes`, `run` and `upgrade` also validate there."""
    kubernetes: Kubernetes = Kubernetes()
    """The cluster, and what its pods need."""
    tools_image: str | None = None
    """An image with Triton and tritongen, to validate in on a cluster or a remote Docker host. `{release}` stands
    for the Triton release."""
    only_arch: Annotated[tuple[Arch, ...], Listed, Unique] = ()
    """Build only these of the architectures listed, as one job of a CI matrix does."""
    results: File | None = None
    """The folder for result records. Default: `REPO-results`, beside the repository."""
    dry_run: bool = False
    """Show what would be built, and write nothing."""
    strict: bool = True
    """Exit with 4 if anything that was asked for did not run, or is inconclusive."""

    @property
    def server_name(self) -> ServerName | None:
        return parse_server(self.server) if self.server else None

    @property
    def server_kind(self) -> str | None:
        return self.server_name.kind if self.server_name else None


class Spec(RepositorySettings, Settings):
    format_version: Annotated[int, Field(alias="schema", ge=1)] = 1
    """The version of the spec format."""
    models: dict[Name, Model] = {}
    """The models, by name."""
    existing_models: dict[FolderName, ExistingModel] = {}
    """Models that are taken over from an existing repository, by name."""
    python_models: dict[Name, PythonModel] = {}
    """Python models, by name."""
    ensembles: dict[Name, Ensemble] = {}
    """Ensembles, by name."""

    @property
    def names(self) -> set[str]:
        return {*self.models, *self.existing_models, *self.python_models, *self.ensembles}

    @model_validator(mode="after")
    def _check_models(self) -> Self:
        if not (self.models or self.existing_models or self.python_models):
            raise ValueError("The key 'models' is missing, or lists no model")
        return self
