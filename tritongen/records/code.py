"""The Python functions that a model's record names: samples, calibration samples and custom metrics.

Whoever can write a destination can name any function in a record there, so those are never run.
"""

from tritongen.records.model import FileRef, ModelRecord


def sample_code(file: FileRef | None, function: str | None) -> str | None:
    """Return `FILE.py:function` if the samples come from code. In traces, the part after the colon names a model."""
    return f"{file.location}:{function}" if file and function and file.location.endswith(".py") else None


def named_code(record: ModelRecord) -> list[str]:
    samples = sample_code(record.data, record.data_function)
    calibration = sample_code(record.calibration, record.calibration_function)
    return [code for code in (samples, calibration, *(metric.function for metric in record.metrics)) if code]


def without_code(record: ModelRecord) -> ModelRecord:
    gone = []
    if sample_code(record.data, record.data_function):
        gone += ["data", "data_function", "targets", "expected"]
    if sample_code(record.calibration, record.calibration_function):
        gone += ["calibration", "calibration_function"]
    metrics = tuple(metric for metric in record.metrics if not metric.function)
    return record.updated(**dict.fromkeys(gone) | {"metrics": metrics})
