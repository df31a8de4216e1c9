"""Fills in the fields that older records lack, as those are loaded.

They held these facts only in their findings, so this is the one place that reads a finding's code.
"""

from collections.abc import Iterator
from typing import Any

_SQUEEZES = {"batch-axis-squeezed": "answers", "squeeze-without-axes": "sizes", "squeeze-unfit-for-plans": "plans"}
_WRONG_BATCHES = ("batching-mixes-rows", "batching-fails", "batching-output-not-by-row")
_GATES = {"throughput-gate": "speed", "latency-gate": "speed", "speedup-gate": "", "expectation-missed": ""}
_CAVEATS = {"release-not-run": "not run", "sides-identical": "inconclusive"}


def interface(stored: Any) -> Any:
    if not isinstance(stored, dict) or "batching_fault" in stored:
        return stored
    fields: dict[str, Any] = {}
    for code, finding in _findings(stored):
        if code == "state-crossed":
            fields["crossed_state"] = finding
        elif code in _SQUEEZES:
            fields |= {"squeeze": finding, "squeeze_harm": _SQUEEZES[code]}
        elif code.startswith("batching-"):
            fields |= {"batching_fault": finding, "batches_wrongly": code in _WRONG_BATCHES}
    return stored | fields


def results(stored: Any) -> Any:
    if not isinstance(stored, dict) or "schema" not in stored or "caveats" in stored:
        return stored
    caveats = [
        {"subject": finding.get("subject"), "status": _CAVEATS[code], "detail": finding.get("message")}
        for code, finding in _findings(stored)
        if code in _CAVEATS
    ]
    upgraded = stored | {"caveats": caveats, "gates": stored.get("gates") or list(_failed_gates(stored))}
    if isinstance(comparison := stored.get("comparison"), dict):
        cells = [
            cell | {"is_judged": cell.get("release") != comparison.get("baseline")}
            for cell in _all(comparison, "cells")
        ]
        upgraded["comparison"] = comparison | {"cells": cells}
    return upgraded


def _failed_gates(stored: dict[str, Any]) -> Iterator[dict[str, Any]]:
    served = [part for key in ("measurements", "validations") for part in _all(stored, key) if part.get("device")]
    for code, finding in _findings(stored):
        evidence = next((part for part in served if part.get("model") == finding.get("subject")), None)
        if code in _GATES and evidence:
            yield evidence | {"name": _GATES[code], "status": "failed", "detail": finding.get("message")}


def _findings(stored: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    return [(str(finding.get("code")), finding) for finding in _all(stored, "findings")]


def _all(stored: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Return the objects listed under the key. What is damaged is left for validation to report."""
    parts = stored.get(key)
    return [part for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []
