"""Child processes and scratch files that cannot outlive tritongen, even if it is killed with SIGKILL."""

import json
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

# Blocks on a pipe that only tritongen holds open, so it wakes however tritongen ends. It forks to get out
# of the process group that it has to kill.
_GUARD = """
import os, sys
sys.stdin.buffer.read()
group = os.getpid()
if os.fork() == 0:
    os.setsid()
    os.killpg(group, 9)
    import glob, json, shutil, subprocess
    patterns, command = json.loads(sys.argv[1])
    for path in [path for pattern in patterns for path in glob.glob(pattern)]:
        shutil.rmtree(path, ignore_errors=True) if os.path.isdir(path) else os.unlink(path)
    if command:
        subprocess.run(command, timeout=120)
else:
    os.wait()
"""


@contextmanager
def guard(remove: Sequence[str] = (), then: Sequence[str] = ()) -> Iterator[int]:
    """Yield a process group. At the end it is killed, the globs in `remove` are deleted, and `then` runs."""
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _GUARD, json.dumps([list(remove), list(then)])],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        process_group=0,
    )
    try:
        yield process.pid
    finally:
        process.communicate()  # The forked half holds stdout open until it has cleaned up.


@contextmanager
def spawn(
    command: Sequence[str | Path],
    log: Path,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    remove: Sequence[str] = (),
) -> Iterator["subprocess.Popen[bytes]"]:
    """Run `command` with its output in `log`; on leaving, kill it and whatever it started."""
    with guard(remove) as group, log.open("wb") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=env,
            cwd=cwd,
            process_group=group,
        )
        try:
            yield process
        finally:
            process.kill()
            process.wait()


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by {signal.Signals(-status).name}"


def memory_mb(pid: int) -> float:
    """Return the memory of a process and its descendants, with shared pages counted once."""
    kilobytes = 0
    family = [pid]
    for member in family:
        with suppress(OSError):
            children_files = Path(f"/proc/{member}/task").glob("*/children")
            family += [int(child) for path in children_files for child in path.read_text().split()]
            kilobytes += int(Path(f"/proc/{member}/smaps_rollup").read_text().partition("Pss:")[2].split()[0])
    return kilobytes / 1024
