"""`validate`: the served answers against the source model's, or against a recording."""

from functools import partial
from pathlib import Path
from typing import Unpack

from tritongen.errors import BadInput
from tritongen.options import Options, StrPath, spelling
from tritongen.proving import tasks
from tritongen.proving.recordings import recordings_for
from tritongen.proving.tester import ModelTester
from tritongen.publishing.opening import read_repository
from tritongen.records.results import Results
from tritongen.spec.options import ParsedOptions
from tritongen.validation.replay import options_for_replay

_UNUSED_WITH = {
    "replay": ("record", "against"),
    "against": ("data", "targets", "expected", "shapes", "time_budget", "record"),
}


def validate(repository: StrPath, **options: Unpack[Options]) -> Results:
    """Check through a running Triton that each model gives its source model's answers, or those of a recording."""
    _refuse_unused(options)
    opened = read_repository(repository)
    replay = options.get("replay")
    if replay:
        options = options_for_replay(Path(replay), opened.folder, options)
    if opened.place:
        options["results"] = options.get("results") or f"{opened.name}-results"
    parsed = ParsedOptions.for_command("validate", options)
    tester = ModelTester.of_repository("validate", opened.folder, parsed)
    if replay:
        tester.journal.folder = None  # One request is no record of the model.
        tester.serve_each(partial(tasks.replay, Path(replay)), validates=True)
        return opened.shown(tester.finish())
    record = parsed.path("record")
    against = parsed.path("against")
    models = [subject.stored for subject in tester.subjects]
    for outcome in () if against else opened.code_not_run(options.get("name")):
        tester.journal.add_caveat(outcome)
    with recordings_for(models, opened.folder, record, against) as recordings:
        task = partial(tasks.compare_with_recording if against else tasks.validate, recordings=recordings)
        tester.serve_each(task, validates=True, checks_inputs=not (record or against))
    recordings.conclude(tester.journal, is_whole_repository=not (options.get("name") or options.get("only_arch")))
    if record:
        recordings.note_recording(record, tester.journal)
    return opened.shown(tester.finish())


def _refuse_unused(options: Options) -> None:
    for mode, keys in _UNUSED_WITH.items():
        for key in keys:
            if options.get(mode) and options.get(key):
                message = f"{spelling((mode,))} sends saved requests, so this would have no effect."
                raise BadInput("option-invalid", spelling((key,)), message, "Give only one of the two.")
