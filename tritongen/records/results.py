"""What one command did and measured. `--format json` prints this record."""

import platform
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal, Self

from pydantic import Field, FiniteFloat, model_validator

from tritongen.findings import Finding
from tritongen.records import older
from tritongen.records.base import Precision, Record, RecordModel, Status
from tritongen.records.bundle import Bundle
from tritongen.records.cache import CacheUse
from tritongen.records.capacity import Bottleneck, Limit, Probe
from tritongen.records.checks import Kind, Tolerance
from tritongen.records.choices import PrecisionChoice
from tritongen.records.comparison import Answers, Comparison, Nearer
from tritongen.records.engine import Difference, Expectation, Explanation, Summary
from tritongen.records.faults import Fault
from tritongen.records.interface import Tensor
from tritongen.records.releases import LiveComparison, LiveModel, Proof
from tritongen.version import __version__

# The names of two gates.
SPEED = "speed"
UNDER_LOAD = "answers under load"
# The names of the checks that replay a recording: its samples, and its other requests.
RECORDED = "recorded answers"
RECORDED_SIZES = "recorded sizes"


class Build(RecordModel):
    """One cell of the build matrix."""

    name: str
    model: str
    backend: str
    precision: Precision
    triton: str | None = None
    tensorrt: str | None = None
    arch: str | None = None
    gpu: str | None = None
    status: Literal["built", "cached", "failed", "not run", "to build"]
    detail: str = ""
    seconds: float = 0
    command: str | None = None


class ServedModel(RecordModel):
    """What a client sends and receives."""

    name: str
    max_batch_size: int
    batching: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


class ServerInfo(RecordModel):
    kind: Literal["embedded", "docker", "binary", "url"]
    version: str
    detail: str = ""
    """The image, path or address, or the embedded server's runtime."""
    substitutions: tuple[str, ...] = ()
    """For the embedded server, a sentence on each part of the Triton release that another version stood in for."""


class Evidence(RecordModel):
    """Which artifact ran, and where."""

    model: str
    source_model: str | None = None
    backend: str
    precision: Precision | None = None
    triton: str | None = None
    tensorrt: str | None = None
    arch: str | None = None
    device: str | None = None
    """'cpu', a GPU's name, or 'gpu' where a remote server does not say which."""
    server: ServerInfo | None = None
    version: int | None = None
    """The model's version in Triton."""
    artifact_digest: str | None = None
    """The digest of the plan or the ONNX graph alone."""
    model_digest: str | None = None
    """The digest of all that Triton loads for the model. None if that is not known, as on a server given by URL."""
    weights_digest: str | None = None
    """The same digest without the config and the labels."""
    spec_digest: str | None = None
    """The `spec_digest` of the model's record, which also covers its samples, limits and gates."""
    samples_digest: str | None = None
    sample_origin: Literal["real", "generated"] | None = None
    """Whether the model was sent the user's samples or generated ones. None if it was sent nothing."""
    simulated: bool = False
    """True if ONNX Runtime computed the lower precision, which predicts TensorRT's accuracy but does not prove it."""
    load_seconds: float | None = None


class OutputScore(RecordModel):
    """One output compared with the reference. The limits of the plain measures are set only if the user stated them."""

    output: str
    passed: bool
    ratio: float | None = None
    """The error as a multiple of a right conversion's, in the part of the output where that is highest."""
    max_ratio: float | None = None
    error: float | None = None
    max_error: float | None = None
    cosine: float | None = None
    min_cosine: float | None = None
    agreement: float | None = None
    min_agreement: float | None = None
    fault: str | None = None
    """A difference that no tolerance covers, such as a wrong shape."""
    kind: Kind | None = None
    kind_reason: str | None = None
    channel_error: float | None = None
    max_channel_error: float | None = None
    channel: tuple[int, int] | None = None
    """The axis and the index of a channel that failed."""
    changed: float | None = None
    """The share of a client's decisions that differ from the reference's."""
    max_changed: float | None = None
    sample: int | None = None
    """The sample that shows the failure best, counted from 0 among those of the check."""
    detail: str = ""
    unproven: str | None = None
    """Why this comparison could not have shown a model that ignores its input."""


class AxisCoverage(RecordModel):
    """The sizes at which one dynamic axis was validated."""

    name: str
    profile: int
    min: int
    max: int
    tried: tuple[int, ...]
    rejected: tuple[int, ...] = ()
    """The sizes that the source model itself does not take."""
    widest_gap: int
    """The largest difference between two neighbours among those sizes and the ends of the range."""


class Check(RecordModel):
    name: str
    status: Status
    detail: str = ""
    samples: int = 0
    outputs: tuple[OutputScore, ...] = ()
    replay: str | None = None
    """For a failure: the command that sends its request again."""


class MetricResult(RecordModel):
    """A task metric of the served model and of the source model, on the same samples."""

    name: str
    status: Status
    value: float
    reference: float
    drop: float
    drop_interval: tuple[float, float]
    """The 95% confidence interval of `drop`, from a paired bootstrap."""
    max_drop: float | None = None
    min: float | None = None
    samples: int
    classes: tuple["ClassChange", ...] = ()
    """The classes, with those that lost most first."""
    chance: float | None = None
    """The score that guessing would reach. It is set only if the model is no better."""
    label_shift: int | None = None
    """Set where the model's classes match the labels once this number is added to the labels."""
    output: str | None = None
    is_estimate: bool = False
    """True where there are no labels, and the drop is estimated from how the answers differ."""
    samples_needed: int | None = None
    """For an inconclusive result: about how many samples would settle it."""

    @property
    def is_below_min(self) -> bool:
        return self.min is not None and self.value < self.min

    @property
    def is_likely_missed(self) -> bool:
        return self.status == "inconclusive" and self.max_drop is not None and self.drop > self.max_drop


class ClassChange(RecordModel):
    name: str
    recall: float
    reference: float
    samples: int


class Conversion(RecordModel):
    """What lowering a model's precision changed, and how the result did in ONNX Runtime."""

    model: str = ""
    precision: Precision
    archs: tuple[str, ...] = ()
    """The architectures whose plans are built from it. Empty for ONNX Runtime."""
    nodes: int
    """The number of nodes that were converted or quantized."""
    fp32: dict[str, str] = {}
    """Nodes that stay in FP32, with the reason."""
    unquantized: dict[str, str] = {}
    """In INT8 and FP8, the layers with weights that are not quantized, with the reason."""
    kept: tuple[str, ...] = ()
    is_repaired: bool = False
    masks: int = 0
    method: str | None = None
    quantized_share: float | None = None
    """The quantized share of the multiplications in layers with weights. None if some layer's cannot be counted."""
    smoothed: int = 0
    attention: int = 0
    simulated: Check | None = None
    metrics: tuple[MetricResult, ...] = ()

    def is_for(self, arch: str | None) -> bool:
        return not (arch and self.archs) or arch in self.archs


class Replay(RecordModel):
    """A model's answers compared with those in a recording."""

    status: Status
    answers: Answers
    detail: str
    nearer: Nearer | None = None
    """For changed answers: which are nearer to the source model's. None if there is no source."""

    @property
    def sentence(self) -> str:
        if self.answers != "changed":
            return self.detail
        nearer = f" The {self.nearer} answers are nearer to the source model." if self.nearer else ""
        if self.nearer == "neither":
            nearer = " The old and the new answers are about as far from the source model."
        return f"Its answers have changed: {self.detail.rstrip('.')}.{nearer}"


class Validation(Evidence):
    status: Status
    detail: str = ""
    checks: tuple[Check, ...] = ()
    metrics: tuple[MetricResult, ...] = ()
    reference_digest: str | None = None
    interface: ServedModel | None = None
    """The model's interface, as the server reports it."""
    scores: dict[str, FiniteFloat] = {}
    """Task metrics that were measured elsewhere, with no reference. Higher is better."""
    tolerance: Tolerance | None = None
    """The limits that the user stated, and in `max_changed` the budget of the estimates."""
    source_digest: str | None = None
    """The digest of the ONNX model that it was compared with."""
    pipeline: str | None = None
    """The framework's own pipeline, if it was compared with that."""
    inputs_digest: str | None = None
    """The digest of the user's samples without their labels."""
    coverage: tuple[AxisCoverage, ...] = ()
    left_out: tuple[str, ...] = ()
    """What the time budget or `--shape` kept from being tried."""
    is_partial: bool = False
    """Whether `left_out` includes some of the user's samples, or some sizes that the model serves."""
    has_reference: bool = True
    """False where its answers were compared only with themselves, or with a recording."""
    calls: tuple[str, ...] = ()
    """The models that its code called, at any depth. On a server given by URL, other clients can add to them."""
    replay: Replay | None = None
    follows_from: tuple[str, ...] = ()
    """For a failure: the steps or callees that failed first."""

    @property
    def statuses(self) -> list[tuple[str, Status]]:
        """The name and the status of each check and metric."""
        return [(result.name, result.status) for result in self.checks] + [
            (result.name, result.status) for result in self.metrics
        ]

    def followers_among(self, others: Sequence["Validation"]) -> str:
        """Return a sentence that names the models whose failure follows from this one's, if there are any."""
        names = sorted({other.model for other in others if self.model in other.follows_from})
        return f"These follow from it: {', '.join(names)}." if names else ""


class Gate(Evidence):
    """A requirement beside accuracy: a speed, an expectation of a plan, or right answers under load."""

    name: str
    status: Status
    least: float | None = None
    most: float | None = None
    """`least` and `most` are the gate's limits. They show whether a later run asked as much."""
    detail: str = ""

    @classmethod
    def of(cls, evidence: Evidence, name: str, status: Status, detail: str, **limits: float | None) -> Self:
        known = {key: getattr(evidence, key) for key in Evidence.model_fields}
        return cls.model_validate(known | limits | {"name": name, "status": status, "detail": detail})


class Latency(RecordModel):
    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float


class ServerTime(RecordModel):
    """Mean milliseconds for a request, from Triton's statistics."""

    queue: float
    copy_in: float
    compute: float
    copy_out: float


class GpuUse(RecordModel):
    memory_mb: float | None = None
    utilization: float | None = None
    power_w: float | None = None


class Measurement(Evidence):
    status: Status
    protocol: Literal["grpc", "http"]
    shared_memory: str = "none"
    concurrency: int
    """Requests in flight; in an open loop, their mean number."""
    rate: float | None = None
    arrival: str | None = None
    batch_size: int
    sequence_length: int | None = None
    """For a model that takes sequences. Each request is one step, and counts as one sample."""
    shapes: dict[str, tuple[int, ...]] = {}
    throughput: float
    """The throughput in samples a second."""
    throughput_interval: tuple[float, float]
    latency_ms: Latency
    server_ms: ServerTime | None = None
    achieved_batch_size: float | None = None
    gpu: GpuUse | None = None
    memory_mb: float | None = None
    """The memory in use on the GPU, or on a CPU, by the server."""
    requests: int
    errors: int
    checked: int = 0
    """The number of replies that were compared with the answer to the same request without load."""
    wrong: str | None = None
    seconds: float
    client_processes: int = 1
    client_busy: float = 0

    @property
    def margin(self) -> float:
        """Half the throughput's interval, as a share of it."""
        low, high = self.throughput_interval
        return (high - low) / 2 / max(self.throughput, 1e-9)


class Saturation(Measurement):
    """The load with the highest throughput, within the latency budget if there is one."""

    limited_by: Limit | None = None
    """The bottleneck. None if the load failed, or if the server keeps no statistics."""
    step: str | None = None
    """The model that is the bottleneck, if `limited_by` is `step`."""
    ladder: tuple[Bottleneck, ...] = ()


class Replicas(RecordModel):
    target_rate: float
    """Requests a second, each of `bench.batch_size` rows."""
    count: int
    is_confirmed: bool
    is_upper_bound: bool = False
    """Whether the search ran out of time, so that fewer replicas may be enough."""
    open_loop: Measurement
    """One replica under its share of the rate."""


class Capacity(Saturation):
    """The highest throughput of one replica, at the best batch size for a request."""

    single_row: Saturation | None = None
    is_lower_bound: bool = False
    """Whether the search ran out of time before the throughput had levelled off."""
    replicas: Replicas | None = None
    tried: tuple[Probe, ...] = ()

    @property
    def measurements(self) -> list[Measurement]:
        """The closed loops, and an open one whose replies were wrong. Overloading one is no fault of the model."""
        measurements: list[Measurement] = [self]
        if self.single_row:
            measurements.append(self.single_row)
        if self.replicas and self.replicas.open_loop.wrong:
            measurements.append(self.replicas.open_loop)
        return measurements


class Speedup(RecordModel):
    model: str
    baseline: str
    status: Status
    ratio: float
    interval: tuple[float, float]
    """The 99% confidence interval of `ratio`."""
    min_speedup: float
    concurrency: int
    pairs: int
    baseline_release: str | None = None
    """The baseline's Triton release, if the baseline is the same model on another one."""


class Setting(RecordModel):
    """A point that `tune` measures. With no instances given, it is the model's config as it is."""

    concurrency: int
    instances: int = 0
    batch_size: int = 0
    delay_us: int = 0
    cuda_graphs: bool = False

    def __str__(self) -> str:
        parts = [f"instances {self.instances}"] if self.instances else ["its own config"]
        if self.batch_size:
            parts += [f"batches of {self.batch_size}", f"delay {self.delay_us} us"]
        if self.cuda_graphs:
            parts.append("CUDA graphs")
        return ", ".join([*parts, f"concurrency {self.concurrency}"])


class Trial(RecordModel):
    setting: Setting
    throughput: float = 0
    p99_ms: float = 0
    memory_mb: float | None = None
    failure: str | None = None
    crashed: bool = False
    """Whether the server died or hung with this setting."""


class Tuning(RecordModel):
    model: str
    trials: tuple[Trial, ...]
    front: tuple[Trial, ...]
    best: Trial
    current: Trial
    config: dict[str, Any]
    """The fields that the best replaces; none if the config as it was is the best."""
    applied: bool


class TuningJournal(Record):
    """The trials of an unfinished search."""

    kind: Literal["tuning"] = "tuning"
    trials: tuple[Trial, ...]


class MatrixEntry(RecordModel):
    """One job of a CI matrix."""

    arch: str
    capability: str
    triton: str | None = None
    models: tuple[str, ...]


class Capability(RecordModel):
    name: str
    available: bool
    detail: str = ""
    remedy: str = ""


class Caveat(RecordModel):
    """Something that keeps a command from being a plain pass, and that no other part of its record holds."""

    subject: str
    status: Status
    """'failed' is an objection to a `publish`, which fails it only if no option overrode it."""
    detail: str


class Results(Record):
    kind: Literal["results"] = "results"
    command: str
    tritongen: str = __version__
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    host: str = Field(default_factory=platform.node)
    exit_code: int = 0
    is_dry_run: bool = False
    """Set where a build was only shown, so that nothing was asked to be proven."""
    repository: str | None = None
    path: str | None = None
    """The file that the command wrote: these results, or the spec of `init`."""
    findings: tuple[Finding, ...] = ()
    reports: tuple[str, ...] = ()
    """The report files that it wrote."""
    try_it: tuple[str, ...] = ()
    """After a `run`: shell commands that serve the repository and send a request to each service."""
    label: str | None = None
    """A name that stands for the Triton release in a comparison."""
    note: str | None = None
    """Where the figures come from, if tritongen did not measure them."""
    checked: int | None = None
    """The number of models that `lint` looked at."""
    capabilities: tuple[Capability, ...] = ()
    models: tuple[ServedModel, ...] = ()
    builds: tuple[Build, ...] = ()
    conversions: tuple[Conversion, ...] = ()
    choices: tuple[PrecisionChoice, ...] = ()
    validations: tuple[Validation, ...] = ()
    faults: tuple[Fault, ...] = ()
    measurements: tuple[Measurement, ...] = ()
    capacity: tuple[Capacity, ...] = ()
    speedups: tuple[Speedup, ...] = ()
    gates: tuple[Gate, ...] = ()
    caveats: tuple[Caveat, ...] = ()
    tunings: tuple[Tuning, ...] = ()
    summary: Summary | None = None
    """The summary of the first explanation."""
    explanations: tuple[Explanation, ...] = ()
    differences: tuple[Difference, ...] = ()
    expectations: tuple[Expectation, ...] = ()
    comparison: Comparison | None = None
    live: tuple[LiveModel, ...] = ()
    """What a destination serves."""
    evidence: tuple[Proof, ...] = ()
    """The validations that a `publish` rests on."""
    against_live: tuple[LiveComparison, ...] = ()
    candidates: tuple[str, ...] = ()
    """The models that a `publish` judged."""
    unchanged: dict[str, str] = {}
    """The models that were left out because a destination has them with proof, each with its `spec_digest`."""
    is_up_to_date: bool = False
    """Set where `run --since` found nothing to build, and on a comparison of only such runs."""
    matrix: tuple[MatrixEntry, ...] = ()
    manifests: tuple[dict[str, Any], ...] = ()
    """The Kubernetes Jobs that a dry run would submit."""
    bundle: Bundle | None = None
    cache: CacheUse | None = None
    parts: tuple["Results", ...] = ()
    """The records that were compared."""

    _from_older = model_validator(mode="before")(older.results)

    @property
    def passed(self) -> bool:
        return self.exit_code == 0
