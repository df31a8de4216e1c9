"""Checks a model's samples before the model is built."""

from collections.abc import Sequence

from tritongen.data.sample_check import check_samples
from tritongen.data.samples import SampleCheck, Samples
from tritongen.findings import Finding
from tritongen.records.interface import ConfigInterface
from tritongen.spec.schema import Checks


def check_data(checks: Checks, interface: ConfigInterface, class_names: Sequence[str] | None) -> list[Finding]:
    """Check the samples, their labels and their expected outputs, and return what is left out of them."""
    if not checks.data:
        return []
    outputs = tuple(map(interface.as_served, interface.client_outputs))
    samples = Samples(checks.data, checks.preprocess)
    expected = Samples(checks.expected) if checks.expected else None
    metrics = tuple(checks.metrics)
    return check_samples(
        SampleCheck(samples, interface.client_inputs, outputs, checks.targets, expected, metrics, class_names)
    )
