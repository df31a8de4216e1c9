"""The part of a model's record that says how to validate it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tritongen.data.sample_check import check_samples
from tritongen.data.samples import SampleCheck, Samples, TextPreprocess
from tritongen.errors import BadInput
from tritongen.files.digests import path_digest
from tritongen.files.text import require_file
from tritongen.findings import Finding
from tritongen.records.interface import Interface
from tritongen.repository.references import refer, refer_to_file
from tritongen.spec.schema import RECORDED_CHECKS, Checks, check_output_kinds


def check_fields(checks: Checks, samples: Samples | None, outputs: Sequence[str], folder: Path) -> dict[str, Any]:
    check_output_kinds(outputs, checks)
    if checks.expected and not checks.data:
        message = "`expected` holds the outputs for the samples in `data`, and there is no `data`."
        raise BadInput("spec-invalid", folder.name, message, "Give the samples too.")
    targets = checks.targets if checks.data else None
    if targets:
        require_file(targets, "a file of labels")
    for path in (path for path in (samples and samples.file, checks.expected) if path and not path.exists()):
        require_file(path, "a sample file")
    files = {"data": samples and samples.file, "targets": targets, "expected": checks.expected}
    return (
        {key: refer_to_file(path, folder) for key, path in files.items() if path}
        | {key: getattr(checks, key) for key in RECORDED_CHECKS}
        | {"data_function": samples.function if samples else None}
        | _text_fields(checks, folder)
    )


def check_data(checks: Checks, interface: Interface, class_names: Sequence[str] | None) -> list[Finding]:
    """Check the samples, their labels and their expected outputs, and return what is left out of them."""
    if not checks.data:
        return []
    outputs = tuple(map(interface.as_served, interface.client_outputs))
    samples, expected = Samples(checks.data, checks.preprocess), Samples(checks.expected) if checks.expected else None
    metrics = tuple(checks.metrics)
    return check_samples(
        SampleCheck(samples, interface.client_inputs, outputs, checks.targets, expected, metrics, class_names)
    )


def _text_fields(checks: Checks, folder: Path) -> dict[str, Any]:
    """A record points at a tokenizer as it does at samples."""
    steps = checks.preprocess
    if not isinstance(steps, TextPreprocess):
        return {}
    tokenizer = refer(steps.location, steps.tokenizer, path_digest(steps.tokenizer), folder)
    return {"preprocess": None, "tokenization": steps.tokenization, "tokenizer": tokenizer}
