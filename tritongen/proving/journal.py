"""What a command has found so far, kept on disk as each model finishes."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from tritongen.errors import INTERRUPTED, TritongenError
from tritongen.findings import Finding
from tritongen.records.results import (
    Capacity,
    Caveat,
    Evidence,
    Gate,
    Measurement,
    Results,
    Speedup,
    Tuning,
    Validation,
)
from tritongen.repository.results_folder import save
from tritongen.verdict.outcome import Outcome


@dataclass
class Journal:
    command: str
    repository: Path
    folder: Path | None
    """Where it is saved. None keeps nothing."""
    findings: list[Finding] = field(default_factory=list)
    validations: list[Validation] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    capacity: list[Capacity] = field(default_factory=list)
    speedups: list[Speedup] = field(default_factory=list)
    tunings: list[Tuning] = field(default_factory=list)
    gates: list[Gate] = field(default_factory=list)
    caveats: list[Caveat] = field(default_factory=list)
    to_validate: list[Evidence] = field(default_factory=list)
    exit_code: int = 0
    """The exit code of the first error that kept a model from being tried."""
    path: Path | None = None
    """The file that holds it, which the command's final record replaces."""

    def add_caveat(self, outcome: Outcome) -> None:
        if outcome.as_caveat() not in self.caveats:
            self.caveats.append(outcome.as_caveat())
            self.findings += outcome.findings()

    def add_error(self, model: str, error: TritongenError) -> None:
        """Note what kept one model from being tried."""
        self.findings.append(error.about(model))
        self.exit_code = self.exit_code or error.exit_code

    def add_gate(self, evidence: Evidence, name: str, outcome: Outcome, **limits: float | None) -> None:
        self.gates.append(Gate.of(evidence, name, outcome.status, outcome.message, **limits))
        self.findings += outcome.findings()

    def has_validation(self, model: str) -> bool:
        return any(validation.model == model for validation in self.validations)

    def added_to(self, results: Results) -> Results:
        return results.updated(
            created=datetime.now(UTC),  # Records are put in order by when their checks ended.
            path=str(self.path) if self.path else None,
            findings=(*results.findings, *(finding for finding in self.findings if finding not in results.findings)),
            validations=tuple(self.validations),
            measurements=tuple(self.measurements),
            capacity=tuple(self.capacity),
            speedups=tuple(self.speedups),
            tunings=tuple(self.tunings),
            gates=(*results.gates, *self.gates),
            caveats=tuple(dict.fromkeys([*results.caveats, *self.caveats])),
            exit_code=results.exit_code or self.exit_code,
        )

    def save_progress(self) -> None:
        """Save the record as interrupted, until the command replaces it.

        So a kill at any moment leaves a true record.
        """
        if self.folder is None or not (self.validations or self.measurements):
            return
        waiting = [
            Validation(**dict(evidence), status="not run", detail="the command ended before its turn")
            for evidence in self.to_validate
            if not self.has_validation(evidence.model)
        ]
        finding = Finding("interrupted", "error", self.command, "It ended before it was done.", "Run it again.")
        start = Results(command=self.command, repository=str(self.repository), findings=(finding,))
        results = self.added_to(start).updated(exit_code=INTERRUPTED, validations=(*self.validations, *waiting))
        saved = save(results, self.folder)
        self.path = Path(saved.path) if saved.path else None
