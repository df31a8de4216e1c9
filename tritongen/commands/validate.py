"""`validate`: the served answers against the source model's."""

from functools import partial
from pathlib import Path
from typing import Unpack

from tritongen.options import Options, StrPath
from tritongen.records.results import Results
from tritongen.validation.replay import read_failure
from tritongen.workflows import tasks
from tritongen.workflows.options import ParsedOptions
from tritongen.workflows.testing import ModelTester


def validate(repository: StrPath, **options: Unpack[Options]) -> Results:
    """Check through a running Triton that each model gives its source model's answers."""
    replay = options.get("replay")
    if replay:
        options["name"] = options.get("name") or read_failure(Path(replay))[0].model
    tester = ModelTester.of_repository("validate", Path(repository), ParsedOptions.of(options))
    if replay:
        tester.journal.folder = None  # One request is no record of the model.
    tester.serve_each(partial(tasks.replay, Path(replay)) if replay else tasks.validate, validates=True)
    return tester.finish()
