"""A real etcd, API server, scheduler and controller manager, on loopback."""

import itertools
import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import requests
from ruamel.yaml import YAML

from tritongen.processes import spawn

PROGRAMS = ("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager", "openssl")
NAMESPACE = "models"
RBAC = Path(__file__).parents[2] / "examples/fleet/rbac.yaml"
_GROUPS = {"deployments": "apis/apps/v1", "jobs": "apis/batch/v1", "role": "apis/rbac.authorization.k8s.io/v1"}


def _own_ports():
    """Below the range that the kernel hands out, and apart for each test worker, so none is taken before its use."""
    first = 20_000 + 200 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 48)
    for port in itertools.cycle(range(first, first + 200)):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


_PORTS = _own_ports()


def free_ports(count):
    return list(itertools.islice(_PORTS, count))


def missing(programs):
    return [program for program in programs if not shutil.which(program)]


@dataclass
class ControlPlane:
    folder: Path
    url: str

    def call(self, method, path, body=None):
        """As the administrator. A path without a leading slash is in the namespace."""
        group = next((group for word, group in _GROUPS.items() if word in path.strip("/").split("/")[0]), "api/v1")
        url = f"{self.url}/{group}{path if path.startswith('/') else f'/namespaces/{NAMESPACE}/{path}'}"
        headers = {"Authorization": "Bearer admin"}
        headers["Content-Type"] = "application/merge-patch+json" if method == "PATCH" else "application/json"
        with requests.Session() as session:
            session.trust_env = False
            reply = session.request(method, url, json=body, headers=headers, verify=self.folder / "crt", timeout=30)
        if not reply.ok:
            raise OSError(reply.text)
        return reply.json()

    def items(self, path):
        return self.call("GET", path)["items"]

    def kubeconfig(self, user):
        """Of `admin`; of `builder`, who has the documented roles and no more; or of `stranger`, who has none."""
        path = self.folder / f"{user}.kubeconfig"
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "c", "cluster": {"server": self.url, "certificate-authority": f"{self.folder}/crt"}}],
            "users": [{"name": "u", "user": {"token": "admin" if user == "admin" else f"secret-of-{user}"}}],
            "contexts": [{"name": "test", "context": {"cluster": "c", "user": "u", "namespace": NAMESPACE}}],
        }
        path.write_text(json.dumps(config))
        return str(path)

    def requests_of(self, user):
        """From the API server's audit log: the verb and the resource of each."""
        own = (event for event in self._audit("RequestReceived") if event["user"]["username"] == user)
        return [(event["verb"], event["objectRef"]["resource"]) for event in own]

    def most_watches_at_once(self):
        steps = sorted(
            (event["stageTimestamp"], step)
            for stage, step in (("RequestReceived", 1), ("ResponseComplete", -1))
            for event in self._audit(stage)
            if event["verb"] == "watch"
        )
        return max(itertools.accumulate(step for _, step in steps))

    def _audit(self, stage):
        events = map(json.loads, (self.folder / "audit.log").read_text().splitlines())
        return [event for event in events if event["stage"] == stage]


@contextmanager
def control_plane(folder):
    client, peer, port = free_ports(3)
    plane, key = ControlPlane(folder, f"https://127.0.0.1:{port}"), folder / "key"
    certify = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*certify.split(), "-keyout", key, "-out", folder / "crt"], check=True, capture_output=True)
    (folder / "tokens").write_text(
        "admin,admin,0,system:masters\nsecret-of-builder,builder,1\nsecret-of-stranger,stranger,2\n"
    )
    rule = {"level": "Metadata", "users": ["builder"]}
    (folder / "audit").write_text(json.dumps({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]}))
    store, peers = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
    member = f"--kubeconfig={plane.kubeconfig('admin')} --leader-elect=false --secure-port=0 --kube-api-qps=500"
    commands = [
        f"etcd --data-dir={folder}/etcd --unsafe-no-fsync --listen-client-urls={store} --advertise-client-urls={store} "
        f"--listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}",
        f"kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 "
        f"--secure-port={port} --tls-cert-file={folder}/crt --tls-private-key-file={key} "
        f"--token-auth-file={folder}/tokens --authorization-mode=RBAC --endpoint-reconciler-type=none "
        f"--service-cluster-ip-range=10.96.0.0/24 --service-account-issuer=test --service-account-key-file={key} "
        f"--service-account-signing-key-file={key} --audit-policy-file={folder}/audit "
        f"--audit-log-path={folder}/audit.log",
        f"kube-scheduler {member}",
        f"kube-controller-manager {member} "
        "--controllers=deployment,replicaset,job,garbagecollector,serviceaccount,persistentvolume-binder,resourcequota",
    ]
    with ExitStack() as stack:
        for command in map(str.split, commands):
            stack.enter_context(spawn(command, folder / f"{command[0]}.log"))
            if command[0] == "kube-apiserver":
                # Only unprivileged pods are admitted.
                labels = {"pod-security.kubernetes.io/enforce": "restricted"}
                until(plane.call, "POST", "/namespaces", {"metadata": {"name": NAMESPACE, "labels": labels}})
        for role in YAML(typ="safe").load_all(RBAC.read_text()):
            path = "roles" if role["kind"] == "Role" else "/clusterroles"
            plane.call("POST", path, role)
            binding = {"metadata": role["metadata"], "subjects": [{"kind": "User", "name": "builder"}]}
            plane.call(
                "POST", f"{path[:-1]}bindings", binding | {"roleRef": {"kind": role["kind"], **role["metadata"]}}
            )
        until(plane.call, "GET", "serviceaccounts/default")
        yield plane


def until(function, *arguments):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with suppress(OSError):
            return function(*arguments)
        time.sleep(0.2)
    return function(*arguments)


def gpu_labels(arch):
    """As GPU Feature Discovery sets them."""
    return {"nvidia.com/gpu.compute.major": arch[2:-1], "nvidia.com/gpu.compute.minor": arch[-1]}
