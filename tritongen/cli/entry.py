"""The entry point. It turns every known failure into one message and an exit code. Bugs keep their traceback."""

import errno
import gc
import io
import os
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, TextIO

import typer

from tritongen import interrupts
from tritongen.cli.app import make_app
from tritongen.errors import INTERRUPTED, BadInput, TritongenError, Unavailable


class _Pipe(io.FileIO):
    """A file that ignores a broken pipe, so that a reader such as `head` cannot change the exit code."""

    def write(self, data: Any) -> int:
        with suppress(BrokenPipeError):
            return super().write(data)
        return len(data)


def _ignoring_broken_pipe(stream: TextIO | None) -> TextIO:
    """Wrap stdout or stderr. Python gives None for a stream that was closed before it started."""
    if stream is None:
        return open(os.devnull, "w")
    pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    gc.set_threshold(10_000)  # At the default of 700, collecting takes a seventh of the time that imports take.
    sys.stdout, sys.stderr = _ignoring_broken_pipe(sys.stdout), _ignoring_broken_pipe(sys.stderr)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its errors reach the user as findings.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) is signal.SIG_DFL:
            signal.signal(signal_number, signal.default_int_handler)
    interrupts.watch()
    failure: TritongenError
    try:
        sys.exit(make_app(arguments)(arguments, prog_name="tritongen", standalone_mode=False) or 0)
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(INTERRUPTED)
    except TritongenError as error:
        failure = error
    except typer.TyperException as error:
        failure = BadInput("usage", "tritongen", error.format_message(), "See --help.")
    except MemoryError:
        failure = Unavailable("out-of-memory", "tritongen", "Memory ran out.", "Use smaller shapes or batches.")
    except OSError as error:
        failure = _from_os_error(error)
    from tritongen.cli.output import show_failure

    machine_format = re.search(r"--format[ =](json|sarif|github)\b", " ".join(arguments).lower())
    show_failure(failure, arguments[0] if arguments else "", machine_format[1] if machine_format else "text")
    sys.exit(failure.exit_code)


def _from_os_error(error: OSError) -> TritongenError:
    subject = error.filename or "tritongen"
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        remedy = "Free some space and run again. TRITONGEN_CACHE moves the cache."
        return Unavailable("disk-full", subject, f"{error.strerror}. Nothing was left half-written.", remedy)
    if error.filename is None:
        raise error
    from tritongen.files.cache import cache_root, unwritable

    path = Path(str(error.filename))
    if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM) and path.is_relative_to(cache_root()):
        return unwritable(path, error.strerror)  # Such as one entry that another user made.
    return BadInput("path-unusable", subject, f"{error.strerror}.", "Check the path and its permissions.")
