"""Writes the settings for validating and measuring a model into its record, and reads them back."""

from pathlib import Path

from tritongen.data.samples import Samples, TextPreprocess
from tritongen.errors import BadInput
from tritongen.files.digests import path_digest
from tritongen.files.text import require_file
from tritongen.records.checks import Bench
from tritongen.records.model import AnyRecord, ModelRecord
from tritongen.repository.references import refer, refer_to_file
from tritongen.spec.schema import Checks, Settings, check_output_kinds

_KEPT_AS_REFERENCES = {"data", "targets", "expected"}
_KEPT_AS_THEY_ARE = (Checks.model_fields.keys() - _KEPT_AS_REFERENCES) | {"bench", "expect", "concurrency"}


def settings_of(record: ModelRecord) -> Settings:
    """Return the settings that the record keeps. `ModelUnderTest` finds its files, when those are needed."""
    settings = Settings.model_construct(None, **{key: getattr(record, key) for key in _KEPT_AS_THEY_ARE})
    # A record holds every default too; only what differs from them was chosen.
    return settings.updated(bench=Bench(**record.bench.model_dump(exclude_defaults=True)))


def with_settings(record: AnyRecord, settings: Checks, folder: Path, default_data: Path | None = None) -> AnyRecord:
    """Return the record with what the settings state in place of what it had. `folder` is the model's."""
    outputs = record.interface.outputs if record.is_taken_over else record.interface.client_outputs
    check_output_kinds([tensor.name for tensor in outputs], settings)
    if settings.expected and not settings.data:
        message = "`expected` holds the outputs for the samples in `data`, and there is no `data`."
        raise BadInput("spec-invalid", folder.name, message, "Give the samples too.")
    stated = {key: getattr(settings, key) for key in _KEPT_AS_THEY_ARE & settings.model_fields_set}
    record = record.updated(**stated)
    if data := settings.data or default_data:
        record = _with_samples(record, Samples(data), settings, folder)
    if isinstance(text := settings.preprocess, TextPreprocess):
        tokenizer = refer(text.location, text.tokenizer, path_digest(text.tokenizer), folder)
        record = record.updated(preprocess=None, tokenization=text.tokenization, tokenizer=tokenizer)
    return record


def _with_samples(record: AnyRecord, samples: Samples, settings: Checks, folder: Path) -> AnyRecord:
    """Replace the record's samples, and with them the labels and expected outputs, which belong to the samples."""
    targets = settings.targets if settings.data else None
    if targets:
        require_file(targets, "a file of labels")
    for path in (samples.file, settings.expected):
        if path and not path.exists():
            require_file(path, "a sample file")
    return record.updated(
        data=refer_to_file(samples.file, folder),
        data_function=samples.function,
        targets=refer_to_file(targets, folder) if targets else None,
        expected=refer_to_file(settings.expected, folder) if settings.expected else None,
    )
