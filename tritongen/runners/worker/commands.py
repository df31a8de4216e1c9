"""Runs tritongen's own commands, in an image that has it, beside that image's Triton."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from typing import Any


def run(request: dict[str, Any]) -> dict[str, Any]:
    program = shutil.which("/opt/tritongen/bin/tritongen") or shutil.which("tritongen")
    if program is None:
        return {"error": "The image has no tritongen; docker/Dockerfile builds one that does."}
    os.environ["TRITONGEN_CACHE"] = os.path.abspath("cache")
    outputs: dict[str, Any] = {}
    for arguments in request["commands"]:
        if arguments[0] == "bench" and outputs["validate"]["exit_code"]:
            continue  # The speed of wrong answers is of no use.
        done = subprocess.run([program, *arguments, "--format", "json"], stdout=subprocess.PIPE)
        if not done.stdout:
            return {"error": f"`tritongen {arguments[0]}` ended with status {done.returncode}."}
        outputs["against" if arguments[0] in outputs else arguments[0]] = json.loads(done.stdout)
    if os.path.isdir("recording"):
        shutil.make_archive("recording", "zip", "recording")
    return {"outputs": outputs}
