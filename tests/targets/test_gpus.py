"""A MIG instance keeps its own id, from the driver to everything that is told of it."""

import json
import os
import subprocess
import sys

import pytest
from standins import compile_library

from tritongen.runners.jobs import Job
from tritongen.runners.kubernetes.runner import KubernetesRunner
from tritongen.spec.schema import Kubernetes

WHOLE, INSTANCE = (f"{kind}-00000000-0000-0000-0000-0000000000{end}" for kind, end in (("GPU", "89"), ("MIG", "1a")))

# An L4, and an instance of an A100. As the real driver does, it shows no device for an id that it does not know.
CUDA = """
#include <stdlib.h>
#include <string.h>
static int device(int i) {
    char *v = getenv("CUDA_VISIBLE_DEVICES");
    return !v ? (i < 2 ? i : -1) : i ? -1 : !strcmp(v, WHOLE) ? 0 : !strcmp(v, INSTANCE) ? 1 : -1;
}
int cuInit(int flags) { return device(0) < 0 ? 100 : 0; }
int cuDeviceGetCount(int *n) { *n = device(1) < 0 ? 1 : 2; return 0; }
int cuDeviceGetName(char *s, int n, int i) { strcpy(s, device(i) ? NAME : "NVIDIA L4"); return device(i) < 0; }
int cuDeviceGetUuid(char *u, int i) { memset(u, 0, 16); u[15] = device(i) ? OLD_UUID : 0x89; return 0; }
int cuDeviceGetUuid_v2(char *u, int i) { memset(u, 0, 16); u[15] = device(i) ? 0x1a : 0x89; return 0; }
int cuDeviceComputeCapability(int *a, int *b, int i) { *a = 8; *b = device(i) ? 0 : 9; return 0; }
"""
NVML = """
#include <string.h>
enum { NOT_SUPPORTED = 3, NOT_FOUND = 6 };
int nvmlInitWithFlags(int flags) { return 0; }
int nvmlDeviceGetHandleByUUID(char *id, void **handle) { *handle = id; return strcmp(id, INSTANCE) ? NOT_FOUND : 0; }
int nvmlDeviceGetMemoryInfo(void *handle, long long *memory) { memory[2] = 300 << 20; return 0; }
int nvmlDeviceGetUtilizationRates(void *handle, void *rates) { return NOT_SUPPORTED; }
int nvmlDeviceGetPowerUsage(void *handle, void *power) { return NOT_SUPPORTED; }
"""
# It runs apart from the tests, since a process loads the driver only once.
FOLLOW = """
import json, pathlib, sys
from types import SimpleNamespace
from unittest.mock import MagicMock
from tritongen.benchmarking.telemetry import Telemetry
from tritongen.runners.docker import DockerRunner
from tritongen.runners.jobs import Job, execute
from tritongen.runners.local import LocalRunner
from tritongen.targets.gpus import local_gpus

gpus = local_gpus()
job = Job("j", pathlib.Path("job").resolve(), {"action": "gpus", "needs_gpu": True}, gpu=gpus[1])
telemetry = Telemetry(MagicMock(endpoint=SimpleNamespace(gpus=gpus[1:], engine_ns=lambda name: None)))
telemetry.sample()
print(json.dumps({
    "host": [gpu.uuid for gpu in gpus],
    "worker": [gpu["uuid"] for gpu in execute(LocalRunner(sys.executable), job)["gpus"]],
    "docker": DockerRunner("image").command(job),
    "use": telemetry.gpu().model_dump(),
}))
"""


@pytest.mark.server
@pytest.mark.parametrize(
    ("name", "old_uuid"), [("NVIDIA A100", "0x80"), ("NVIDIA A100 MIG 1g.5gb", "0x1a")], ids=["by uuid", "by name"]
)
def test_a_mig_instance_is_chosen_and_measured_by_its_own_id(name, old_uuid, tmp_path):
    values = {"WHOLE": f'"{WHOLE}"', "INSTANCE": f'"{INSTANCE}"', "NAME": f'"{name}"', "OLD_UUID": old_uuid}
    defined = "".join(f"#define {key} {value}\n" for key, value in values.items())
    compile_library(tmp_path / "libcuda.so.1", defined + CUDA)
    compile_library(tmp_path / "libnvidia-ml.so.1", defined + NVML)
    environment = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}
    environment["LD_LIBRARY_PATH"] = str(tmp_path)
    found = json.loads(subprocess.check_output([sys.executable, "-c", FOLLOW], cwd=tmp_path, env=environment))
    assert (found["host"], found["worker"]) == ([WHOLE, INSTANCE], [INSTANCE])
    assert f"--gpus device={INSTANCE} " in found["docker"]
    assert found["use"] == {"memory_mb": 300, "utilization": None, "power_w": None}


@pytest.mark.parametrize(
    ("given", "added"), [({"memory": "1Gi"}, {"nvidia.com/gpu": "1"}), ({"nvidia.com/mig-1g.5gb": "1"}, {})]
)
def test_a_pod_asks_for_a_gpu_or_for_a_mig_instance(given, added, tmp_path):
    runner = KubernetesRunner("image", Kubernetes(resources={"limits": given}))
    manifest = runner.manifest(Job("j", tmp_path, {}, arch="sm80", uses_gpu=True))
    assert manifest["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"] == given | added
