"""Checks samples, labels and expected outputs before any work starts. A cached answer imports nothing heavy."""

import json
import os
from contextlib import suppress
from functools import lru_cache

from tritongen import progress
from tritongen.data.samples import SampleCheck
from tritongen.files.cache import memo_file, remember
from tritongen.files.digests import code_digest, digest_of, path_digest
from tritongen.files.text import require_file
from tritongen.findings import Finding


def check_samples(check: SampleCheck) -> list[Finding]:
    """Raise for what does not fit, log the count and the classes, and return a warning for all that is left out."""
    if check.targets:
        require_file(check.targets, "a file of labels")
    files = [
        check.samples.digest,
        check.targets and path_digest(check.targets),
        check.expected and check.expected.digest,
    ]
    memo = memo_file("surveys", f"{digest_of([files, repr(check), code_digest('data')])}.json")
    known = None
    with suppress(OSError, ValueError):
        known = json.loads(memo.read_bytes())
    if known is None:
        from tritongen.data.survey import survey

        known = survey(check)
        if not check.samples.is_code:  # Code may read files that its digest does not cover.
            remember(memo, json.dumps(known))
    summary, warnings = known
    _log_once(f"{check.samples.path.name}: {summary}")
    subject = os.path.abspath(check.samples.path)
    return [Finding("samples-unused", "warning", subject, message, remedy) for message, remedy in warnings]


@lru_cache(1)
def _log_once(line: str) -> None:
    """Log a line once. Variants share their samples, and `run` checks them to build and again to validate."""
    progress.log.info("%s", line)
