"""The result of one thing that a command was asked to prove."""

from dataclasses import dataclass

from tritongen.findings import Finding, Severity
from tritongen.records.base import Status
from tritongen.records.results import Caveat


@dataclass(frozen=True)
class Outcome:
    status: Status
    subject: str
    message: str = ""
    code: str = ""
    """The code of the finding that reports this outcome, unless it passed."""
    remedy: str = ""

    def findings(self) -> list[Finding]:
        """Return an error for a failure, a warning for what is not proven, and nothing for a pass."""
        if self.status == "passed":
            return []
        severity: Severity = "error" if self.status == "failed" else "warning"
        return [Finding(self.code, severity, self.subject, self.message, self.remedy)]

    def as_caveat(self) -> Caveat:
        return Caveat(subject=self.subject, status=self.status, detail=self.message)
