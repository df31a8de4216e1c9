"""What Triton's output says went wrong: the top of its stack after a crash, and otherwise its first error."""

import itertools
import re

# Logged on every start without a GPU, or only a consequence of an earlier error.
_NOISE = re.compile(
    r"CUDA driver|no CUDA-capable|CudaDriverHelper|NVML|DCGM|CUDA memory pool|pinned system memory"
    r"|cudaDeviceEnablePeerAccess|number of CUDA devices|failed to load all models"
)

# Triton's own handler prints the first form. In NGC's images, that of the UCX library may print the second instead.
_CRASH = re.compile(r"Signal \(\d+\) received\.|==== backtrace \(tid: *\d+\) ====")
_FRAME = re.compile(r"^ *\d+(?:# | +(?=0x|/))(.+)$", re.MULTILINE)
_RAISING = re.compile(
    r"^lib(c|pthread|ucs)[.-]|lib(stdc\+\+|gcc_s)\.|^(__sigaction|pthread_kill|gsignal|raise|abort)\b|SignalHandler"
)
"""The frames that only deliver the signal."""
_TOP_FRAMES = 5


def cause_of_death(log: str) -> str:
    """Return the top of the stack if the log shows a crash, and otherwise the log's first error."""
    crash = _CRASH.search(log)
    frames = [_frame(text) for text in _FRAME.findall(log, crash.end())] if crash else []
    if not crash or not frames:
        return first_error(log)
    below_handler = frames[1:] or frames
    relevant = list(itertools.dropwhile(_RAISING.search, below_handler)) or below_handler
    top = [frame for frame, _ in itertools.groupby(relevant)][:_TOP_FRAMES]
    thrown = re.findall(r"terminate called .*(?:\n +what\(\):.*)?", log[: crash.start()])
    reason = f"{plain_error(thrown[-1]).rstrip('.')}; " if thrown else ""
    return f"{reason}its top frames were {', '.join(top)}."


def _frame(text: str) -> str:
    """Strip a stack frame of addresses, folders and argument lists. A frame that has no name shows its library."""
    text = re.sub(r"\b0x[0-9a-fA-F]+( in)?|\(anonymous namespace\)::|\?*:0$|:\?$|(?<!\S)/\S*/", "", text)
    return " ".join(re.sub(r"\(.*\)( const)?|\[\]", "", text).split()) or "an unknown place"


def first_error(log: str) -> str:
    if refused := re.search(r"unrecognized option '.*'", log):  # The whole usage text follows it.
        return refused[0]
    log = log[max(log.rfind('] "loading: '), 0) :]  # Earlier models' errors were not what ended it.
    lines = [line for line in log.splitlines() if line.strip() and not _NOISE.search(line)]
    errors = (line for line in lines if re.match(r"[EF]\d{4} |error\b|.*: (error|not found)|terminate", line, re.I))
    return plain_error(next(errors, lines[-1] if lines else "Its log is empty."))


def plain_error(text: str) -> str:
    """Strip an error of its log prefix, and of the traceback that the Python backend appends."""
    text = re.sub(r'^[IWEF]\d{4} [\d:.]+ \d+ \S+\] "?|"$', "", text.strip()).replace("\\n", "\n")
    text = re.sub(
        r"Internal: |TritonModelException: |load failed for model '.*?': version \d+ is at UNAVAILABLE state: ",
        "",
        text.partition("\n\nAt:")[0],
    )
    return " ".join(text.split())[:800]
