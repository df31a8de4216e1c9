"""What the library raises. Each class is one exit code of the command line."""

import difflib
from collections.abc import Iterable
from dataclasses import replace

from tritongen.findings import Finding

UNPROVEN = 4
"""The exit code when nothing failed, but something that was asked for did not run or is inconclusive."""
INTERRUPTED = 130
"""The exit code after Ctrl-C."""


class TritongenError(Exception):
    """A failure with a known cause: it names the subject, the fault and the next step."""

    exit_code = 1

    def __init__(
        self,
        code: str,
        subject: object,
        message: str,
        remedy: str = "",
        *,
        file: str | None = None,
        line: int | None = None,
        column: int | None = None,
    ) -> None:
        super().__init__(f"{subject}: {message} {remedy}".strip())
        self.finding = Finding(code, "error", str(subject), message, remedy, file, line, column)

    def about(self, model: str) -> Finding:
        """Return the finding with the model's name in it, for a command that goes on with other models."""
        if self.finding.subject == model:
            return self.finding
        return replace(self.finding, message=f"For {model}: {self.finding.message}")


class Failed(TritongenError):
    """A build, a server or a check failed."""


class BadInput(TritongenError):
    """A file, an option or the spec is wrong."""

    exit_code = 2


class Unavailable(TritongenError):
    """Something needed is missing from this machine."""

    exit_code = 3


class TargetRefuses(BadInput):
    """This release, TensorRT or GPU architecture cannot have what was asked for, though another may."""


class NeedsCalibration(BadInput):
    """INT8 or FP8 was asked for without the samples that give its scales."""


class NoGpu(Unavailable):
    """A build needs a GPU, and none is in reach."""


class ServerDown(Failed):
    """Triton ended or stopped answering, so it cannot be given another model."""


class ImageMissing(Failed):
    """A node cannot pull the image of a job."""


class NoNode(Unavailable):
    """No machine with the GPU that a job needs took it."""


class Unreachable(Unavailable):
    """Docker, a cluster or an object store cannot be reached."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return the remedy for a mistyped word: the nearest choice, or else all the choices."""
    known = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), known, n=1)
    if nearest:
        return f"Did you mean '{known[nearest[0]]}'?"
    return f"Choose from: {', '.join(known.values())}."
