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
    """How far an output may be from the source model's. By default, a few times as far as a right conversion is."""

    max_error: float | None = Field(default=None, ge=0)
    """Highest relative L2 error of any row. It replaces the default rule."""
    min_cosine: float | None = Field(default=None, ge=-1, le=1)
    """Lowest cosine similarity of any row."""
    min_agreement: float | None = Field(default=None, ge=0, le=1)
    """Least share of equal values, for integer, boolean and string outputs."""
    max_channel_error: float | None = Field(default=None, ge=0)
    """Highest error of any channel, as a share of that channel's spread. It replaces the default rule."""
    max_changed: float | None = Field(default=None, ge=0, le=1)
    """The budget for the loss that is estimated without labels. Default: `max_drop`, or 0.01."""


Kind = Literal[
    "classes", "scores", "mask", "detections", "embedding", "regression", "values", "ranking", "keypoints", "constant"
]
BoxFormat = Literal["xyxy", "xywh", "cxcywh"]


class OutputKind(SpecModel):
    """What an output means to a client, where tritongen should not infer it. The kind alone may stand for this."""

    kind: Annotated[Kind, AnyCase]
    """It decides which of a client's decisions are judged. `constant` is rightly the same for every sample."""
    axis: int | None = None
    """For `classes`, `scores` and `mask`: the axis of the classes, with the batch on axis 0."""
    threshold: float | None = None
    """For `scores`, `mask` and `detections`: the score from which a client says yes."""
    group_size: Annotated[int, Field(ge=2)] | None = None
    """For `ranking` with one score a sample: how many consecutive samples belong to one query. Default: 10."""
    mask: str | Literal[False] | None = None
    """The input that is 0 at the padded positions of this output, which are then not judged; `false` for none."""
    scores: str | None = None
    """For `detections`, which is given on the output with the boxes: the output with their scores."""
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
    """`top_k`, `macro_f1`, `map` and `r2` need labels; the others compare with the source model."""
    output: str | None = None
    """The output to score. Default: the first that fits."""
    k: PositiveInt | None = None
    """For `top_k`, default 1; for `neighbours`, default 10."""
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
        """Does it score a model by itself? The others score it against a reference."""
        return self.needs_labels or self.kind == "custom"


class Quantization(SpecModel):
    """How a model is brought to a lower precision."""

    method: Annotated[CalibrationMethod, AnyCase] = "max"
    """How an activation's range is chosen from the calibration samples."""
    percentile: float = Field(default=99.99, gt=50, le=100)
    """For the `percentile` method."""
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
    """How an image file becomes an input. Without it, a folder of images is refused: a guess would be silent."""

    resize: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    """The shorter side, or height and width."""
    crop: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    """A centre crop."""
    crop_rounding: Literal["nearest", "down"] = Field("nearest", exclude_if=lambda value: value == "nearest")
    """Where the crop would start at half a pixel: `nearest` as in torchvision and timm, `down` as in Transformers."""
    interpolation: Annotated[Literal["bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"], AnyCase] = (
        "bilinear"
    )
    """For `resize`."""
    color: Annotated[Literal["rgb", "bgr", "gray"], AnyCase] = "rgb"
    """The channels, and their order."""
    divide: PositiveFloat = 255
    """Pixels are divided by this first, unless the input is UINT8."""
    mean: tuple[float, ...] = (0,)
    """Subtracted next, for each channel."""
    std: tuple[PositiveFloat, ...] = (1,)
    """Divided by last, for each channel."""
    layout: Annotated[Literal["nchw", "nhwc"], AnyCase] = "nchw"
    """The order of the axes."""


class Bench(SpecModel):
    """How speed is measured, and what it must be."""

    batch_size: PositiveInt = 1
    """Rows in each request."""
    sequence_length: Annotated[PositiveInt, Field(le=10_000)] = 20
    """For a model that takes sequences, the requests in each. Each request in flight belongs to another sequence."""
    rates: tuple[Annotated[float, Field(gt=0, le=1e6)], ...] = ()
    """Requests a second to send in an open loop, where latency counts from when a request was due."""
    arrival: Annotated[Literal["constant", "poisson"], AnyCase] = "poisson"
    """How those requests are spaced."""
    capacity: bool | None = None
    """Search for the most that the model serves. Default: yes, except for a `bench` that names its loads."""
    target_rate: Annotated[float, Field(gt=0, le=1e12)] | None = None
    """Requests a second that a fleet must serve. The capacity then comes with the number of replicas."""
    protocol: Annotated[Literal["grpc", "http"], AnyCase] | None = None
    """Default: gRPC, or that of the server's URL."""
    shared_memory: Annotated[SharedMemory, AnyCase] = "none"
    """Pass tensors through shared memory instead of the socket."""
    margin: float = Field(default=0.05, gt=0, lt=1)
    """Stop once the 95% interval is within this share of the mean."""
    max_seconds: PositiveFloat = 6
    """Stop after this long at each load, and call the result inconclusive."""
    processes: Annotated[PositiveInt, Field(le=256)] | None = None
    """Client processes. Default: one, doubled while they are the limit, up to half the cores."""
    min_throughput: PositiveFloat | None = None
    """Gate: samples a second, at a load that also meets `max_p99_ms`."""
    max_p99_ms: PositiveFloat | None = None
    """Gate, and the latency budget of the capacity and of `tune`."""
    max_memory_mb: PositiveFloat | None = None
    """The memory budget of `tune`: the GPU's memory in use, or on a CPU, the server's."""
    baseline: str | None = None
    """Another model of the repository, or variant of this one, to compare with in turns."""
    min_speedup: PositiveFloat | None = None
    """Gate: throughput as a multiple of the baseline's. Default: 0.95, which allows no regression."""


class Expect(SpecModel):
    """What each plan must turn out to have. `run` and `explain` fail if it does not."""

    sparse_kernels: Annotated[int | bool, _Count] = False
    """The least number of layers that run a sparse kernel; `true` is one."""
    fused_attention: Annotated[int | bool, _Count] = False
    """The least number of fused attention kernels; `true` is every block in the graph."""
    precision_share: float | None = Field(default=None, gt=0, le=1)
    """The least share of the time in layers that run in the precision that was asked for."""
