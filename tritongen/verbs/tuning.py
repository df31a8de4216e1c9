"""`tune`: search for the best config, validate it, and write it back."""

import dataclasses
import json
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Unpack

from tritongen import pbtxt
from tritongen.errors import BadInput, Failed
from tritongen.files.atomic import write_file
from tritongen.findings import Finding
from tritongen.linting.outline import outline
from tritongen.measure import tuning
from tritongen.measure.live import bound_to_files
from tritongen.measure.subject import Subject
from tritongen.measure.tuner import Tuner
from tritongen.records.results import Results, Setting, Tuning
from tritongen.repository.listing import StoredModel, list_models
from tritongen.repository.store import CONFIG, altered_files, locked
from tritongen.server.endpoint import Endpoint
from tritongen.validation.verdict import validate_model
from tritongen.verbs.measuring import Session
from tritongen.verbs.options import Given, Options, StrPath
from tritongen.verbs.serving import server_options


def tune(repository: StrPath, *, apply: bool = False, **options: Unpack[Options]) -> Results:
    """Search instances, batch size, queue delay and CUDA graphs. The budgets are those of `bench`."""
    given, name = Given.of(options), options.get("name")
    if "://" in (given.job.server or "") and not options.get("load"):
        message = "Tuning reloads the model many times, which disturbs whoever else uses that server."
        raise BadInput("option-invalid", "--server", message, "Allow it with --load.")
    models = list_models(Path(repository), [name] if name else [])
    session = _TuningSession(Path(repository), given, given.job, "tune", server_options(given, given.job))
    session.apply, session.tunings = apply, []
    session.go([model for model in models if model.backend != "ensemble"], given.settings, {})
    return session.finish(Results(command="tune", repository=str(repository), tunings=tuple(session.tunings)))


class _TuningSession(Session):
    apply: bool
    tunings: list[Tuning]

    def _exercise(self, endpoint: Endpoint, subject: Subject) -> None:
        with ExitStack() as stack:
            tuner = Tuner(endpoint, subject, stack)
            try:
                best, current = tuner.search()
                fields, is_within = tuner.fields(best.setting), tuning.excess(best, tuner.budget) <= 1
                validation, findings = validate_model(tuner.live_with(best.setting))
            finally:
                if endpoint.info.kind == "url":  # A server that others use gets its own config back.
                    with suppress(Failed):
                        tuner.live_with(Setting(concurrency=1))
        self.findings += findings
        is_applied = bool(self.apply and fields and is_within and validation.status != "failed")
        if not is_within:
            message = f"No config is within the budget; the nearest, {best.setting}, has a p99 of {best.p99_ms:.4g} ms."
            self.findings.append(
                Finding("budget-unreachable", "error", subject.name, best.failure or message, "Raise the budget.")
            )
        elif fields and is_applied:
            _write_back(subject.stored, fields)
            # What was validated is now the repository's config, so the validation is evidence for it.
            (written,) = list_models(self.repository, [subject.name])
            validation = bound_to_files(validation, dataclasses.replace(subject, stored=written))
        self.validations.append(validation)
        if is_within and tuner.budget.max_memory_mb and best.memory_mb is None:
            message = "This server's memory cannot be seen from here, so that budget was not checked."
            self.findings.append(
                Finding("memory-unknown", "warning", subject.name, message, "Tune on the server's machine.")
            )
        if is_within and fields:
            remedy = f"In a spec: config: {json.dumps(fields)}" if is_applied else "Write it back with --apply."
            message = (
                f"The best is {best.setting}: {best.throughput / max(current.throughput, 1e-9):.2f} times the "
                "throughput of the config as it was."
            )
            self.findings.append(Finding("tuned", "info", subject.name, message, remedy))
        trials = tuple(tuner.trials)
        self.tunings.append(
            Tuning(
                model=subject.name,
                trials=trials,
                front=tuple(tuning.front(trials)),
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
