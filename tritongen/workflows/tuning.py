"""What `tune` does with each model: search for the best config, validate it, and write it back."""

import dataclasses
import json
from contextlib import ExitStack, suppress
from typing import Any

from tritongen import pbtxt
from tritongen.errors import Failed
from tritongen.files.atomic import write_file
from tritongen.findings import Finding
from tritongen.inference.loaded import bound_to_files
from tritongen.inference.under_test import ModelUnderTest
from tritongen.linting.outline import outline
from tritongen.records.results import Setting, Tuning
from tritongen.repository.listing import StoredModel, list_models
from tritongen.repository.store import CONFIG, altered_files, locked
from tritongen.server.endpoint import Endpoint
from tritongen.tuning import search
from tritongen.tuning.tuner import Tuner
from tritongen.validation.verdict import validate_model
from tritongen.workflows.journal import Journal


def tune_model(endpoint: Endpoint, subject: ModelUnderTest, journal: Journal, *, apply: bool) -> None:
    with ExitStack() as stack:
        tuner = Tuner(endpoint, subject, stack)
        try:
            best, current = tuner.search()
            fields, is_within = tuner.fields(best.setting), search.excess(best, tuner.budget) <= 1
            validation, findings = validate_model(tuner.live_with(best.setting))
        finally:
            if endpoint.info.kind == "url":  # A server that others use gets its own config back.
                with suppress(Failed):
                    tuner.live_with(Setting(concurrency=1))
    journal.findings += findings
    is_applied = bool(apply and fields and is_within and validation.status != "failed")
    if not is_within:
        message = f"No config is within the budget; the nearest, {best.setting}, has a p99 of {best.p99_ms:.4g} ms."
        journal.findings.append(
            Finding("budget-unreachable", "error", subject.name, best.failure or message, "Raise the budget.")
        )
    elif fields and is_applied:
        _write_back(subject.stored, fields)
        # What was validated is now the repository's config, so the validation is evidence for it.
        (written,) = list_models(journal.repository, [subject.name])
        validation = bound_to_files(validation, dataclasses.replace(subject, stored=written))
    journal.validations.append(validation)
    if is_within and tuner.budget.max_memory_mb and best.memory_mb is None:
        message = "This server's memory cannot be seen from here, so that budget was not checked."
        journal.findings.append(
            Finding("memory-unknown", "warning", subject.name, message, "Tune on the server's machine.")
        )
    if is_within and fields:
        remedy = f"In a spec: config: {json.dumps(fields)}" if is_applied else "Write it back with --apply."
        message = (
            f"The best is {best.setting}: {best.throughput / max(current.throughput, 1e-9):.2f} times the "
            "throughput of the config as it was."
        )
        journal.findings.append(Finding("tuned", "info", subject.name, message, remedy))
    trials = tuple(tuner.trials)
    journal.tunings.append(
        Tuning(
            model=subject.name,
            trials=trials,
            front=tuple(search.front(trials)),
            best=best,
            current=current,
            config=fields or {},
            applied=is_applied,
        )
    )
    tuner.journal.unlink(missing_ok=True)


def _write_back(model: StoredModel, fields: dict[str, Any]) -> None:
    folder, record = model.folder, model.record
    with locked(folder.parent) as store:
        if record and not altered_files(folder, record):
            contents = {name: folder / name for name in record.files if name != CONFIG}
            store.install(record.model_copy(update={"tuned": record.tuned | fields}), dict(contents))
            return
        # Someone's own config: only these fields are replaced, and the rest stays as they wrote it.
        before = (folder / CONFIG).read_bytes() if (folder / CONFIG).exists() else b""
        text = before.decode(errors="surrogateescape")
        for start, end in sorted(outline(text).spans(fields), reverse=True):
            text = text[:start] + text[end:].lstrip(" ,;").removeprefix("\n")
        if before:
            write_file(folder / f"{CONFIG}.before-tuning", before)
        text = f"{text.rstrip()}\n\n# Found by tritongen tune.\n{pbtxt.to_text(pbtxt.from_mapping(fields))}"
        write_file(folder / CONFIG, text.encode(errors="surrogateescape"))
