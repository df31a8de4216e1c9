"""The commands. Each hands its parameters to the Python function of its name, and shows what that returns."""

import time
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import tritongen
from tritongen.cli import options as o

app = typer.Typer(
    help="Turn ONNX models into Triton model repositories, and prove them on a running Triton.",
    epilog="Exit codes: 0 passed; 1 a check or a build failed; 2 bad input; 3 something is missing here.",
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

_GROUPED = {"builder_": "builder", "quantization_": "quantization", "bench_": "bench", "kubernetes_": "kubernetes"}
"""Options that are keys of a group in the spec: --builder-python is `builder: {python: ...}`."""


def _keywords(parameters: dict[str, Any]) -> dict[str, Any]:
    from tritongen.errors import BadInput
    from tritongen.spec.shapes import parse_option

    keywords: dict[str, Any] = {}
    for key, value in parameters.items():
        if value is None or key == "format":
            continue
        prefix = next((prefix for prefix in _GROUPED if key.startswith(prefix)), None)
        if prefix:
            keywords.setdefault(_GROUPED[prefix], {})[key.removeprefix(prefix)] = value
        else:
            keywords[key] = value
    if "arch_precision" in keywords:
        pairs = (pair for text in keywords["arch_precision"] for pair in text.split(","))
        keywords["arch_precision"] = dict(pair.partition("=")[::2] for pair in pairs)
    if "shapes" in keywords:
        try:
            keywords["shapes"] = dict(map(parse_option, keywords["shapes"]))
        except ValueError as error:
            message, _, remedy = str(error).partition(". ")
            raise BadInput("option-invalid", "--shape", f"{message}.", f"{remedy or 'Make it smaller'}.") from error
    return keywords


def _call(verb: str, parameters: dict[str, Any]) -> None:
    from tritongen.cli.output import progress_on_stderr, show

    with progress_on_stderr():
        results = getattr(tritongen, verb)(**_keywords(parameters))
    show(results, parameters["format"])
    raise typer.Exit(results.exit_code)


def _version(asked: bool) -> None:
    if asked:
        print(f"tritongen {tritongen.__version__}")
        raise typer.Exit


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version.")] = False,
) -> None:
    if context.invoked_subcommand is None:
        print(context.get_help())


@app.command()
def run(
    source: o.Source = None,
    output: o.Output = None,
    name: o.Name = None,
    backend: o.Backend = None,
    triton: o.Triton = None,
    image: o.Image = None,
    arch: o.Arch = None,
    precision: o.Precision = None,
    max_batch_size: o.MaxBatchSize = None,
    shapes: o.Shapes = None,
    fix_graph: o.FixGraph = None,
    labels: o.Labels = None,
    data: o.Data = None,
    targets: o.Targets = None,
    expected: o.Expected = None,
    max_drop: o.MaxDrop = None,
    time_budget: o.TimeBudget = None,
    calibration: o.Calibration = None,
    arch_precision: o.ArchPrecision = None,
    quantization_method: o.Method = None,
    quantization_repair: o.Repair = None,
    builder_kind: o.BuilderKind = None,
    builder_python: o.BuilderPython = None,
    builder_trtexec: o.Trtexec = None,
    builder_sparsity: o.Sparsity = None,
    builder_timeout: o.Timeout = None,
    runner: o.Runner = None,
    kubernetes_namespace: o.Namespace = None,
    kubernetes_storage: o.Storage = None,
    kubernetes_volume_claim: o.VolumeClaim = None,
    only_arch: o.OnlyArch = None,
    tools_image: o.ToolsImage = None,
    server: o.Server = None,
    headers: o.Headers = None,
    ca_cert: o.CaCert = None,
    load: o.Load = None,
    concurrency: o.Concurrency = None,
    bench_rates: o.Rates = None,
    bench_arrival: o.Arrival = None,
    bench_batch_size: o.BatchSize = None,
    bench_protocol: o.Protocol = None,
    bench_shared_memory: o.SharedMemory = None,
    bench_max_seconds: o.Seconds = None,
    bench_max_p99_ms: o.MaxP99 = None,
    bench_min_throughput: o.MinThroughput = None,
    bench_baseline: o.Baseline = None,
    bench_min_speedup: o.MinSpeedup = None,
    results: o.ResultsDir = None,
    dry_run: o.DryRun = None,
    strict: o.Strict = None,
    format: o.Format = "text",
) -> None:
    """Build a repository, serve it, validate it and measure it."""
    _call("run", locals())


@app.command()
def init(
    models: Annotated[list[str], typer.Argument(metavar="MODEL.onnx...", help="ONNX files or URLs.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The spec.")] = Path("tritongen.yaml"),
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    name: o.Name = None,
    backend: o.Backend = None,
    triton: o.Triton = None,
    arch: o.Arch = None,
    max_batch_size: o.MaxBatchSize = None,
    shapes: o.Shapes = None,
    fix_graph: o.FixGraph = None,
    data: o.Data = None,
    format: o.Format = "text",
) -> None:
    """Write a commented starter spec."""
    _call("init", locals())


@app.command()
def build(
    source: o.Source = None,
    output: o.Output = None,
    name: o.Name = None,
    backend: o.Backend = None,
    triton: o.Triton = None,
    image: o.Image = None,
    arch: o.Arch = None,
    precision: o.Precision = None,
    max_batch_size: o.MaxBatchSize = None,
    shapes: o.Shapes = None,
    fix_graph: o.FixGraph = None,
    labels: o.Labels = None,
    data: o.Data = None,
    targets: o.Targets = None,
    expected: o.Expected = None,
    max_drop: o.MaxDrop = None,
    time_budget: o.TimeBudget = None,
    calibration: o.Calibration = None,
    arch_precision: o.ArchPrecision = None,
    quantization_method: o.Method = None,
    quantization_repair: o.Repair = None,
    builder_kind: o.BuilderKind = None,
    builder_python: o.BuilderPython = None,
    builder_trtexec: o.Trtexec = None,
    builder_sparsity: o.Sparsity = None,
    builder_timeout: o.Timeout = None,
    runner: o.Runner = None,
    kubernetes_namespace: o.Namespace = None,
    kubernetes_storage: o.Storage = None,
    kubernetes_volume_claim: o.VolumeClaim = None,
    only_arch: o.OnlyArch = None,
    results: o.ResultsDir = None,
    dry_run: o.DryRun = None,
    strict: o.Strict = None,
    format: o.Format = "text",
) -> None:
    """Write a model repository."""
    _call("build", locals())


@app.command()
def lint(
    repository: o.Repository,
    triton: o.Triton = None,
    arch: Annotated[list[str] | None, typer.Option(metavar="LIST", help="The fleet: each must have a plan.")] = None,
    ignore: Annotated[list[str] | None, typer.Option(metavar="CODES", help="Rules to leave out.")] = None,
    fix: Annotated[bool, typer.Option("--fix", help="Apply the safe corrections to the configs.")] = False,
    autocomplete: Annotated[bool, typer.Option(help="Whether the server completes partial configs.")] = True,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    format: Annotated[Literal["text", "json", "sarif", "github"], typer.Option(case_sensitive=False)] = "text",
) -> None:
    """Find every load failure in any repository, with no GPU."""
    _call("lint", locals())


@app.command()
def serve(
    repository: o.Repository,
    name: o.Only = None,
    server: o.Server = None,
    triton: o.Triton = None,
    image: o.Image = None,
    builder_python: o.BuilderPython = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    http_port: Annotated[int, typer.Option(min=0, max=65535, metavar="PORT", help="0 for any.")] = 8000,
    grpc_port: Annotated[int, typer.Option(min=0, max=65535, metavar="PORT", help="0 for any.")] = 8001,
    strict: o.Strict = None,
    format: o.Format = "text",
) -> None:
    """Run Triton on a repository until Ctrl-C."""
    keywords = _keywords(locals())
    from tritongen.cli.output import progress_on_stderr, show_endpoint

    with progress_on_stderr(), tritongen.serve(**keywords) as endpoint:
        try:
            show_endpoint(endpoint, format)
            while not (ending := endpoint.ending()):
                time.sleep(0.5)
        except KeyboardInterrupt:
            return
        raise tritongen.Failed("server-died", "Triton", f"It {ending}", "Check its memory and the models.")


@app.command()
def validate(
    repository: o.Repository,
    name: o.Only = None,
    data: o.Data = None,
    shapes: o.Shapes = None,
    targets: o.Targets = None,
    expected: o.Expected = None,
    max_drop: o.MaxDrop = None,
    time_budget: o.TimeBudget = None,
    reference: o.Reference = None,
    replay: o.Replay = None,
    server: o.Server = None,
    triton: o.Triton = None,
    image: o.Image = None,
    builder_python: o.BuilderPython = None,
    headers: o.Headers = None,
    ca_cert: o.CaCert = None,
    load: o.Load = None,
    results: o.ResultsDir = None,
    strict: o.Strict = None,
    format: o.Format = "text",
) -> None:
    """Check the served answers against the source model's."""
    _call("validate", locals())


@app.command()
def bench(
    repository: o.Repository,
    name: o.Only = None,
    data: o.Data = None,
    shapes: o.Shapes = None,
    concurrency: o.Concurrency = None,
    bench_rates: o.Rates = None,
    bench_arrival: o.Arrival = None,
    bench_batch_size: o.BatchSize = None,
    bench_protocol: o.Protocol = None,
    bench_shared_memory: o.SharedMemory = None,
    bench_max_seconds: o.Seconds = None,
    bench_max_p99_ms: o.MaxP99 = None,
    bench_min_throughput: o.MinThroughput = None,
    bench_baseline: o.Baseline = None,
    bench_min_speedup: o.MinSpeedup = None,
    server: o.Server = None,
    triton: o.Triton = None,
    image: o.Image = None,
    builder_python: o.BuilderPython = None,
    headers: o.Headers = None,
    ca_cert: o.CaCert = None,
    load: o.Load = None,
    results: o.ResultsDir = None,
    strict: o.Strict = None,
    format: o.Format = "text",
) -> None:
    """Measure throughput and latency."""
    _call("bench", locals())


@app.command()
def tune(
    repository: o.Repository,
    name: o.Only = None,
    data: o.Data = None,
    shapes: o.Shapes = None,
    reference: o.Reference = None,
    concurrency: o.Concurrency = None,
    bench_batch_size: o.BatchSize = None,
    bench_protocol: o.Protocol = None,
    bench_shared_memory: o.SharedMemory = None,
    bench_max_seconds: o.Seconds = None,
    bench_max_p99_ms: o.MaxP99 = None,
    bench_max_memory_mb: o.MaxMemory = None,
    apply: Annotated[bool, typer.Option("--apply", help="Write the best config back.")] = False,
    server: o.Server = None,
    triton: o.Triton = None,
    image: o.Image = None,
    builder_python: o.BuilderPython = None,
    headers: o.Headers = None,
    ca_cert: o.CaCert = None,
    load: o.Load = None,
    results: o.ResultsDir = None,
    strict: o.Strict = None,
    format: o.Format = "text",
) -> None:
    """Find the fastest config within a latency budget."""
    _call("tune", locals())


@app.command()
def explain(
    path: Annotated[Path, typer.Argument(help="A repository, results, a plan, an ONNX file, layer info or a log.")],
    profile: Annotated[Path | None, typer.Option(metavar="FILE", help="From trtexec --exportProfile.")] = None,
    log: Annotated[Path | None, typer.Option(metavar="FILE", help="The verbose log of the build.")] = None,
    onnx: Annotated[Path | None, typer.Option(metavar="FILE", help="The model that it was built from.")] = None,
    against: Annotated[str | None, typer.Option(metavar="PATH", help="An engine or a model to compare with.")] = None,
    against_profile: Annotated[Path | None, typer.Option(metavar="FILE", help="That engine's profile.")] = None,
    name: o.Only = None,
    arch: o.Arch = None,
    measure: Annotated[
        bool | None, typer.Option(help="Run the plans to time them. Default: only those that this machine built.")
    ] = None,
    builder_python: o.BuilderPython = None,
    strict: o.Strict = None,
    format: o.Format = "text",
) -> None:
    """Show an engine's real precision, sparsity and fusion."""
    _call("explain", locals())


@app.command()
def compare(
    results: o.Records,
    output: o.Reports = None,
    baseline: Annotated[str | None, typer.Option(metavar="RELEASE", help="Default: the oldest.")] = None,
    max_regression: o.MaxRegression = None,
    min_speedup: o.LeastSpeed = None,
    strict: o.Strict = None,
    format: o.ReportFormat = "text",
) -> None:
    """Join records into a matrix, and flag regressions and outliers."""
    _call("compare", locals())


@app.command()
def upgrade(
    from_: Annotated[str, typer.Option("--from", metavar="SIDE", help="A release, an image, a Python or a URL.")],
    to: Annotated[str, typer.Option("--to", metavar="SIDE", help="The same, for the side to upgrade to.")],
    source: o.Source = None,
    output: o.Output = None,
    name: o.Name = None,
    backend: o.Backend = None,
    arch: o.Arch = None,
    precision: o.Precision = None,
    max_batch_size: o.MaxBatchSize = None,
    shapes: o.Shapes = None,
    fix_graph: o.FixGraph = None,
    labels: o.Labels = None,
    data: o.Data = None,
    targets: o.Targets = None,
    max_drop: o.MaxDrop = None,
    time_budget: o.TimeBudget = None,
    max_regression: o.MaxRegression = None,
    calibration: o.Calibration = None,
    arch_precision: o.ArchPrecision = None,
    builder_kind: o.BuilderKind = None,
    builder_sparsity: o.Sparsity = None,
    builder_timeout: o.Timeout = None,
    runner: o.Runner = None,
    kubernetes_namespace: o.Namespace = None,
    kubernetes_storage: o.Storage = None,
    kubernetes_volume_claim: o.VolumeClaim = None,
    only_arch: o.OnlyArch = None,
    tools_image: o.ToolsImage = None,
    server: o.Server = None,
    headers: o.Headers = None,
    ca_cert: o.CaCert = None,
    concurrency: o.Concurrency = None,
    bench_batch_size: o.BatchSize = None,
    bench_shared_memory: o.SharedMemory = None,
    bench_max_seconds: o.Seconds = None,
    min_speedup: o.LeastSpeed = None,
    results: o.ResultsDir = None,
    dry_run: o.DryRun = None,
    strict: o.Strict = None,
    format: o.ReportFormat = "text",
) -> None:
    """Try two releases side by side, and give one verdict."""
    _call("upgrade", locals())


@app.command()
def report(results: o.Records, output: o.Reports = None, format: o.ReportFormat = "text") -> None:
    """Render records as HTML, Markdown, JUnit, CSV or JSON."""
    output = output or (["report.html"] if format == "text" else [])
    _call("report", locals())


@app.command()
def merge(
    repositories: Annotated[list[Path], typer.Argument(metavar="REPO...", help="Repositories that tritongen built.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="REPO", help="The joined repository.")],
    format: o.Format = "text",
) -> None:
    """Join the repositories that several hosts built."""
    _call("merge", locals())


@app.command()
def matrix(
    source: o.Source = None,
    arch: o.Arch = None,
    triton: o.Triton = None,
    format: Annotated[Literal["text", "json", "github", "gitlab"], typer.Option(case_sensitive=False)] = "text",
) -> None:
    """List the architectures for GitHub Actions or GitLab."""
    _call("matrix", locals())


@app.command()
def publish(
    repository: o.Repository,
    destination: Annotated[str, typer.Argument(metavar="DESTINATION", help="A folder, or s3://BUCKET/PREFIX.")],
    results: Annotated[
        list[str] | None, typer.Option(metavar="DIR", help="Its records, beside those in REPO-results.")
    ] = None,
    name: o.Only = None,
    unvalidated: Annotated[bool, typer.Option("--unvalidated", help="Also copy what has no validation.")] = False,
    allow_inconclusive: Annotated[
        bool, typer.Option("--allow-inconclusive", help="Also copy what was validated but not proven.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only check that it may be published.")] = False,
    format: o.Format = "text",
) -> None:
    """Copy a validated repository to where Triton reads it."""
    _call("publish", locals())


@app.command()
def doctor(
    triton: o.Triton = None,
    image: o.Image = None,
    builder_python: o.BuilderPython = None,
    strict: Annotated[bool | None, typer.Option("--strict", help="Exit 3 if anything is missing.")] = None,
    format: o.Format = "text",
) -> None:
    """Show what this machine can build and serve."""
    _call("doctor", locals())
