"""The records inside a repository: one for each model folder, and one beside each plan."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, ModelWrapValidatorHandler, StringConstraints, model_validator

from tritongen.records import older
from tritongen.records.base import Backend, Precision, Record, RecordModel, Shape
from tritongen.records.checks import Bench, Expect, Metric, OutputKind, Preprocess, Quantization, Tolerance
from tritongen.records.interface import ConfigInterface, Interface, Profile, Tensor
from tritongen.records.steps import BuiltInStep, Folding, Tokenization

MODEL_RECORD = "tritongen.json"
HISTORY = "tritongen-releases.json"
"""The file that lists a model's releases at a destination."""


def _inside(path: str) -> str:
    parts = PurePosixPath(path).parts
    if not parts or path.startswith("/") or ".." in parts:
        raise ValueError(f"'{path}' is not a path inside the model's folder")
    return path


def valid_name(name: str) -> str:
    """Refuse a name that HTTP clients would percent-encode, since Triton would then not find the model."""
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
    """The first profile's `opt` shapes and the `opt` values of shape tensors, by the plan's names for them."""


class ModelRecord(Record):
    """What the records of all kinds of model have. config.pbtxt is rendered from the record alone.

    Loading gives one of the subclasses below.
    """

    kind: Literal["model"] = "model"
    name: FolderName
    """The Triton model's name."""
    model: str
    """The name in the spec, which its variants share."""
    version: int
    versions: tuple[int, ...] = ()
    """All the versions that were built together, where the spec lists them. Each has a record of its own."""
    backend: Backend | Literal["python", "ensemble"] | str
    """A model that was taken over may have any backend."""
    triton: str | None = None
    image: str | None = None
    interface: ConfigInterface
    recipe: str
    """The digest of what all plans of the model share. Plans of equal recipes can be merged."""
    spec_digest: str | None = None
    """The digest of all that the spec builds and judges it with, for `run --since`. None where that is not known."""
    labels: dict[str, InsidePath] = {}
    """Output name to label file."""
    config: dict[str, Any] = {}
    """The whole config, except in a model built from ONNX, where it holds the fields that the spec passes through."""
    tuned: dict[str, Any] = {}
    """Config fields that `tune --apply` wrote. They last until the model or its config is changed."""
    files: dict[InsidePath, str] = {}
    """The digest of each file that tritongen wrote in the folder."""

    # How the model is validated and measured. `repository/recorded_settings.py` writes these, and reads them back.
    data: FileRef | None = None
    data_function: str | None = None
    targets: FileRef | None = None
    expected: FileRef | None = None
    preprocess: Preprocess | None = None
    tokenizer: FileRef | None = None
    tokenization: Tokenization | None = None
    """With `tokenizer`: what a `tokenize` step does, or how the model after one reads samples of text."""
    metrics: tuple[Metric, ...] = ()
    max_drop: float | None = None
    tolerance: Tolerance = Tolerance()
    output_kinds: dict[str, OutputKind] = {}
    time_budget: float | None = None
    bench: Bench = Bench()
    expect: Expect = Expect()
    concurrency: tuple[int, ...] = ()

    @model_validator(mode="wrap")
    @classmethod
    def _load_as_its_kind(cls, stored: Any, validate: ModelWrapValidatorHandler["ModelRecord"]) -> "ModelRecord":
        if cls is not ModelRecord or not isinstance(stored, dict):
            return validate(stored)
        fields = older.model(stored)
        kind = _class_of(fields)
        for key in sorted(TakenOverOnnxRecord.model_fields.keys() - kind.model_fields.keys()):
            if fields.get(key):
                raise ValueError(f"'{key}' is a field of another kind of model")
        return kind.model_validate(fields)

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        """Check the name, unless the model was taken over and so keeps whatever name it had."""
        if not self.is_taken_over:
            valid_name(self.name)
        return self

    @property
    def is_taken_over(self) -> bool:
        return isinstance(self, TakenOverRecord)

    @property
    def listed_precision(self) -> Precision:
        """The precision that results show for the model. They show FP32 for one whose precision is not known."""
        return "fp32"

    @property
    def references(self) -> dict[str, FileRef]:
        """The inputs of the build that the record points at, by field."""
        return {key: value for key, value in self if isinstance(value, FileRef)}

    def source_name(self, served: str) -> str:
        """Return the name that a served input has in `interface`."""
        return served

    def plan_files(self, plan: PlanRecord) -> list[str]:
        """Return the names of the plan, its record, its log and its layer info."""
        return [name for name in self.files if name.startswith(f"{self.version}/model.{plan.arch}.")]


class OnnxRecord(ModelRecord):
    """A model that has an ONNX source. Triton serves it with ONNX Runtime, or as plans."""

    source: FileRef
    reference: FileRef | None = None
    """The ONNX model to validate against, where that is not the source."""
    interface: Interface
    precision: Precision
    quantization: Quantization | None = None
    """How tritongen lowered the precision, with any repair. Validation simulates the same conversion."""
    calibration: FileRef | None = None
    calibration_function: str | None = None
    folding: Folding | None = None
    """The steps that were appended to the graph. `source` is the model without them."""
    outputs: tuple[str, ...] = ()
    """The outputs of `source` that are served, where that is not all of them."""
    plans: tuple[PlanRecord, ...] = ()
    renamed: dict[str, str] = {}
    """Inputs that have another name in the plans than in the source."""
    cuda_graphs: bool = False
    instances: int | None = None
    warmup: bool = False

    @property
    def listed_precision(self) -> Precision:
        return self.precision

    @property
    def is_converted(self) -> bool:
        """Whether tritongen lowered the precision of the source."""
        return self.precision != self.interface.precision

    def source_name(self, served: str) -> str:
        return next((name for name, new in self.renamed.items() if new == served), served)


class PythonRecord(ModelRecord):
    """A model for Triton's Python backend."""

    requirements: tuple[Requirement, ...] = ()
    calls: tuple[FolderName, ...] = ()
    """The models that its code calls, as far as the spec declares them."""


class StepRecord(PythonRecord):
    """A Python model that tritongen wrote for a built-in step of an ensemble."""

    step: BuiltInStep


class EnsembleRecord(ModelRecord):
    pipeline: FileRef | None = None
    """The pretrained model whose own pipeline the ensemble must agree with."""
    pipeline_arguments: dict[str, Any] = {}


class TakenOverRecord(ModelRecord):
    """A model of any backend that was taken over from an existing repository. Nothing is generated for it.

    If tritongen had built it there, as a Python model, a step or an ensemble, it keeps the fields of that kind.
    """

    existing: Literal[True] = True
    inherited: Digest | None = None
    """The digest of the folder that it was taken over from. `publish` may replace a live model with that digest."""
    precision: Precision | None = None
    """None unless it was read from the model's ONNX file."""
    requirements: tuple[Requirement, ...] = ()
    calls: tuple[FolderName, ...] = ()
    step: BuiltInStep | None = None
    pipeline: FileRef | None = None
    pipeline_arguments: dict[str, Any] = {}

    @property
    def listed_precision(self) -> Precision:
        return self.precision or "fp32"


class TakenOverOnnxRecord(OnnxRecord, TakenOverRecord):
    """A model that was taken over, and that is built from an ONNX source or validated against one."""


AnyRecord = TypeVar("AnyRecord", bound=ModelRecord)


def _class_of(stored: dict[str, Any]) -> type[ModelRecord]:
    if stored.get("existing"):
        return TakenOverOnnxRecord if stored.get("source") else TakenOverRecord
    if stored.get("source"):
        return OnnxRecord
    if stored.get("step"):
        return StepRecord
    if stored.get("backend") == "ensemble":
        return EnsembleRecord
    if stored.get("backend") == "python":
        return PythonRecord
    return OnnxRecord  # Validation then reports that its source is missing.


def as_taken_over(record: ModelRecord) -> TakenOverRecord:
    """Return the record as that of a model which keeps its own config. No fact is lost."""
    if isinstance(record, OnnxRecord):
        return TakenOverOnnxRecord(**dict(record))
    return TakenOverRecord(**dict(record))


def plans_of(record: ModelRecord | None) -> tuple[PlanRecord, ...]:
    return record.plans if isinstance(record, OnnxRecord) else ()


def source_digest_of(record: ModelRecord | None) -> str | None:
    return record.source.digest if isinstance(record, OnnxRecord) else None


def requirements_of(record: ModelRecord | None) -> tuple[str, ...]:
    return record.requirements if isinstance(record, PythonRecord | TakenOverRecord) else ()


def calls_of(record: ModelRecord | None) -> tuple[str, ...]:
    return record.calls if isinstance(record, PythonRecord | TakenOverRecord) else ()


def step_of(record: ModelRecord | None) -> BuiltInStep | None:
    return record.step if isinstance(record, StepRecord | TakenOverRecord) else None
