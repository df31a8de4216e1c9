"""Gets a plan's answers from the TensorRT that built it, in a job, with no server in between."""

import io
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tritongen.data.arrays import Array, Feed, numpy_type
from tritongen.datatypes import DATATYPES
from tritongen.errors import Failed
from tritongen.plans import trtexec
from tritongen.plans.builds import PlanBuild
from tritongen.plans.requests import bound_datatype
from tritongen.plans.trials import Trials
from tritongen.runners.jobs import ANSWERS, Job

_TEXT = "TEXT"
"""The type of an output as trtexec exports it: decimal numbers, with commas between them."""


def plan_answers(
    trials: Trials,
    plan_build: PlanBuild,
    plan: Path,
    feeds: Sequence[tuple[Feed, int]],
    bindings: Collection[str] | None,
    folder: Path,
) -> list[Feed]:
    """Run the plan on each feed, which comes with its profile's index.

    `bindings` names the plan's tensors, if known.
    """
    environment, build_request = plan_build.environment, plan_build.request
    toolchain = environment.toolchain
    files = {"model.plan": plan, **plan_build.files}
    runs = []
    request = {key: build_request[key] for key in ("builder", "library", "plugins", "options", "arch", "needs_gpu")}
    for number, (feed, profile) in enumerate(feeds):
        inputs = {}
        for index, name in enumerate(name for name in feed if bindings is None or name in bindings):
            array, file = feed[name], f"input.{number}.{index}"
            datatype = next(kind for kind in DATATYPES if numpy_type(kind) == array.dtype)
            datatype = bound_datatype(datatype, toolchain, is_input=True)
            files[file] = folder / file
            files[file].write_bytes(array.astype(numpy_type(datatype)).tobytes())
            inputs[name] = {"file": file, "shape": list(array.shape)}
            if name in build_request["shape_tensors"]:
                inputs[name]["values"] = array.ravel().tolist()
        run: dict[str, Any] = {"inputs": inputs, "profile": profile}
        if toolchain.builder == "trtexec":
            run["command"] = trtexec.answer_command(environment.program, toolchain.version, request, run)
        runs.append(run)
    request |= {"action": "answer", "runs": runs}
    job = Job(f"{plan_build.name}-answers", folder / "answers", request, None, files, plan_build.gpu)
    response = trials.execute(plan_build, job)
    if response.get("error"):
        raise Failed("fault-not-located", plan_build.name, " ".join(str(response["error"]).split())[:400])
    with zipfile.ZipFile(job.folder / ANSWERS) as archive:
        return [
            {name: _array(output, archive.read) for name, output in outputs.items()} for outputs in response["answers"]
        ]


def _array(output: Mapping[str, Any], read: Callable[[str], bytes]) -> Array:
    content = read(output["file"])
    if output["datatype"] != _TEXT:
        return np.frombuffer(content, numpy_type(output["datatype"])).reshape(output["shape"])
    if not content.strip():
        return np.empty(output["shape"])
    return np.loadtxt(io.BytesIO(content.replace(b",", b"\n")), ndmin=1).reshape(output["shape"])
