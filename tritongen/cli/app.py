"""The commands. Each calls the Python function of its name, and shows what that returns.

A command declares here only the parameters that are its own. It gets the shared ones from `tritongen.options`. The
functions below are only signatures and help: `bind` reads them, and their bodies never run.
"""

import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument

import tritongen
from tritongen.cli.binding import GroupedApp, GroupedCommand, Handler, Job, bind, option
from tritongen.options import Topic

_FORMAT = option("--format", "What stdout gets.", Topic.OUTPUT, case_sensitive=False)
Format = Annotated[Literal["text", "json"], _FORMAT]
ReportFormat = Annotated[Literal["text", "json", "markdown", "junit", "csv", "html"], _FORMAT]
Verbose = Annotated[bool, option("--verbose", "Show every table, also of what passed.", Topic.OUTPUT, "-v")]
Source = Annotated[
    list[str] | None,
    Argument(
        metavar="[SOURCE]...",
        help="ONNX files or URLs, hf://ORG/NAME, a saved model, or a spec. Default: tritongen.yaml.",
    ),
]
Repository = Annotated[Path, Argument(metavar="REPO", help="A Triton model repository.")]
Records = Annotated[list[str], Argument(metavar="RESULTS...", help="Records of results, or folders of them.")]
Output = Annotated[
    Path | None, option("--output REPO", "The repository. Default: model_repos/NAME.", Topic.FIRST, "-o")
]
Reports = Annotated[
    list[str] | None,
    option("--output FILE", "A report: .html, .md, .xml, .csv or .json. Repeatable.", Topic.FIRST, "-o"),
]
MaxRegression = Annotated[
    float | None, option("--max-regression SHARE", "How far a score may fall. Default: 0.01.", Topic.ACCURACY)
]
MinSpeedup = Annotated[
    float | None, option("--min-speedup RATIO", "Against the old model. Default: 0.95.", Topic.SPEED)
]
Destination = Annotated[str, Argument(metavar="DESTINATION", help="A folder, or s3://BUCKET/PREFIX.")]
Settle = Annotated[
    float | None,
    option("--settle SECONDS", "The least time for which an ensemble's old steps stay. Default: 600.", Topic.SERVER),
]
Verify = Annotated[
    str | None, option("--verify URL", "Wait until this server has the release, and check its answers.", Topic.SERVER)
]
VerifyTimeout = Annotated[
    float | None, option("--verify-timeout SECONDS", "How long to wait for it. Default: 300.", Topic.SERVER)
]
Readable = Annotated[str, Argument(metavar="REPO", help="A Triton model repository: a folder, or s3://BUCKET/PREFIX.")]


def _call_and_show(name: str, keywords: dict[str, Any], *, format: str, verbose: bool) -> None:
    from tritongen.cli.output import progress_on_stderr, show
    from tritongen.progress import never_silent

    with progress_on_stderr(), never_silent():
        results = getattr(tritongen, name)(**keywords)
    show(results, format, verbose=verbose)
    raise typer.Exit(results.exit_code)


def _serve_until_stopped(name: str, keywords: dict[str, Any], *, format: str, verbose: bool) -> None:
    from tritongen.cli.output import progress_on_stderr, show_endpoint
    from tritongen.progress import never_silent

    with progress_on_stderr(), ExitStack() as stack:
        with never_silent():
            endpoint = stack.enter_context(tritongen.serve(**keywords))
        try:
            show_endpoint(endpoint, format)
            while not (ending := endpoint.ending()):
                time.sleep(0.5)
        except KeyboardInterrupt:
            return
        raise tritongen.Failed("server-died", "Triton", f"It {ending}", "Check its memory and the models.")


def _report(name: str, keywords: dict[str, Any], *, format: str, verbose: bool) -> None:
    """Run `report`. A report that goes to stdout is not also written to the default file."""
    output = keywords.get("output") or (["report.html"] if format == "text" else [])
    _call_and_show(name, keywords | {"output": output}, format=format, verbose=verbose)


def _publish(name: str, keywords: dict[str, Any], *, format: str | None, verbose: bool) -> None:
    """Run `publish`. A dry run prints Markdown by default, since it is mostly for a pull request."""
    format = format or ("markdown" if keywords.get("dry_run") else "text")
    _call_and_show(name, keywords, format=format, verbose=verbose)


_COMMANDS: list[tuple[Callable[..., None], Job, Handler]] = []


def command(job: Job, handler: Handler = _call_and_show) -> Callable[[Callable[..., None]], None]:
    return lambda declaration: _COMMANDS.append((declaration, job, handler))


def make_app(words: Collection[str] | None = None) -> typer.Typer:
    """Make the command line. With `words`, only the commands among them get their options, for a quick start."""
    app = typer.Typer(
        cls=GroupedApp,
        help="Turn ONNX models into Triton model repositories, and prove them on a running Triton.",
        epilog="Exit codes: 0 passed; 1 a check or a build failed; 2 bad input; 3 something is missing here; "
        "4 nothing failed, but not all is proven.",
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        add_completion=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback(invoke_without_command=True)(_root)
    for declaration, job, handler in _COMMANDS:
        if words is None or declaration.__name__ in words:
            app.command(cls=GroupedCommand, rich_help_panel=job)(bind(declaration, handler))
        else:
            app.command(declaration.__name__, help=declaration.__doc__, rich_help_panel=job)(lambda: None)
    return app


def _version(asked: bool) -> None:
    if asked:
        print(f"tritongen {tritongen.__version__}")
        raise typer.Exit


def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version.")] = False,
) -> None:
    if context.invoked_subcommand is None:
        print(context.get_help())


@command(Job.START)
def run(
    source: Source = None,
    output: Output = None,
    since: Annotated[
        str | None, option("--since DESTINATION", "Only the models that it does not have with proof.", Topic.MODEL)
    ] = None,
    format: Format = "text",
    verbose: Verbose = False,
) -> None:
    """Build a repository, serve it, validate it and measure it."""


@command(Job.START)
def init(
    models: Annotated[
        list[str],
        Argument(metavar="SOURCE... | REPO", help="ONNX files or URLs, hf://ORG/NAME, a saved model, or a repository."),
    ],
    output: Annotated[Path | None, option("--output FILE", "Default: tritongen.yaml.", Topic.FIRST, "-o")] = None,
    force: Annotated[bool, option("--force", "Replace the file if it exists.")] = False,
    format: Format = "text",
) -> None:
    """Write a commented spec for ONNX files, a pretrained model or a repository."""


@command(Job.STEPS)
def build(source: Source = None, output: Output = None, format: Format = "text", verbose: Verbose = False) -> None:
    """Write a model repository."""


@command(Job.STEPS)
def lint(
    repository: Readable,
    ignore: Annotated[list[str] | None, option("--ignore CODES", "Rules to leave out.")] = None,
    fix: Annotated[bool, option("--fix", "Apply the safe corrections to the configs.")] = False,
    autocomplete: Annotated[
        bool, option("--autocomplete/--no-autocomplete", "Whether the server completes partial configs.", Topic.SERVER)
    ] = True,
    format: Annotated[Literal["text", "json", "sarif", "github"], _FORMAT] = "text",
) -> None:
    """Find every load failure in any repository, with no GPU."""


@command(Job.STEPS, _serve_until_stopped)
def serve(
    repository: Readable,
    poll: Annotated[
        int | None, option("--poll SECONDS", "Follow `publish` and `rollback`, looking this often.")
    ] = None,
    host: Annotated[str | None, option("--host ADDRESS", "The address to listen on. Default: 127.0.0.1.")] = None,
    http_port: Annotated[int, option("--http-port PORT", "0 for any. Default: 8000.", min=0, max=65535)] = 8000,
    grpc_port: Annotated[int, option("--grpc-port PORT", "0 for any. Default: 8001.", min=0, max=65535)] = 8001,
    format: Format = "text",
) -> None:
    """Run Triton on a repository until Ctrl-C."""


@command(Job.STEPS)
def validate(repository: Readable, format: Format = "text", verbose: Verbose = False) -> None:
    """Check the served answers against the source model's."""


@command(Job.SPEED)
def bench(repository: Repository, format: Format = "text", verbose: Verbose = False) -> None:
    """Measure throughput and latency."""


@command(Job.SPEED)
def tune(
    repository: Repository,
    apply: Annotated[bool, option("--apply", "Write the best config back.")] = False,
    format: Format = "text",
    verbose: Verbose = False,
) -> None:
    """Find the fastest config within a latency budget."""


@command(Job.SPEED)
def explain(
    path: Annotated[Path, Argument(help="A repository, results, a plan, an ONNX file, layer info or a log.")],
    profile: Annotated[Path | None, option("--profile FILE", "From trtexec --exportProfile.")] = None,
    log: Annotated[Path | None, option("--log FILE", "The verbose log of the build.")] = None,
    onnx: Annotated[Path | None, option("--onnx FILE", "The model that it was built from.")] = None,
    against: Annotated[str | None, option("--against PATH", "An engine or a model to compare with.")] = None,
    against_profile: Annotated[Path | None, option("--against-profile FILE", "That engine's profile.")] = None,
    measure: Annotated[
        bool | None, option("--measure/--no-measure", "Run the plans to time them. Default: those built here.")
    ] = None,
    format: Format = "text",
) -> None:
    """Show an engine's real precision, sparsity and fusion."""


@command(Job.COMPARE)
def compare(
    results: Records,
    output: Reports = None,
    baseline: Annotated[str | None, option("--baseline RELEASE", "A Triton release. Default: the oldest.")] = None,
    max_regression: MaxRegression = None,
    min_speedup: MinSpeedup = None,
    format: ReportFormat = "text",
    verbose: Verbose = False,
) -> None:
    """Join records into a matrix, and flag regressions and outliers."""


@command(Job.COMPARE)
def upgrade(
    from_: Annotated[str, option("--from SIDE", "A Triton release, an image, a Python or a URL.")],
    to: Annotated[str, option("--to SIDE", "The same, for the side to upgrade to.")],
    source: Source = None,
    output: Output = None,
    max_regression: MaxRegression = None,
    min_speedup: MinSpeedup = None,
    format: ReportFormat = "text",
    verbose: Verbose = False,
) -> None:
    """Try a spec or a repository on two Triton releases, for a verdict."""


@command(Job.COMPARE, _report)
def report(results: Records, output: Reports = None, format: ReportFormat = "text") -> None:
    """Render records as HTML, Markdown, JUnit, CSV or JSON."""


@command(Job.FLEET)
def merge(
    repositories: Annotated[list[Path], Argument(metavar="REPO...", help="Repositories that tritongen built.")],
    output: Annotated[Path, option("--output REPO", "The joined repository.", Topic.FIRST, "-o")],
    format: Format = "text",
) -> None:
    """Join the repositories that several hosts built."""


@command(Job.FLEET)
def matrix(
    source: Source = None, format: Annotated[Literal["text", "json", "github", "gitlab"], _FORMAT] = "text"
) -> None:
    """List the architectures for GitHub Actions or GitLab."""


@command(Job.DEPLOY, _publish)
def publish(
    repository: Repository,
    destination: Destination,
    results: Annotated[list[str] | None, option("--results DIR", "Its records, beside those in REPO-results.")] = None,
    keep: Annotated[int | None, option("--keep N", "Keep only N old versions there, to roll back to.")] = None,
    unvalidated: Annotated[bool, option("--unvalidated", "Also copy what has no validation.")] = False,
    allow_inconclusive: Annotated[bool, option("--allow-inconclusive", "Also copy what is not proven.")] = False,
    allow_worse: Annotated[bool, option("--allow-worse", "Also replace a better or faster live model.")] = False,
    allow_incompatible: Annotated[bool, option("--allow-incompatible", "Also copy what breaks clients.")] = False,
    allow_rolled_back: Annotated[bool, option("--allow-rolled-back", "Also copy what was rolled back.")] = False,
    data: Annotated[Path | None, option("--data FILE", "Other samples to compare the two on.", Topic.ACCURACY)] = None,
    targets: Annotated[Path | None, option("--targets FILE", "Their labels.", Topic.ACCURACY)] = None,
    max_regression: MaxRegression = None,
    min_speedup: MinSpeedup = None,
    server: Annotated[
        str | None, option("--server KIND", "For the comparison: embedded, docker or a path.", Topic.SERVER)
    ] = None,
    settle: Settle = None,
    verify: Verify = None,
    verify_timeout: VerifyTimeout = None,
    output: Reports = None,
    format: Annotated[
        Literal["text", "json", "markdown"] | None,
        option(
            "--format",
            "What stdout gets. Default: text, or for a dry run, markdown.",
            Topic.OUTPUT,
            case_sensitive=False,
        ),
    ] = None,
) -> None:
    """Release a validated repository, unless the live model is better."""


@command(Job.DEPLOY)
def status(
    destination: Destination,
    name: Annotated[str | None, option("--name NAME", "Only this model.")] = None,
    verify: Verify = None,
    verify_timeout: VerifyTimeout = None,
    data: Annotated[Path | None, option("--data FILE", "With --verify: samples to score on.", Topic.ACCURACY)] = None,
    targets: Annotated[Path | None, option("--targets FILE", "Their labels.", Topic.ACCURACY)] = None,
    format: Annotated[Literal["text", "json", "markdown"], _FORMAT] = "text",
) -> None:
    """Show what is live, since when, and on what evidence."""


@command(Job.DEPLOY)
def rollback(
    destination: Destination,
    name: Annotated[str | None, option("--name NAME", "The model. An ensemble moves with its steps.")] = None,
    to: Annotated[int | None, option("--to VERSION", "Default: the release before the live one.")] = None,
    release: Annotated[int | None, option("--release N", "Instead of --to: a release that `status` lists.")] = None,
    settle: Settle = None,
    verify: Verify = None,
    verify_timeout: VerifyTimeout = None,
    dry_run: Annotated[bool, option("--dry-run", "Only say what would be served.", Topic.OUTPUT)] = False,
    format: Format = "text",
) -> None:
    """Serve an earlier release again, with its config and labels."""


@command(Job.DEPLOY)
def bundle(
    repository: Readable,
    output: Annotated[Path, option("--output DIR", "The folder for the bundle.", Topic.FIRST, "-o")],
    tag: Annotated[str | None, option("--tag IMAGE", "The name of the image to build. Default: from REPO.")] = None,
    name: Annotated[list[str] | None, option("--name NAME", "Only this model and its steps. Repeatable.")] = None,
    force: Annotated[bool, option("--force", "Replace the files of an earlier bundle.")] = False,
    results: Annotated[list[str] | None, option("--results DIR", "Its records, beside those in REPO-results.")] = None,
    unvalidated: Annotated[bool, option("--unvalidated", "Also pack what has no validation.")] = False,
    allow_inconclusive: Annotated[bool, option("--allow-inconclusive", "Also pack what is not proven.")] = False,
    allow_worse: Annotated[bool, option("--allow-worse", "Also pack what has a recorded regression.")] = False,
    triton: Annotated[str | None, option("--triton YY.MM", "The Triton release that serves.", Topic.SERVER)] = None,
    image: Annotated[
        str | None, option("--image IMAGE", "A Triton image other than the release's own.", Topic.SERVER)
    ] = None,
    arch: Annotated[
        list[str] | None, option("--arch LIST", "The GPUs to run on: sm89, 8.9 or L4.", Topic.SERVER)
    ] = None,
    shared_memory: Annotated[
        str | None, option("--shared-memory KIND", "What clients use: none, system or cuda.", Topic.SERVER)
    ] = None,
    format: Format = "text",
) -> None:
    """Write a Dockerfile, Compose and Kubernetes files, and a client."""


@command(Job.MACHINE)
def cache(
    prune: Annotated[bool, option("--prune", "Remove what is not in use; all of it, without a limit.")] = False,
    older_than: Annotated[str | None, option("--older-than AGE", "Only what was last used before: 30d, 12h.")] = None,
    max_size: Annotated[str | None, option("--max-size SIZE", "The least recently used, down to: 20GB.")] = None,
    dry_run: Annotated[bool, option("--dry-run", "Show what would be removed, and remove nothing.")] = False,
    format: Format = "text",
) -> None:
    """Show the cache, or prune it."""


@command(Job.MACHINE)
def doctor(format: Format = "text") -> None:
    """Show what this machine can build and serve."""
