"""The API server, through the official client: Jobs, and one watch on their pods for however many there are."""

import json
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from tritongen.errors import BadInput, Failed, TritongenError, Unavailable, Unreachable
from tritongen.runners.kubernetes.manifests import MAJOR, MANAGED, MINOR
from tritongen.runners.kubernetes.pods import State, state_of

_SELECTOR = ",".join(f"{key}={value}" for key, value in MANAGED.items())
_TIMEOUT = (10, 60)
_WATCH_S = 300
_MAX_BREAKS = 8
_LOCK = threading.Lock()


def cluster_for(context: str | None, namespace: str | None) -> "Cluster":
    with _LOCK:
        return _cluster(context, namespace)


@cache
def _cluster(context: str | None, namespace: str | None) -> "Cluster":
    return Cluster(context, namespace)


class _Forbidden(Unavailable):
    """The cluster denies a right, so asking again cannot help."""


class Tracked:
    """The pods of the Jobs of one name, by their Job's uid: an earlier Job's may still be there."""

    def __init__(self) -> None:
        self.states: dict[str, State] = {}
        self.changed = threading.Event()


class Cluster:
    def __init__(self, context: str | None, namespace: str | None) -> None:
        try:
            from kubernetes import client
        except ImportError as error:
            remedy = "Install tritongen's `kubernetes` extra."
            raise Unavailable("kubernetes-missing", "Kubernetes", "Its client is not installed.", remedy) from error
        settings = client.Configuration()
        context_namespace = _load_configuration(settings, context)
        settings.connection_pool_maxsize, settings.retries = 16, 2
        api = client.ApiClient(settings)
        self.namespace = namespace or context_namespace or "default"
        self._core, self._batch = client.CoreV1Api(api), client.BatchV1Api(api)
        self._tracked: dict[str, Tracked] = {}
        self._lock, self._calls = threading.Lock(), threading.Semaphore(8)
        self._watcher: threading.Thread | None = None
        self.failure: TritongenError | None = None
        """Why the watch cannot go on."""

    def architectures(self, selector: Mapping[str, str]) -> list[str]:
        wanted = ",".join([MAJOR, MINOR, *(f"{key}={value}" for key, value in selector.items())])
        nodes = self._call(
            "list the nodes; name the architectures with --arch", self._core.list_node, label_selector=wanted
        )
        labels = [node["metadata"]["labels"] for node in nodes["items"]]
        return sorted({f"sm{node_labels[MAJOR]}{node_labels[MINOR]}" for node_labels in labels})

    def create(self, manifest: Mapping[str, Any]) -> dict[str, Any]:
        """Create a Job and return it. The result is empty if a Job of that name exists."""
        return self._call("create a Job", self._batch.create_namespaced_job, self.namespace, manifest, tolerated=409)

    def read(self, name: str) -> dict[str, Any]:
        return self._call("read a Job", self._batch.read_namespaced_job, name, self.namespace, tolerated=404)

    def delete(self, name: str, uid: str) -> None:
        """Delete the Job with this uid, and its pod. Another Job that has taken its name stays."""
        body = {"propagationPolicy": "Background", "preconditions": {"uid": uid}}
        with suppress(TritongenError):
            self._call("delete a Job", self._batch.delete_namespaced_job, name, self.namespace, body=body)

    def warning(self, field: str) -> str | None:
        """Return the latest warning about an object, if the user may read events."""
        with suppress(TritongenError):
            events = self._call(
                "", self._core.list_namespaced_event, self.namespace, field_selector=f"type=Warning,{field}"
            )
            return next((str(event.get("message")) for event in reversed(events["items"])), None)
        return None

    def pods_of(self, uid: str) -> list[dict[str, Any]]:
        selector = f"batch.kubernetes.io/controller-uid={uid}"
        return list(
            self._call("list pods", self._core.list_namespaced_pod, self.namespace, label_selector=selector)["items"]
        )

    @contextmanager
    def tracking(self, name: str) -> Iterator[Tracked]:
        with self._lock:
            tracked = self._tracked[name] = Tracked()
            if self._watcher is None:
                self.failure = None
                self._watcher = threading.Thread(target=self._watch, daemon=True)
                self._watcher.start()
        try:
            yield tracked
        finally:
            self._tracked.pop(name, None)

    def note(self, pod: Mapping[str, Any], *, is_gone: bool = False) -> None:
        """Record a pod's state, if its Job is tracked and has not ended."""
        for owner in pod["metadata"].get("ownerReferences", ()):
            tracked = self._tracked.get(owner["name"])
            earlier = tracked.states.get(owner["uid"]) if tracked else None
            if tracked and (earlier is None or earlier.phase not in ("done", "failed")):
                tracked.states[owner["uid"]] = state_of(pod, is_gone=is_gone)
                tracked.changed.set()

    def _watch(self) -> None:
        """Follow the pods until no Job is tracked.

        The server ends a watch now and then. The next resumes where that stopped, or if that is too long ago, starts
        from every pod.
        """
        from kubernetes.watch.watch import iter_resp_lines

        options: dict[str, Any] = {"label_selector": _SELECTOR, "watch": True, "timeout_seconds": _WATCH_S}
        breaks = 0
        while True:
            try:
                with self._translating_errors("watch pods"):
                    stream = self._core.list_namespaced_pod(
                        self.namespace, **options, _preload_content=False, _request_timeout=(10, _WATCH_S + 30)
                    )
                    for event in map(json.loads, filter(None, iter_resp_lines(_checked(stream)))):
                        breaks = 0
                        options.pop("resource_version", None)
                        if event["type"] != "ERROR":
                            options["resource_version"] = event["object"]["metadata"]["resourceVersion"]
                            self.note(event["object"], is_gone=event["type"] == "DELETED")
            except TritongenError as error:
                breaks += 1
                self.failure = error if breaks >= _MAX_BREAKS or isinstance(error, _Forbidden) else None
                if not self.failure:
                    threading.Event().wait(breaks)
            with self._lock:
                if self.failure or not self._tracked:
                    self._watcher = None
                    return

    def _call(self, doing: str, method: Any, *arguments: Any, tolerated: int = 0, **options: Any) -> dict[str, Any]:
        from kubernetes.client.exceptions import ApiException

        with self._calls, self._translating_errors(doing):
            try:
                response = method(*arguments, **options, _preload_content=False, _request_timeout=_TIMEOUT)
                return dict(json.loads(_checked(response).data))
            except ApiException as error:
                if error.status != tolerated:
                    raise
                return {}

    @contextmanager
    def _translating_errors(self, doing: str) -> Iterator[None]:
        from kubernetes.client.exceptions import ApiException
        from urllib3.exceptions import HTTPError

        subject = f"Kubernetes, namespace {self.namespace}"
        try:
            yield
        except ApiException as error:
            reason = str(error.reason)
            with suppress(ValueError, TypeError, KeyError):
                reason = json.loads(error.body)["message"]
            message = f"It does not let tritongen {doing}: {reason[:500]}"
            if error.status in (401, 403):
                raise _Forbidden(
                    "kubernetes-forbidden", subject, message, "docs/guides/gpus.md has the RBAC rules."
                ) from None
            kind = BadInput if error.status in (400, 404, 422) else Failed
            raise kind("kubernetes-refused", subject, message, "Check `kubernetes` in the spec.") from None
        except (HTTPError, OSError, ValueError) as error:
            message = f"The API server cannot be reached ({type(getattr(error, 'reason', error)).__name__})."
            raise Unreachable(
                "kubernetes-unreachable", subject, message, "Check `kubectl get pods`; a rerun picks up its Jobs."
            ) from None


def _checked(response: Any) -> Any:
    """Raise if a raw response has an error status, which some versions of the client leave to the caller."""
    from kubernetes.client.exceptions import ApiException

    if response.status >= 400:
        error = ApiException(response.status, response.reason)
        error.body = response.data
        raise error
    return response


def _load_configuration(settings: Any, context: str | None) -> str | None:
    """Load the user's kubeconfig, or inside a pod its service account, and return the namespace that goes with it."""
    from kubernetes import config

    path = os.environ.get("KUBECONFIG") or "~/.kube/config"
    try:
        if (
            not context
            and "KUBERNETES_SERVICE_HOST" in os.environ
            and not any(os.path.exists(os.path.expanduser(p)) for p in path.split(":"))
        ):
            config.load_incluster_config(settings)
            return Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace").read_text().strip()
        config.load_kube_config(path, context, settings, persist_config=False)
        contexts, active = config.list_kube_config_contexts(path)
        chosen = next((listed for listed in contexts if listed["name"] == context), active)
        return str(chosen["context"].get("namespace") or "default")
    except Exception as error:  # Its readers raise all kinds, and may quote the file, tokens and all.
        reason = str(error)[:200] if isinstance(error, config.ConfigException) else type(error).__name__
        message = f"No usable kubeconfig is at {path}: {reason}"
        raise Unreachable("kubernetes-unreachable", "Kubernetes", message, "Set KUBECONFIG, as for kubectl.") from None
