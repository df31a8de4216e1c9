"""Many cells as Kubernetes Jobs, on a real control plane.

The nodes have no kubelet. Each pod is answered at once with a plan built beforehand, so that only tritongen's and
Kubernetes' own overhead is left.
"""

import hashlib
import json
import os
import sys
import tarfile
import threading
import time

from harness import TRITONGEN, cost, heading, report, scratch
from control_plane import PROGRAMS, control_plane, gpu_labels, missing
from zoo import write

import tritongen
from tritongen.files.cache import cache_dir
from tritongen.files.digests import digest_of
from tritongen.runners.probes import probe_python

ARCHS, IMAGE = ["sm80", "sm86", "sm89", "sm120"], "tritongen.test/rtx:1"


def add_nodes(plane):
    room = {"nvidia.com/gpu": "64", "pods": "110", "cpu": "8", "memory": "8Gi"}
    for arch in ARCHS:
        node = {"metadata": {"name": arch, "labels": gpu_labels(arch)}, "status": {"capacity": room}}
        plane.call("POST", "/nodes", node)
        plane.call("PATCH", f"/nodes/{arch}", {"spec": {"taints": None}})
    volume = {"accessModes": ["ReadWriteMany"]}
    place = {"capacity": {"storage": "1Gi"}, "hostPath": {"path": "/unused"}}
    plane.call("POST", "/persistentvolumes", {"metadata": {"name": "v"}, "spec": volume | place})
    claim = volume | {"resources": {"requests": {"storage": "1Gi"}}}
    plane.call("POST", "persistentvolumeclaims", {"metadata": {"name": "v"}, "spec": claim})


def packed_answer(folder, version):
    tritongen.build(write("plain_batch", folder), folder / "one", name="m", backend="tensorrt_rtx", arch="sm86")
    (folder / "response.json").write_text(json.dumps({"version": version}))
    with tarfile.open(folder / "answer.tar", "w") as archive:
        archive.add(folder / "one/m/1/model.sm86.plan", "model.plan")
        archive.add(folder / "response.json", "response.json")
    return (folder / "answer.tar").read_bytes()


def answer_pods(plane, store, answer, stop):
    receipt = json.dumps({"status": 0, "parts": [hashlib.sha256(answer).hexdigest()]})
    while not stop.wait(0.3):
        for pod in plane.items("pods?fieldSelector=status.phase=Pending,spec.nodeName!="):
            job = store / "jobs" / pod["metadata"]["ownerReferences"][0]["name"]
            (job / "part0").write_bytes(answer)
            (job / "receipt").write_text(receipt)
            plane.call("PATCH", f"pods/{pod['metadata']['name']}/status", {"status": {"phase": "Succeeded"}})


def build(plane, folder, cells):
    """The cost of a first build; that of one from the cache, which does all but the Jobs; and the requests."""
    models = {
        f"m{index}": {
            "source": str(write("plain_batch", folder)),
            "builder": {"workspace_mb": cells * 1000 + index},
        }
        for index in range(cells // len(ARCHS))
    }
    settings = {"backend": "tensorrt_rtx", "arch": ARCHS, "runner": "kubernetes", "image": IMAGE}
    settings["kubernetes"] = {"storage": "store", "volume_claim": "v"}
    (folder / "s.yaml").write_text(json.dumps(settings | {"models": models}))
    asked = len(plane.requests_of("builder"))
    first, again = (cost(TRITONGEN, "build", folder / "s.yaml", "-o", folder / f"r{cells}{n}") for n in "ab")
    requests = plane.requests_of("builder")[asked:]
    assert requests.count(("create", "jobs")) == cells
    return first, again, requests


heading("Fleet")
if absent := missing(PROGRAMS):
    print(f"Not run: it needs {', '.join(absent)}.")
    sys.exit()
with scratch() as folder, control_plane(folder) as plane:
    add_nodes(plane)
    os.environ["KUBECONFIG"] = plane.kubeconfig("builder")
    probed = probe_python(sys.executable, "tensorrt_rtx")
    request = {"builder": "api", "library": "tensorrt_rtx"}
    (cache_dir("probes") / f"{digest_of([IMAGE, request])}.json").write_text(json.dumps(probed))
    (folder / "store").mkdir()
    stop = threading.Event()
    agent = threading.Thread(
        target=answer_pods, args=(plane, folder / "store", packed_answer(folder, probed["version"]), stop)
    )
    agent.start()
    try:
        few, _, _ = build(plane, folder, 20)
        time.sleep(2)
        many, again, requests = build(plane, folder, 200)
        watches = plane.most_watches_at_once()
    finally:
        stop.set()
        agent.join()
report("200 cells, submitted, tracked and collected", many.seconds, "s")
report("  watches open at once", watches, at_most=1)
report("  times that the server ended it, and it was resumed", requests.count(("watch", "pods")) - 1)
report("  API requests for each cell", len(requests) / 200)
report("  overhead for each cell, beyond a build from the cache", (many.seconds - again.seconds) * 5, "ms")
report(f"  memory, against {few.megabytes:.0f} MB for 20 cells", many.megabytes / few.megabytes, "x", at_most=1.25)
