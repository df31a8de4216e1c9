"""`bench`: throughput and latency, and the gates on them."""

from pathlib import Path
from typing import Unpack

from tritongen.options import Options, StrPath
from tritongen.records.results import Results
from tritongen.workflows import tasks
from tritongen.workflows.options import ParsedOptions
from tritongen.workflows.racing import baseline_pairs, race_baselines
from tritongen.workflows.testing import ModelTester


def bench(repository: StrPath, **options: Unpack[Options]) -> Results:
    """Measure each model's throughput and latency through a running Triton."""
    tester = ModelTester.of_repository("bench", Path(repository), ParsedOptions.of(options))
    pairs = baseline_pairs(tester)
    tester.serve_each(tasks.measure, validates=False)
    race_baselines(tester, pairs)
    return tester.finish()
