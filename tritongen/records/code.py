"""The Python functions that a model's record names: samples, calibration samples and custom metrics.

Whoever can write a destination can name any function in a record there, so those are never run.
"""

from tritongen.records.model import FileRef, ModelRecord, OnnxRecord


def sample_code(file: FileRef | None, function: str | None) -> str | None:
    """Return `FILE.py:function` if the samples come from code. In traces, the part after the colon names a model."""
    return f"{file.location}:{function}" if file and function and file.location.endswith(".py") else None


def calibration_code(record: ModelRecord) -> str | None:
    return sample_code(record.calibration, record.calibration_function) if isinstance(record, OnnxRecord) else None


def named_code(record: ModelRecord) -> list[str]:
    samples = sample_code(record.data, record.data_function)
    metrics = [metric.function for metric in record.metrics]
    return [code for code in (samples, calibration_code(record), *metrics) if code]


def without_code(record: ModelRecord) -> ModelRecord:
    if sample_code(record.data, record.data_function):
        record = _without_samples(record)
    if calibration_code(record):
        record = _without_calibration(record)
    return record.updated(metrics=tuple(metric for metric in record.metrics if not metric.function))


def without_inputs(record: ModelRecord) -> ModelRecord:
    """Return a copy that names no samples and no metrics, so that serving its model runs no function."""
    return _without_samples(_without_calibration(record)).updated(metrics=())


def _without_samples(record: ModelRecord) -> ModelRecord:
    return record.updated(data=None, data_function=None, targets=None, expected=None)


def _without_calibration(record: ModelRecord) -> ModelRecord:
    return record.updated(calibration=None, calibration_function=None) if isinstance(record, OnnxRecord) else record
