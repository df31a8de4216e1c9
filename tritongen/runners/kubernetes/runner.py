"""One job as one Kubernetes Job: submitted or picked up, followed, collected and removed."""

import getpass
import math
import platform
import shlex
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritongen import progress
from tritongen.errors import Failed, NoNode, TritongenError, Unreachable
from tritongen.files.digests import digest_of
from tritongen.processes import describe_exit
from tritongen.runners.answers import ask_once
from tritongen.runners.jobs import Answer, ImageRunner, Job
from tritongen.runners.kubernetes.cluster import Cluster, Tracked, cluster_for
from tritongen.runners.kubernetes.manifests import OWNER, STORE, job_name, manifest
from tritongen.runners.kubernetes.pods import State
from tritongen.runners.kubernetes.storage import Storage
from tritongen.spec.schema import Kubernetes
from tritongen.targets.gpus import Gpu

IN_FLIGHT = 256
_A_DAY_S = 86400
_TRANSFER_FAILED = 1
"""The exit status of a pod that could not fetch its inputs or send its results."""
_TRANSFERS = threading.Semaphore(4)
_SAME_JOB: dict[str, threading.Lock] = defaultdict(threading.Lock)
_CHECK_AFTER_S = 10
"""How long a Job may be silent before it is asked about."""


@dataclass(frozen=True)
class KubernetesRunner(ImageRunner):
    image: str
    settings: Kubernetes

    is_cluster = True
    jobs_in_flight = IN_FLIGHT

    @property
    def cluster(self) -> Cluster:
        return cluster_for(self.settings.context, self.settings.namespace)

    def gpus(self, *, may_start: bool = True) -> tuple[Gpu, ...]:
        """Return no GPUs: a job names only an architecture, and the cluster chooses the GPU."""
        return ()

    def cluster_archs(self) -> list[str]:
        return self.cluster.architectures(self.settings.node_selector)

    def probe(self, request: dict[str, Any], *, pull: bool) -> Answer | None:
        """Return what the image holds. A tag may move to another image, so a tag's answer is cached only for a day."""
        return ask_once(self if pull else None, self.image, request, math.inf if "@" in self.image else _A_DAY_S)

    def manifest(self, job: Job) -> dict[str, Any]:
        """Return the Job's manifest, with placeholders for where the storage will hold the job."""
        name = job_name(job, self.image, self.settings, job.digests())
        root = "SIGNED-URL-OF" if self.settings.is_remote else STORE
        return manifest(name, job, self.image, self.settings, (f"{root}/jobs/{name}/order", "SHA256"), _owner())

    def command(self, job: Job) -> str:
        command = shlex.join(job.request.get("command", ["python3", "worker.py"]))
        return f"(in {self.image}, in a copy of {job.folder}) {command}"

    def run(self, job: Job) -> str:
        storage = Storage(self.settings)
        cluster = self.cluster
        files = job.inputs()
        digests = job.digests()
        name = job_name(job, self.image, self.settings, digests)
        with _SAME_JOB.setdefault(name, threading.Lock()), cluster.tracking(name) as tracked:
            if job.cancelled.is_set():
                return "was cancelled"
            with _TRANSFERS:
                metadata = self._submit(name, job, storage, files, digests)
            is_ours = metadata.get("labels", {}).get(OWNER) == _owner()
            try:
                self._follow(job, tracked, metadata)
                with _TRANSFERS:
                    return describe_exit(storage.receive(name, job.folder))
            except TritongenError as error:
                is_ours = is_ours and not isinstance(error, Unreachable)
                state = tracked.states.get(metadata["uid"])
                if state and state.exit_status == _TRANSFER_FAILED:
                    with _TRANSFERS:
                        storage.remove_damaged(digests.values())
                raise
            finally:
                if is_ours:  # Someone else's Job is theirs to collect, too.
                    cluster.delete(name, metadata["uid"])
                    with suppress(TritongenError):
                        storage.discard(name)

    def _submit(
        self, name: str, job: Job, storage: Storage, files: Mapping[str, Path], digests: Mapping[str, str]
    ) -> dict[str, Any]:
        """Pick up the Job of this name, or create it, and return its metadata. A failed Job is deleted first."""
        cluster = self.cluster
        for _ in range(20):
            existing = cluster.read(name)
            if existing and not existing["status"].get("failed") and not existing["metadata"].get("deletionTimestamp"):
                progress.log.info("%s: picking up the Job %s", job.name, name)
                for pod in cluster.pods_of(existing["metadata"]["uid"]):
                    cluster.note(pod)
                return dict(existing["metadata"])
            if existing:
                cluster.delete(name, existing["metadata"]["uid"])
                time.sleep(0.2)
                continue
            order = storage.send(name, files, digests)
            if created := cluster.create(manifest(name, job, self.image, self.settings, order, _owner())):
                return dict(created["metadata"])
        raise Failed("kubernetes-refused", job.name, f"A failed Job {name} is in the way.", "Delete it.")

    def _follow(self, job: Job, tracked: Tracked, metadata: Mapping[str, Any]) -> None:
        """Wait until the Job is done, and show its progress. Raise if it fails or stays too long in one phase."""
        waits = {"no node": self.settings.node_wait, "running": job.timeout}
        state = State("new", "submitted")
        while state.phase != "done":
            if state.phase == "failed":
                raise state.error(state.code, job.name, state.text, state.remedy)
            since = asked = time.monotonic()
            shown = state.text
            if state.phase == "no node":
                shown = f"waiting for an {job.arch} node" if job.arch else "waiting for a node"
            with progress.step(f"{job.name}: {shown}"):
                while (latest := tracked.states.get(metadata["uid"], state)).phase == state.phase:
                    if job.cancelled.is_set():
                        raise Failed("cancelled", job.name, "It was cancelled.")
                    if failure := self.cluster.failure:
                        raise failure
                    if time.monotonic() - since > waits.get(state.phase, self.settings.queue_wait):
                        raise self._timeout_error(job, latest, metadata)
                    if time.monotonic() - asked > _CHECK_AFTER_S * (1 if state.phase == "new" else 30):
                        self._check_job(job, tracked, metadata)
                        asked = time.monotonic()
                    tracked.changed.wait(0.5)
                    tracked.changed.clear()
            state = latest

    def _check_job(self, job: Job, tracked: Tracked, metadata: Mapping[str, Any]) -> None:
        """Ask about the Job itself, since no pod reports that it is gone, has lost its pod, or may not make one."""
        current = self.cluster.read(metadata["name"])
        if not current or current["metadata"]["uid"] != metadata["uid"]:
            raise Failed("pod-deleted", job.name, "Someone else deleted its Job.", "Run again.")
        if current["status"].get("succeeded"):
            tracked.states[metadata["uid"]] = State("done", "done")
        if current["status"].get("active"):
            return
        refusal = self.cluster.warning(f"involvedObject.uid={metadata['uid']}")
        if refusal and "exceeded quota" not in refusal:
            raise Failed(
                "pod-refused", job.name, f"Its Job has no pod: {refusal[:400]}", "Check `kubernetes` in the spec."
            )

    def _timeout_error(self, job: Job, state: State, metadata: Mapping[str, Any]) -> TritongenError:
        if state.phase == "running":
            message = f"It was stopped after its time-out of {job.timeout:g} s."
            return Failed("build-failed", job.name, message, "Raise --build-timeout.")
        if state.phase == "no node":
            message = f"The cluster has no {job.arch or 'GPU'} node that takes it: {state.text}"
            remedy = "Check GPU Feature Discovery's labels, and the tolerations. For an autoscaler, raise `node_wait`."
            return NoNode("no-node", job.name, message, remedy)
        pods = self.cluster.pods_of(metadata["uid"])
        warning = self.cluster.warning(f"involvedObject.uid={(pods[0]['metadata'] if pods else metadata)['uid']}")
        message = f"After {self.settings.queue_wait:g} s it was still {state.text}"
        if warning:
            message += f". {warning[:300]}"
        return NoNode("no-node", job.name, message, "Raise `kubernetes: {queue_wait: ...}`, or make room.")


def _owner() -> str:
    with suppress(KeyError, OSError):
        return digest_of([platform.node(), getpass.getuser()])[:16]
    return digest_of([platform.node()])[:16]
