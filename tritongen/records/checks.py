"""Settings about accuracy and speed. They are written in the spec, and kept in the repository's record."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from tritongen.records.base import AnyCase, SpecModel


def _count(value: object) -> bool | int:
    word = str(value).strip().lower()
    if word not in ("true", "false") and not word.isdecimal():
        raise ValueError(f"'{value}' is not true, false or a number of layers")
    return int(word) if word.isdecimal() else word == "true"


_Count = BeforeValidator(_count)

CalibrationMethod = Literal["max", "percentile", "entropy"]
SharedMemory = Literal["none", "system", "cuda"]


class Tolerance(SpecModel):
    """How far an output may be from the source model's. The default allows a few times a correct conversion's error."""

    max_error: float | None = Field(default=None, ge=0)
    """The highest relative L2 error that any row may have. It replaces the default rule."""
    min_cosine: float | None = Field(default=None, ge=-1, le=1)
    """The lowest cosine similarity that any row may have."""
    min_agreement: float | None = Field(default=None, ge=0, le=1)
    """The least share of values that must be equal, for integer, boolean and string outputs."""
    max_channel_error: float | None = Field(default=None, ge=0)
    """The highest error that any channel may have, as a share of its spread. It replaces the default rule."""
    max_changed: float | None = Field(default=None, ge=0, le=1)
    """The budget for the loss that is estimated without labels. Default: `max_drop`, or 0.01."""


Kind = Literal[
    "classes", "scores", "mask", "detections", "embedding", "regression", "values", "ranking", "keypoints", "constant"
]
BoxFormat = Literal["xyxy", "xywh", "cxcywh"]


class OutputKind(SpecModel):
    """What an output means to a client, if tritongen should not infer it; its `kind` alone is enough."""

    kind: Annotated[Kind, AnyCase]
    """The kind decides which of a client's decisions are judged.

    A `constant` is meant to be the same for every sample.
    """
    axis: int | None = None
    """For `classes`, `scores` and `mask`: the axis of the classes, with the batch on axis 0."""
    threshold: float | None = None
    """For `scores`, `mask` and `detections`: the score at which a client counts a result as positive."""
    group_size: Annotated[int, Field(ge=2)] | None = None
    """For `ranking` with one score a sample: how many consecutive samples belong to one query. Default: 10."""
    mask: str | Literal[False] | None = None
    """The input that is 0 at the padded positions of this output, which are then not judged; `false` for none."""
    scores: str | None = None
    """For `detections`, which is set on the output with the boxes: the output with their scores."""
    box_column: NonNegativeInt | None = None
    """For `detections`: the first of the four coordinates, counted from 0."""
    score_column: NonNegativeInt | None = None
    """For `detections`: the column with the score, where the boxes' output has it too."""
    box_format: Annotated[BoxFormat, AnyCase] | None = None
    """For `detections`: two corners, a corner and a size, or the centre and a size."""


KindAlone = BeforeValidator(
    lambda value: {"kind": value} if isinstance(value, str) else value,
    json_schema_input_type=OutputKind | Annotated[Kind, AnyCase],
)


class Metric(SpecModel):
    """A task metric, and its budget. Values and drops are shares: half a point is 0.005."""

    kind: Annotated[Literal["top_k", "macro_f1", "agreement", "cosine", "neighbours", "map", "r2", "custom"], AnyCase]
    """The metric. `top_k`, `macro_f1`, `map` and `r2` need labels; the others compare with the source model."""
    output: str | None = None
    """The output to score. Default: the first that fits."""
    k: PositiveInt | None = None
    """The number of top classes for `top_k` (default 1), or of neighbours for `neighbours` (default 10)."""
    pooling: Annotated[Literal["mean", "first", "none"], AnyCase] = "mean"
    """How `cosine` and `neighbours` make one vector of a sequence. `mean` skips what an input mask hides."""
    boxes: str = "boxes"
    """For `map`: the output with x1, y1, x2, y2. With `output`, one tensor holds those, a score and a class."""
    scores: str = "scores"
    """For `map`: the output with the scores."""
    classes: str = "labels"
    """For `map`: the output with the category ids."""
    function: str | None = None
    """For `custom`: `module:function`, called with a batch's outputs and labels; it returns a score for each row."""
    max_drop: float | None = Field(default=None, ge=0)
    """The most that the served model may lose against the source model."""
    min: float | None = None
    """The least that the served model must score."""

    @property
    def label(self) -> str:
        names = {
            "top_k": f"top-{self.k or 1}",
            "neighbours": f"neighbours@{self.k or 10}",
            "macro_f1": "macro-F1",
            "map": "mAP",
            "r2": "R²",
        }
        return names.get(self.kind) or (self.function or self.kind).rpartition(":")[2]

    @property
    def needs_labels(self) -> bool:
        return self.kind in ("top_k", "macro_f1", "map", "r2")

    @property
    def is_task(self) -> bool:
        """Whether the metric scores a model by itself. The others score it against a reference."""
        return self.needs_labels or self.kind == "custom"


class Quantization(SpecModel):
    """How a model is converted to a lower precision."""

    method: Annotated[CalibrationMethod, AnyCase] = "max"
    """How an activation's range is chosen from the calibration samples."""
    percentile: float = Field(default=99.99, gt=50, le=100)
    """The percentile of an activation's values that the `percentile` method takes as its range."""
    mode: Annotated[Literal["explicit", "implicit"], AnyCase] = "explicit"
    """`explicit` writes Q/DQ into the graph. `implicit` writes a calibration cache, for TensorRT 8 and 10."""
    attention: bool | None = None
    """Quantize the products inside attention. Default: in FP8, where the fused kernel is expected to pay."""
    smooth: bool = True
    """In INT8, move the outlier channels of an activation into the weights that read it."""
    keep: tuple[str, ...] = ()
    """ONNX nodes to keep in higher precision, by name or by a pattern with `*`."""
    repair: bool = False
    """If the budget is missed, build with the repair that is found, instead of only naming it."""


class Preprocess(SpecModel):
    """How an image file becomes an input.

    Without it, a folder of images is refused, since a wrong guess would not show.
    """

    resize: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    """The size to resize to: the length of the shorter side, or a height and a width."""
    crop: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    """The size of a centre crop: one side, or a height and a width."""
    crop_rounding: Literal["nearest", "down"] = Field("nearest", exclude_if=lambda value: value == "nearest")
    """How to round a crop that starts at half a pixel: `nearest` as torchvision and timm do, `down` as Transformers
    does.
    """
    interpolation: Annotated[Literal["bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"], AnyCase] = (
        "bilinear"
    )
    """The filter that `resize` uses."""
    color: Annotated[Literal["rgb", "bgr", "gray"], AnyCase] = "rgb"
    """The channels, and their order."""
    divide: PositiveFloat = 255
    """Pixels are divided by this first, unless the input is UINT8."""
    mean: tuple[float, ...] = (0,)
    """The value that is then subtracted, for each channel."""
    std: tuple[PositiveFloat, ...] = (1,)
    """The standard deviation that pixels are last divided by, for each channel."""
    layout: Annotated[Literal["nchw", "nhwc"], AnyCase] = "nchw"
    """The order of the axes."""


class Bench(SpecModel):
    """How speed is measured, and the gates that it must pass."""

    batch_size: PositiveInt = 1
    """The number of rows in each request."""
    sequence_length: Annotated[PositiveInt, Field(le=10_000)] = 20
    """The number of requests in each sequence, for a stateful model.

    Concurrent requests belong to different sequences.
    """
    rates: tuple[Annotated[float, Field(gt=0, le=1e6)], ...] = ()
    """Requests a second to send in an open loop, where latency counts from when a request was due."""
    arrival: Annotated[Literal["constant", "poisson"], AnyCase] = "poisson"
    """How the requests of `rates` are spaced in time."""
    capacity: bool | None = None
    """Search for the highest throughput. Default: true, unless the `bench` command is given its loads."""
    target_rate: Annotated[float, Field(gt=0, le=1e12)] | None = None
    """The requests a second that all replicas together must serve. The result then includes how many are needed."""
    protocol: Annotated[Literal["grpc", "http"], AnyCase] | None = None
    """The protocol of the client. Default: gRPC, or that of the server's URL."""
    shared_memory: Annotated[SharedMemory, AnyCase] = "none"
    """Pass tensors through shared memory instead of the socket."""
    margin: float = Field(default=0.05, gt=0, lt=1)
    """Stop once the 95% interval is within this share of the mean."""
    max_seconds: PositiveFloat = 6
    """The most seconds to measure one load. A result that has not reached `margin` by then is inconclusive."""
    processes: Annotated[PositiveInt, Field(le=256)] | None = None
    """The number of client processes. Default: one, doubled while they are the bottleneck, up to half the cores."""
    min_throughput: PositiveFloat | None = None
    """Gate: the least samples a second, at a load that also meets `max_p99_ms`."""
    max_p99_ms: PositiveFloat | None = None
    """Gate: the highest p99 latency, in milliseconds. The capacity search and `tune` also keep to it."""
    max_memory_mb: PositiveFloat | None = None
    """The memory budget of `tune`: the GPU's memory in use, or on a CPU, the server's."""
    baseline: str | None = None
    """Another model of the repository, or a variant of this one, to compare with in alternating runs."""
    min_speedup: PositiveFloat | None = None
    """Gate: the least throughput, as a multiple of the baseline's. Default: 0.95, which allows no regression."""


class Expect(SpecModel):
    """What each built plan must contain. `run` and `explain` fail if it does not."""

    sparse_kernels: Annotated[int | bool, _Count] = False
    """The least number of layers that run a sparse kernel; `true` is one."""
    fused_attention: Annotated[int | bool, _Count] = False
    """The least number of fused attention kernels; `true` is every block in the graph."""
    precision_share: float | None = Field(default=None, gt=0, le=1)
    """The least share of the time in layers that run in the precision that was asked for."""
