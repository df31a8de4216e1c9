"""A pod's status in plain words."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tritongen.errors import Failed, ImageMissing

_UNPULLABLE = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_ONLY_BUSY = re.compile(r"Insufficient |Too many pods|unbound immediate")


@dataclass(frozen=True)
class State:
    phase: Literal["new", "no node", "queued", "starting", "running", "done", "failed"]
    text: str
    code: str = ""
    remedy: str = ""
    exit_status: int | None = None
    error: type[Failed] = Failed


def state_of(pod: Mapping[str, Any], *, is_gone: bool = False) -> State:
    status, node = pod.get("status", {}), pod["spec"].get("nodeName")
    state: Mapping[str, Any] = next(
        (container.get("state", {}) for container in status.get("containerStatuses", ())), {}
    )
    waiting, ended = state.get("waiting", {}), state.get("terminated", {})
    conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
    disrupted = conditions.get("DisruptionTarget", {})
    if status.get("phase") == "Succeeded":
        return State("done", "done")
    if ended.get("reason") == "OOMKilled":
        remedy = "Raise `kubernetes: {resources: {limits: {memory: ...}}}`."
        return State("failed", f"Its pod ran out of memory on {node}.", "pod-out-of-memory", remedy)
    if status.get("reason") == "Evicted" or disrupted.get("status") == "True":
        reason = _one_line(status.get("message") or disrupted.get("message"))
        return State(
            "failed", f"Its pod was evicted from {node}: {reason}", "pod-evicted", "Run again; what finished is cached."
        )
    if status.get("reason") == "DeadlineExceeded":
        return State("failed", f"Its pod on {node} passed its deadline.", "pod-failed", "Raise --build-timeout.")
    if is_gone or pod["metadata"].get("deletionTimestamp"):
        return State("failed", "Someone else deleted its pod.", "pod-deleted", "Run again; what finished is cached.")
    if waiting.get("reason") in _UNPULLABLE:
        message = f"{node} cannot pull {pod['spec']['containers'][0]['image']}: {_one_line(waiting.get('message'))}"
        remedy = "Check its name, and `kubernetes: {image_pull_secrets: [...]}`."
        return State("failed", message, "image-missing", remedy, error=ImageMissing)
    if status.get("phase") == "Failed" or waiting.get("reason", "").startswith(("CreateContainer", "RunContainer")):
        lines = (ended.get("message") or waiting.get("message") or status.get("message") or "").strip().splitlines()
        how = f" with status {ended['exitCode']}" if ended else ""
        message = f"Its pod failed on {node}{how}: {_one_line(lines[-1] if lines else None)}"
        remedy = "Check that the image has python3, and that the pod reaches the storage."
        return State("failed", message, "pod-failed", remedy, ended.get("exitCode"))
    if node and ("running" in state or ended):
        return State("running", f"running on {node}")
    if node:
        return State("starting", f"starting on {node}")
    scheduler_message = conditions.get("PodScheduled", {}).get("message", "").partition(" preemption:")[0]
    if _ONLY_BUSY.search(scheduler_message):
        return State("queued", f"waiting for room: {_one_line(scheduler_message)}")
    return State("no node", _one_line(scheduler_message)) if scheduler_message else State("new", "submitted")


def _one_line(message: str | None) -> str:
    """Return the message on one line, without the query of any URL, which may be a signature."""
    return re.sub(r"(://\S+?)\?\S*", r"\1", " ".join((message or "no reason was given").split()))[:400]
