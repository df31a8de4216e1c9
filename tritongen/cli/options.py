"""Each option, declared once. A parameter's name is the keyword that the Python function takes."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option


def _option(flag: str, metavar: str | None, text: str) -> Any:
    return Option(*flag.split(), metavar=metavar, help=text, show_default=False)


Source = Annotated[
    list[str] | None, Argument(metavar="[SOURCE]...", help="ONNX files or URLs, or a spec. Default: tritongen.yaml.")
]
Repository = Annotated[Path, Argument(metavar="REPO", help="A Triton model repository.")]
Output = Annotated[Path | None, _option("--output -o", "REPO", "The repository. Default: model_repos/NAME.")]
Name = Annotated[str | None, _option("--name", "NAME", "The model's name. Default: the file's.")]
Only = Annotated[str | None, _option("--name", "NAME", "Only this model of the repository.")]
Backend = Annotated[str | None, _option("--backend", "NAME", "onnxruntime, tensorrt or tensorrt_rtx.")]
Triton = Annotated[str | None, _option("--triton", "YY.MM", "The Triton release that will serve.")]
Image = Annotated[str | None, _option("--image", "IMAGE", "A Triton image other than the release's own.")]
Arch = Annotated[list[str] | None, _option("--arch", "LIST", "GPU architectures: sm89, 8.9 or L4.")]
Precision = Annotated[list[str] | None, _option("--precision", "LIST", "fp32, fp16, bf16, int8 or fp8.")]
MaxBatchSize = Annotated[int | None, _option("--max-batch-size", "N", "The largest batch; 0 for none. Default: 8.")]
Shapes = Annotated[
    list[str] | None, _option("--shape", "NAME=SHAPE", "1x1:8x64:32x256 (min:opt:max) or one shape, batch included.")
]
FixGraph = Annotated[bool | None, _option("--fix-graph", None, "Correct wrong declarations, in the served copy.")]
Labels = Annotated[Path | None, _option("--labels", "FILE", "Class names, one a line.")]
Data = Annotated[Path | None, _option("--data", "FILE", "Samples: one array for each input, along axis 0.")]
Calibration = Annotated[Path | None, _option("--calibration", "FILE", "Samples to calibrate INT8 or FP8 with.")]
ArchPrecision = Annotated[list[str] | None, _option("--arch-precision", "ARCH=TYPE", "An exception, as in sm75=fp16.")]
Method = Annotated[str | None, _option("--method", "NAME", "Calibration by max, percentile or entropy.")]
Repair = Annotated[bool | None, _option("--repair", None, "Keep nodes in higher precision to meet the budget.")]
Targets = Annotated[Path | None, _option("--targets", "FILE", "The samples' labels: text, CSV or COCO JSON.")]
Expected = Annotated[Path | None, _option("--expected", "FILE", "The outputs that the samples should get.")]
TimeBudget = Annotated[float | None, _option("--time-budget", "SECONDS", "For one model's validation. Default: 60.")]
Replay = Annotated[Path | None, _option("--replay", "FILE", "Only send the request that a failed check saved.")]
MaxDrop = Annotated[float | None, _option("--max-drop", "SHARE", "The accuracy budget; half a point is 0.005.")]
BuilderPython = Annotated[str | None, _option("--builder-python", "PATH", "The Python that has TensorRT.")]
BuilderKind = Annotated[str | None, _option("--builder", "KIND", "api or trtexec.")]
Trtexec = Annotated[str | None, _option("--trtexec", "PATH", "A trtexec on this host.")]
Sparsity = Annotated[bool | None, _option("--sparsity", None, "Allow sparse kernels for 2:4 weights.")]
Timeout = Annotated[float | None, _option("--build-timeout", "SECONDS", "For each plan. Default: 3600.")]
Runner = Annotated[str | None, _option("--runner", "KIND", "Where plans are built: local, docker or kubernetes.")]
Server = Annotated[str | None, _option("--server", "KIND", "embedded, docker, a tritonserver's path, or a URL.")]
Headers = Annotated[list[str] | None, _option("--header", "'NAME: VALUE'", "Sent to a server given by URL.")]
CaCert = Annotated[Path | None, _option("--ca-cert", "FILE", "The CA of a grpcs:// or https:// server.")]
Load = Annotated[bool | None, _option("--load", None, "Allow loading models on a server given by URL.")]
Reference = Annotated[str | None, _option("--reference", "MODEL", "The ONNX model to compare with.")]
Concurrency = Annotated[list[str] | None, _option("--concurrency", "LIST", "Requests in flight. Default: 1,8.")]
BatchSize = Annotated[int | None, _option("--batch-size", "N", "Rows in each request. Default: 1.")]
Rates = Annotated[list[float] | None, _option("--rate", "N", "Requests a second, in an open loop. Repeatable.")]
Arrival = Annotated[str | None, _option("--arrival", "KIND", "With --rate: poisson or constant.")]
Protocol = Annotated[str | None, _option("--protocol", "NAME", "grpc or http.")]
SharedMemory = Annotated[str | None, _option("--shared-memory", "KIND", "none, system or cuda.")]
Seconds = Annotated[float | None, _option("--seconds", "N", "The longest to measure each load.")]
MinThroughput = Annotated[float | None, _option("--min-throughput", "N", "Gate: samples a second.")]
MaxP99 = Annotated[float | None, _option("--max-p99", "MS", "The highest p99 latency allowed.")]
MaxMemory = Annotated[float | None, _option("--max-memory", "MB", "The memory budget.")]
Baseline = Annotated[str | None, _option("--baseline", "NAME", "Another model to compare with, in turns.")]
MinSpeedup = Annotated[float | None, _option("--min-speedup", "RATIO", "Gate, against --baseline. Default: 0.95.")]
ResultsDir = Annotated[Path | None, _option("--results", "DIR", "Where records go. Default: REPO-results.")]
DryRun = Annotated[bool | None, _option("--dry-run", None, "Show what would be built, and write nothing.")]
Strict = Annotated[bool | None, _option("--strict", None, "Fail if anything did not run, or was inconclusive.")]
Format = Annotated[
    Literal["text", "json"], Option("--format", case_sensitive=False, help="json prints one object on stdout.")
]
Records = Annotated[list[str], Argument(metavar="RESULTS...", help="Records of results, or folders of them.")]
Reports = Annotated[
    list[str] | None, _option("--output -o", "FILE", "A report: .html, .md, .xml, .csv or .json. Repeatable.")
]
MaxRegression = Annotated[
    float | None, _option("--max-regression", "SHARE", "How far a score may fall from the baseline's. Default: 0.01.")
]
LeastSpeed = Annotated[float | None, _option("--min-speedup", "RATIO", "Against the baseline. Default: 0.95.")]
ReportFormat = Annotated[
    Literal["text", "json", "markdown", "junit", "csv", "html"],
    Option("--format", case_sensitive=False, help="What stdout gets."),
]
Namespace = Annotated[str | None, _option("--namespace", "NAME", "For Kubernetes Jobs. Default: the context's.")]
Storage = Annotated[str | None, _option("--storage", "PLACE", "Shared with the pods: s3://BUCKET/PREFIX, or a folder.")]
VolumeClaim = Annotated[str | None, _option("--volume-claim", "NAME", "The claim that holds the --storage folder.")]
ToolsImage = Annotated[str | None, _option("--tools-image", "IMAGE", "Triton and tritongen, to validate on nodes.")]
OnlyArch = Annotated[list[str] | None, _option("--only-arch", "LIST", "Only these of the spec's architectures.")]
