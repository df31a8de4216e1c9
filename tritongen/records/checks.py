"""Settings about accuracy. They are written in the spec, and kept in the repository's record."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from tritongen.records.base import AnyCase, Choice


class Tolerance(Choice):
    """How far an output may be from the source model's. Unset limits suit the precision and the device."""

    max_error: float | None = Field(default=None, ge=0)
    """Highest relative L2 error of any row."""
    min_cosine: float | None = Field(default=None, ge=-1, le=1)
    """Lowest cosine similarity of any row."""
    min_agreement: float | None = Field(default=None, ge=0, le=1)
    """Least share of equal values, for integer, boolean and string outputs."""


class Metric(Choice):
    """A task metric, and its budget. Values and drops are shares: half a point is 0.005."""

    kind: Annotated[Literal["top_k", "macro_f1", "agreement", "cosine", "neighbours", "map", "custom"], AnyCase]
    """`top_k`, `macro_f1` and `map` need labels; `agreement`, `cosine` and `neighbours` compare with the source."""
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
        }
        return names.get(self.kind) or (self.function or self.kind).rpartition(":")[2]


class Quantization(Choice):
    """How a model is brought to a lower precision."""

    method: Annotated[Literal["max", "percentile", "entropy"], AnyCase] = "max"
    """How an activation's range is chosen from the calibration samples."""
    percentile: float = Field(default=99.99, gt=50, le=100)
    """For the `percentile` method."""
    mode: Annotated[Literal["explicit", "implicit"], AnyCase] = "explicit"
    """`explicit` writes Q/DQ into the graph. `implicit` writes a calibration cache, for TensorRT 8.6 and 10."""
    attention: bool | None = None
    """Quantize the products inside attention. Default: in FP8, where the fused kernel is expected to pay."""
    smooth: bool = True
    """In INT8, move the outlier channels of an activation into the weights that read it."""
    keep: tuple[str, ...] = ()
    """ONNX nodes to keep in higher precision, by name or by a pattern with `*`."""
    repair: bool = False
    """If the budget is missed, build with the nodes that the search finds, instead of only naming them."""


class Preprocess(Choice):
    """How an image file becomes an input. Without it, a folder of images is refused: a guess would be silent."""

    resize: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    """The shorter side, or height and width."""
    crop: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    """A centre crop."""
    interpolation: Annotated[Literal["bilinear", "bicubic", "nearest"], AnyCase] = "bilinear"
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
