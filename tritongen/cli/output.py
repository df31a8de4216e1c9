"""Prints results on stdout, and progress and messages on stderr."""

import json
import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Console

from tritongen import progress
from tritongen.errors import TritongenError
from tritongen.records.base import FORMAT_VERSION
from tritongen.records.results import Results
from tritongen.reports.terminal import plain, print_findings, print_results, print_verdict

if TYPE_CHECKING:
    from tritongen.server.endpoint import Endpoint

BRIEF_COMMANDS = frozenset({"run", "build", "validate", "bench", "tune", "compare", "upgrade"})
"""The commands that have `--verbose`. The others always show everything."""


def _console(*, stderr: bool) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    return Console(stderr=stderr, highlight=False, width=None if stream.isatty() else 140)


def show(results: Results, format: str, *, verbose: bool = False) -> None:
    if format == "json":
        # Read back once, which turns NaN and Infinity into text: JSON has no such numbers.
        print(json.dumps(json.loads(json.dumps(results.model_dump(mode="json")), parse_constant=str), indent=2))
        return
    if results.matrix and format != "text":
        entries = [job.model_dump(include={"arch", "capability"}) for job in results.matrix]
        variables = [{key.upper(): value for key, value in entry.items()} for entry in entries]
        matrix = {"include": entries} if format == "github" else {".matrix": {"parallel": {"matrix": variables}}}
        print(json.dumps(matrix))
        return
    if format in ("sarif", "github"):
        from tritongen.linting.rules import RULES
        from tritongen.reports.annotations import github, sarif

        document = sarif(results.findings, {code: rule.summary for code, rule in RULES.items()})
        print(json.dumps(document, indent=2) if format == "sarif" else "\n".join(map(github, results.findings)))
        return
    if format != "text":
        from tritongen.reports.files import render

        sys.stdout.buffer.write(render(results.parts[0] if results.command == "report" else results, format))
        return
    console = _console(stderr=False)
    print_verdict(results, console)
    print_results(results, console, brief=results.command in BRIEF_COMMANDS and not verbose)


def show_failure(error: TritongenError, command: str, format: str) -> None:
    print_findings([error.finding], _console(stderr=True))
    if format == "json" or (format != "text" and command == "lint"):
        show(Results(command=command, exit_code=error.exit_code, findings=(error.finding,)), format)


def show_endpoint(endpoint: "Endpoint", format: str) -> None:
    addresses = {"http": endpoint.http, "grpc": endpoint.grpc, "metrics": endpoint.metrics}
    if format == "json":
        print(json.dumps({"schema": FORMAT_VERSION, "findings": [], "server": dict(endpoint.info), **addresses}))
    else:
        listed = ", ".join(f"{name} {address}" for name, address in addresses.items() if address)
        print(f"Triton {endpoint.info.version} ({endpoint.info.kind}) is ready: {listed}. Stop it with Ctrl-C.")
    sys.stdout.flush()


@contextmanager
def progress_on_stderr() -> Iterator[None]:
    """Show progress as spinners and bars on a terminal, and as one line for each step in a log."""
    handler = logging.StreamHandler()
    progress.log.addHandler(handler)
    progress.log.setLevel(logging.INFO)
    try:
        with progress.shown_by(_Bars(_console(stderr=True)).step if sys.stderr.isatty() else progress.logged):
            yield
    finally:
        progress.log.removeHandler(handler)


class _Bars:
    def __init__(self, console: Console) -> None:
        from rich.progress import BarColumn, DownloadColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        columns = [SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()]
        self._bars = Progress(*columns, console=console, transient=True)
        self._transfer_columns = (*columns, BarColumn(), DownloadColumn())
        self._plain_columns = tuple(columns)
        self._lock = threading.Lock()

    @contextmanager
    def step(self, text: str, unit: str) -> Iterator[progress.Update]:
        started = time.monotonic()

        def update(done: int, total: int | None) -> None:
            if unit == progress.BYTES:
                self._bars.columns = self._transfer_columns
                self._bars.update(task, completed=done, total=total)
            else:
                state = progress.state(done, total, unit, time.monotonic() - started)
                self._bars.update(task, description=f"{plain(text).plain}: {state}")

        with self._lock:
            task = self._bars.add_task(plain(text).plain, total=None)
            self._bars.start()
        try:
            yield update
        finally:
            with self._lock:
                self._bars.columns = self._plain_columns
                self._bars.remove_task(task)
                if not self._bars.tasks:
                    self._bars.stop()
