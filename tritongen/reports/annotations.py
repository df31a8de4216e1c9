"""Findings for code hosts: SARIF 2.1.0, and GitHub's workflow commands."""

import os
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from tritongen.findings import Finding
from tritongen.version import __version__


def sarif(findings: Sequence[Finding], summaries: Mapping[str, str]) -> dict[str, Any]:
    codes = sorted({finding.code for finding in findings})
    rules = [{"id": code, "shortDescription": {"text": summaries.get(code, code)}} for code in codes]
    results = []
    for finding in findings:
        result: dict[str, Any] = {
            "ruleId": finding.code,
            "ruleIndex": codes.index(finding.code),
            "level": "note" if finding.severity == "info" else finding.severity,
            "message": {"text": _text(finding)},
        }
        if finding.file:
            region = {"startLine": finding.line or 1, "startColumn": finding.column or 1}
            place = {"artifactLocation": {"uri": quote(os.fsencode(_relative(finding.file)))}, "region": region}
            result["locations"] = [{"physicalLocation": place}]
        results.append(result)
    return {
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [
            {"tool": {"driver": {"name": "tritongen", "version": __version__, "rules": rules}}, "results": results}
        ],
    }


def github(finding: Finding) -> str:
    """Return a finding as one workflow command. Everything is escaped, so that a name cannot start a command."""
    place = {
        "file": finding.file and _relative(finding.file),
        "line": finding.line,
        "col": finding.column,
        "title": finding.code,
    }
    properties = ",".join(f"{key}={_escaped(str(value), ':,')}" for key, value in place.items() if value)
    level = "notice" if finding.severity == "info" else finding.severity
    return f"::{level} {properties}::{_escaped(_text(finding))}"


def _text(finding: Finding) -> str:
    text = f"{finding.subject}: {finding.message} {finding.remedy}".strip()
    return f"{text}\nCorrected: {finding.fix}" if finding.fix else text


def _relative(file: str) -> str:
    """Return the path from the root of the checkout, where CI jobs run, since code hosts want that."""
    relative = os.path.relpath(file)
    return file if relative.startswith("..") else relative


def _escaped(text: str, extra_characters: str = "") -> str:
    return "".join(
        f"%{ord(character):02X}" if character in f"%\r\n{extra_characters}" else character for character in text
    )
