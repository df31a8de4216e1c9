"""Upgrades records that earlier versions of tritongen stored, as they are loaded.

Other code knows only the present format, except `publishing/older_evidence.py`. Older records held some facts only in
their findings, so this is the one place that reads a finding's code.
"""

import re
from collections.abc import Iterator
from typing import Any

_SQUEEZES = {"batch-axis-squeezed": "answers", "squeeze-without-axes": "sizes", "squeeze-unfit-for-plans": "plans"}
_WRONG_BATCHES = ("batching-mixes-rows", "batching-fails", "batching-output-not-by-row")
_CAVEATS = {"release-not-run": "not run", "sides-identical": "inconclusive"}


def model(stored: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a model's record from when every kind of model had the fields of all kinds.

    The fields that a kind had no use for were empty, and are ignored. The exception is the precision of a model with no
    source, where FP32 stood for an unknown one.
    """
    interface = stored.get("interface")
    has_fillers = isinstance(interface, dict) and "opset" in interface and not stored.get("source")
    if has_fillers and (stored.get("precision") == "fp32" or not stored.get("existing")):
        return stored | {"precision": None}
    return stored


def interface(stored: Any) -> Any:
    """Fill in the fields of an interface that were once stored only as findings."""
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


def live_difference(stored: Any) -> Any:
    """Upgrade the status 'not judged', which changed decisions had when they were only shown."""
    if isinstance(stored, dict) and stored.get("status") == "not judged":
        return stored | {"status": "not run"}
    return stored


def results(stored: Any) -> Any:
    """Fill in the caveats and gates that were once stored only as findings, and mark the baseline's cells."""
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
        if evidence is None:
            continue
        gate = evidence | {"status": "failed", "detail": finding.get("message")}
        if code in ("throughput-gate", "latency-gate"):
            yield gate | {"name": "speed"}
        elif code == "speedup-gate":
            speedups = [part for part in _all(stored, "speedups") if part.get("model") == finding.get("subject")]
            is_against_a_model = speedups and not speedups[0].get("baseline_release")
            yield gate | {"name": f"speed against {speedups[0].get('baseline')}" if is_against_a_model else "speed"}
        elif code == "expectation-missed":  # A plan is held to its expectations without a server or a device.
            key = re.match(r"`(expect: \w+)`", str(finding.get("message")))
            yield gate | {"name": key[1] if key else "expect", "device": None, "server": None}


def _findings(stored: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    return [(str(finding.get("code")), finding) for finding in _all(stored, "findings")]


def _all(stored: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Return the objects listed under the key. What is damaged is left for validation to report."""
    parts = stored.get(key)
    return [part for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []
