"""The records inside a repository: one for each model folder, and one beside each plan."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, StringConstraints, model_validator

from tritongen.records.base import Backend, Precision, Record, RecordModel, Shape
from tritongen.records.checks import Bench, Expect, Metric, OutputKind, Preprocess, Quantization, Tolerance
from tritongen.records.interface import Interface, Profile, Tensor
from tritongen.records.steps import BuiltInStep, Folding, Tokenization

MODEL_RECORD = "tritongen.json"
HISTORY = "tritongen-releases.json"
"""The releases of a model at a destination."""


def _inside(path: str) -> str:
    parts = PurePosixPath(path).parts
    if not parts or path.startswith("/") or ".." in parts:
        raise ValueError(f"'{path}' is not a path inside the model's folder")
    return path


def valid_name(name: str) -> str:
    """Refuses names that HTTP clients would percent-encode, since Triton would then not find the model."""
    if not re.fullmatch(r"\w[\w.-]{0,127}", name, re.ASCII) or ".." in name:
        raise ValueError(
            f"'{name}' cannot name a model: use up to 128 ASCII letters, digits, '_', '-' and single dots, "
            "starting with a letter or a digit"
        )
    return name


def _folder_name(name: str) -> str:
    if not name or name.startswith(".") or "/" in name or not name.isprintable():
        raise ValueError(f"{name!r} cannot name a model's folder: it must be printable, with no '/' or leading dot")
    return name


InsidePath = Annotated[str, AfterValidator(_inside)]
Digest = Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")]
Name = Annotated[str, AfterValidator(valid_name)]
FolderName = Annotated[str, AfterValidator(_folder_name)]
Requirement = Annotated[str, StringConstraints(pattern=r"^\w[\w.,<>=!~*\[\] -]*$")]


class FileRef(RecordModel):
    """An input of the build. The digest identifies it; the location only helps to find it again."""

    location: str
    """A URL without credentials, `hf://NAME@COMMIT`, or a path relative to the model's folder."""
    digest: Digest


class Toolchain(RecordModel):
    """The TensorRT that built a plan, and so the only one that loads it."""

    library: Literal["tensorrt", "tensorrt_rtx"]
    version: str
    builder: Literal["api", "trtexec"] = "api"
    image: str | None = None


class PlanRecord(Record):
    kind: Literal["plan"] = "plan"
    arch: Annotated[str, StringConstraints(pattern="^sm[0-9]{2,3}$")]
    precision: Precision
    file: InsidePath
    digest: str
    key: str
    """The digest of everything that went into the plan."""
    toolchain: Toolchain
    gpu: str | None = None
    """The GPU it was built on; TensorRT-RTX needs none."""
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    profiles: tuple[Profile, ...]
    options: dict[str, Any] = {}
    opt_shapes: dict[str, Shape] = {}
    """By the plan's own names, the first profile's usual shapes, and the usual values of shape tensors."""


class ModelRecord(Record):
    """Everything that config.pbtxt is rendered from."""

    REFERENCES: ClassVar = (
        "source",
        "data",
        "targets",
        "expected",
        "tokenizer",
        "reference",
        "calibration",
        "pipeline",
    )
    """The fields that hold a `FileRef`."""

    kind: Literal["model"] = "model"
    name: FolderName
    """The Triton model's name."""
    model: str
    """The name in the spec, which its variants share."""
    version: int
    versions: tuple[int, ...] = ()
    """All the versions that were built together, where the spec lists them. Each has a record of its own."""
    existing: bool = False
    """Was it taken over from an existing repository? Then `config` is the whole config, and nothing is generated."""
    inherited: Digest | None = None
    """The digest of the folder that it was taken over from. A destination that still has that can be released into."""
    backend: Backend | Literal["python", "ensemble"] | str
    """A model that was taken over may have any backend."""
    precision: Precision
    triton: str | None = None
    image: str | None = None
    source: FileRef | None = None
    """The ONNX model. A Python model or an ensemble has none."""
    reference: FileRef | None = None
    """The ONNX model to validate against, where that is not the source."""
    pipeline: FileRef | None = None
    """For an ensemble: the pretrained model whose own pipeline it must agree with."""
    pipeline_arguments: dict[str, Any] = {}
    interface: Interface
    recipe: str
    """The digest of what all plans of the model share. Plans of equal recipes can be merged."""
    spec_digest: str | None = None
    """Of all that the spec builds and judges it with, for `run --since`. None where that is not known."""
    plans: tuple[PlanRecord, ...] = ()
    labels: dict[str, InsidePath] = {}
    """Output name to label file."""
    renamed: dict[str, str] = {}
    """Inputs that have another name in the plans than in the source."""
    requirements: tuple[Requirement, ...] = ()
    calls: tuple[FolderName, ...] = ()
    """The models that its code calls, as far as the spec declares them."""
    step: BuiltInStep | None = None
    folding: Folding | None = None
    """`source` is the model without it."""
    outputs: tuple[str, ...] = ()
    """The outputs of `source` that are served, where that is not all of them."""
    tokenizer: FileRef | None = None
    tokenization: Tokenization | None = None
    """With `tokenizer`: what a `tokenize` step does, or how the model after one reads samples of text."""
    cuda_graphs: bool = False
    instances: int | None = None
    warmup: bool = False
    config: dict[str, Any] = {}
    """Fields passed through from the spec."""
    data: FileRef | None = None
    data_function: str | None = None
    quantization: Quantization | None = None
    """How tritongen lowered the precision, with any repair. Validation simulates the same conversion."""
    calibration: FileRef | None = None
    calibration_function: str | None = None
    preprocess: Preprocess | None = None
    targets: FileRef | None = None
    metrics: tuple[Metric, ...] = ()
    max_drop: float | None = None
    tolerance: Tolerance = Tolerance()
    expected: FileRef | None = None
    output_kinds: dict[str, OutputKind] = {}
    time_budget: float | None = None
    bench: Bench = Bench()
    expect: Expect = Expect()
    tuned: dict[str, Any] = {}
    """Config fields that `tune --apply` wrote. They last until the model or its config is changed."""
    concurrency: tuple[int, ...] = ()
    files: dict[InsidePath, str] = {}
    """The digest of each file that tritongen wrote in the folder."""

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        """A model that was taken over keeps its name, whatever that is."""
        if not self.existing:
            valid_name(self.name)
        return self

    def plan_files(self, plan: PlanRecord) -> list[str]:
        """The plan, its record, its log and its layer info."""
        return [name for name in self.files if name.startswith(f"{self.version}/model.{plan.arch}.")]

    def source_name(self, served: str) -> str:
        return next((name for name, new in self.renamed.items() if new == served), served)
