"""The Job for a job directory. Pure, so that a dry run shows what a real one submits."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tritongen.files.digests import digest_of
from tritongen.runners.jobs import Job
from tritongen.spec.schema import Kubernetes
from tritongen.targets.arch import capability

MANAGED = {"app.kubernetes.io/managed-by": "tritongen"}
OWNER = "tritongen/owner"
MAJOR, MINOR = "nvidia.com/gpu.compute.major", "nvidia.com/gpu.compute.minor"
STORE = "/store"
_NOBODY = 65534
_TRANSFER_S = 1800
_KEPT_S = 86400


def job_name(job: Job, image: str, settings: Kubernetes, digests: Mapping[str, str]) -> str:
    """Return the Job's name. The same work has the same name, which is how a rerun finds its Job."""
    key = digest_of(
        [image, job.arch, job.timeout, settings.model_dump(mode="json", exclude={"node_wait", "queue_wait"}), digests]
    )
    return f"tritongen-{re.sub(r'[^a-z0-9]+', '-', job.name.lower())[-36:].strip('-') or 'job'}-{key[:12]}"


def manifest(
    name: str, job: Job, image: str, settings: Kubernetes, order: tuple[str, str], owner: str
) -> dict[str, Any]:
    """Return the Job's manifest. `order` is the location and the digest of the list of the job's files."""
    labels = MANAGED | {OWNER: owner}
    resources = {key: dict(values) for key, values in settings.resources.items()}
    selector = dict(settings.node_selector)
    affinity = None
    # A container that asks for two kinds of device may get either, so a MIG instance takes the place of the GPU.
    if job.uses_gpu and not any(key.startswith("nvidia.com/mig-") for key in resources.get("limits", {})):
        resources["limits"] = {"nvidia.com/gpu": "1"} | resources.get("limits", {})
    if job.arch:
        selector |= dict(zip((MAJOR, MINOR), map(str, capability(job.arch)), strict=True))
    else:  # A node that will need this image anyway.
        terms = [{"weight": 1, "preference": {"matchExpressions": [{"key": MAJOR, "operator": "Exists"}]}}]
        affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}
    volumes: dict[str, dict[str, Any]] = {
        "/tritongen": {"emptyDir": {}},
        "/dev/shm": {"emptyDir": {"medium": "Memory"}},
    }
    if not settings.is_remote:
        volumes[STORE] = {"persistentVolumeClaim": {"claimName": settings.volume_claim or "tritongen"}}
    courier = Path(__file__).parent.with_name("worker").joinpath("courier.py").read_text(encoding="utf-8")
    container = {
        "name": "job",
        "image": image,
        # This replaces the image's entry point, which may be any program; the worker runs NGC's itself.
        # Kubernetes expands $(NAME) in it.
        "command": [word.replace("$", "$$") for word in ("python3", "-c", courier, *order)],
        "workingDir": "/tritongen",
        "env": [{"name": "HOME", "value": "/tmp"}],
        "resources": resources,
        "volumeMounts": [{"name": Path(path).name, "mountPath": path} for path in volumes],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    user = settings.user or os.getuid() or _NOBODY
    pod = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 1,
        # Counted from the pod's start, and so not while it waits for a GPU.
        "activeDeadlineSeconds": int(job.timeout) + _TRANSFER_S,
        "serviceAccountName": settings.service_account,
        "runtimeClassName": settings.runtime_class,
        "nodeSelector": selector,
        "affinity": affinity,
        "tolerations": [
            {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"},
            *(toleration.model_dump(exclude_none=True) for toleration in settings.tolerations),
        ],
        "imagePullSecrets": [{"name": secret} for secret in settings.image_pull_secrets],
        "securityContext": {"runAsNonRoot": True, "runAsUser": user, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container],
        "volumes": [{"name": Path(path).name, **source} for path, source in volumes.items()],
    }
    place = {"namespace": settings.namespace} if settings.namespace else {}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, **place, "labels": labels, "annotations": {"tritongen/cell": job.name}},
        "spec": {
            "backoffLimit": 0,
            "ttlSecondsAfterFinished": _KEPT_S,
            "template": {"metadata": {"labels": labels}, "spec": {k: v for k, v in pod.items() if v or v is False}},
        },
    }
