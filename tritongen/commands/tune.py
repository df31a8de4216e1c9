"""`tune`: the fastest config within a latency budget."""

from pathlib import Path
from typing import Unpack

from tritongen.errors import BadInput
from tritongen.options import Options, StrPath
from tritongen.proving.tester import ModelTester
from tritongen.records.results import Results
from tritongen.spec.options import ParsedOptions
from tritongen.tuning.task import TuningTask


def tune(repository: StrPath, *, apply: bool = False, **options: Unpack[Options]) -> Results:
    """Search instances, batch size, queue delay and CUDA graphs. The budgets are those of `bench`."""
    parsed = ParsedOptions.for_command("tune", options)
    if parsed.repo_settings.server_kind == "url" and not options.get("load"):
        message = "Tuning reloads the model many times, which disturbs whoever else uses that server."
        raise BadInput("option-invalid", "--server", message, "Allow it with --load.")
    tester = ModelTester.of_repository("tune", Path(repository), parsed)
    tester.subjects = [subject for subject in tester.subjects if subject.stored.traits.serves != "steps"]
    tester.serve_each(TuningTask(apply), validates=True)
    return tester.finish()
