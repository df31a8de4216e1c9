"""The line of Triton's output that says what went wrong."""

import re

# Logged on every start without a GPU, or only a consequence of an earlier error.
_NOISE = re.compile(
    r"CUDA driver|no CUDA-capable|CudaDriverHelper|NVML|DCGM|CUDA memory pool|pinned system memory"
    r"|cudaDeviceEnablePeerAccess|number of CUDA devices|failed to load all models"
)


def first_error(log: str) -> str:
    log = log[max(log.rfind('] "loading: '), 0) :]  # Earlier models' errors were not what ended it.
    lines = [line for line in log.splitlines() if line.strip() and not _NOISE.search(line)]
    errors = (line for line in lines if re.match(r"[EF]\d{4} |error\b|.*: (error|not found)|terminate", line, re.I))
    return plain_error(next(errors, lines[-1] if lines else "Its log is empty."))


def plain_error(text: str) -> str:
    """Without the log prefix, or the traceback that the Python backend appends."""
    text = re.sub(r'^[IWEF]\d{4} [\d:.]+ \d+ \S+\] "?|"$', "", text.strip()).replace("\\n", "\n")
    text = re.sub(
        r"Internal: |TritonModelException: |load failed for model '.*?': version \d+ is at UNAVAILABLE state: ",
        "",
        text.partition("\n\nAt:")[0],
    )
    return " ".join(text.split())[:800]
