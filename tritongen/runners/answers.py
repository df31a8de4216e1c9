"""Runs a probe as a job, and keeps an image's answer in the cache."""

import json
import math
import time
from contextlib import suppress
from typing import Any

from tritongen.files.cache import memo_file, remember, scratch_folder
from tritongen.files.digests import digest_of
from tritongen.runners.jobs import Answer, Job, Runner, execute


def ask(runner: Runner, request: dict[str, Any]) -> Answer:
    with scratch_folder() as folder:
        return execute(runner, Job("probe", folder / "probe", {"action": "probe", **request}))


def ask_once(runner: Runner | None, image: str, request: dict[str, Any], seconds: float = math.inf) -> Answer | None:
    """Return the cached answer if it is younger than `seconds`. Otherwise ask the runner, if there is one."""
    memo = memo_file("probes", f"{digest_of([image, request])}.json")
    with suppress(OSError, ValueError):
        if time.time() - memo.stat().st_mtime < seconds:
            return dict(json.loads(memo.read_text()))
    answer = ask(runner, request) if runner else None
    if answer and "error" not in answer:
        remember(memo, json.dumps(answer))
    return answer
