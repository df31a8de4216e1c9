"""`bench`: throughput and latency, and the gates on them."""

from pathlib import Path
from typing import Unpack

from tritongen.options import Options, StrPath
from tritongen.proving import tasks
from tritongen.proving.baselines import baseline_pairs, race_baselines
from tritongen.proving.tester import ModelTester
from tritongen.records.results import Results
from tritongen.spec.options import ParsedOptions


def bench(repository: StrPath, **options: Unpack[Options]) -> Results:
    """Measure each model's throughput and latency through a running Triton."""
    tester = ModelTester.of_repository("bench", Path(repository), ParsedOptions.for_command("bench", options))
    pairs = baseline_pairs(tester)
    tester.serve_each(tasks.measure, validates=False)
    race_baselines(tester, pairs)
    return tester.finish()
