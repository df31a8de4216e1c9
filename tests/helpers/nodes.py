"""Real kubelets, each with a containerd of its own, in mount and process namespaces that end with them.

The GPUs are only labels and a count. The image is all but empty: this machine's Python is mounted into every container.
"""

import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from control_plane import gpu_labels, until
from docker_daemon import NGC_ENTRYPOINT, NGC_SCRIPT

from tritongen.files.cache import cache_dir
from tritongen.processes import spawn
from tritongen.server.embedded import Runtimes, prepare

PROGRAMS = ("kubelet", "containerd", "ctr", "runc", "unshare", "ip", "/usr/lib/cni/bridge")
IMAGE, BRIDGE, HOST = "tritongen.test/tools:1", "tritongen1", "172.31.253.1"
"""The pods reach this machine at HOST."""
RELEASES = [f"tritongen.test/tools:{release}" for release in ("24.04", "25.06")]
ENTRYPOINTS = {"tritongen.test/ngc:1": NGC_ENTRYPOINT, "tritongen.test/on-ngc:1": "tritongen"}
"""Images that hold NGC's entry point, and the one that each is set to. IMAGE has none."""
_PAUSE = "tritongen.test/pause:1"
# The kubelet gets copies of the kernel settings that it writes, so that this machine's stay as they are.
_BOOT = """
set -e
for path in /run /var/lib /var/log; do mount -t tmpfs none $path; done
for name in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_maxkeys,keys/root_maxbytes}; do
    cat /proc/sys/$name > /run/${name//\\//-} && mount --bind /run/${name//\\//-} /proc/sys/$name
done
mount --make-rshared /
containerd --config containerd.toml > containerd.log 2>&1 &
for image in ../*.tar tools.tar; do
    until ctr -n k8s.io images import --snapshotter $0 $image; do sleep 0.2; done
done
kubelet --config kubelet.json "$@" &
wait
"""
_CONTAINERD = """
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{home}/cni"}}
containerd.snapshotter = "{snapshotter}"
containerd.runtimes.runc = {{runtime_type = "io.containerd.runc.v2", base_runtime_spec = "{home}/../spec.json"}}
[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/opt"
"""


@contextmanager
def nodes(plane, archs, rare_image=None, bridge=BRIDGE, host=HOST, own_images=False):
    """One for each architecture, named after it, with one GPU and the usual taint. The first has `rare_image` too.

    Each also gets the images of the .tar files in the plane's folder. A second cluster needs a network of its own.
    With `own_images`, containers have only what their image holds, and its large layers are not copied.
    """
    subprocess.run(["ip", "link", "delete", bridge], capture_output=True)
    with ExitStack() as stack:
        stack.callback(subprocess.run, ["ip", "link", "delete", bridge])
        for step in (f"link add {bridge} type bridge", f"address add {host}/24 dev {bridge}", f"link set {bridge} up"):
            subprocess.run(["ip", *step.split()], check=True)
        tools = _prepare_images(plane.folder, own_images)
        can_overlay = "overlay" in Path("/proc/filesystems").read_text()
        snapshotter = "overlayfs" if own_images and can_overlay else "native"
        for index, arch in enumerate(archs, 1):
            command = [
                "unshare",
                "--mount",
                "--pid",
                "--fork",
                "--kill-child",
                "--mount-proc",
                "bash",
                "-c",
                _BOOT,
                snapshotter,
            ]
            command += [f"--kubeconfig={plane.kubeconfig('admin')}", f"--hostname-override={arch}", f"--node-ip={host}"]
            command.append(f"--node-labels={','.join(map('='.join, gpu_labels(arch).items()))}")
            home = _home(plane.folder / arch, index, bridge, host, snapshotter)
            _write_image(
                home / "tools.tar", [IMAGE, *RELEASES, *[rare_image] * bool(rare_image and index == 1)], *tools
            )
            stack.enter_context(spawn(command, home / "kubelet.log", cwd=home))
        for arch in archs:
            until(_make_ready, plane, arch)
        yield


def _make_ready(plane, name):
    node = plane.call("PATCH", f"/nodes/{name}/status", {"status": {"capacity": {"nvidia.com/gpu": "1"}}})
    conditions = {condition["type"]: condition["status"] for condition in node["status"].get("conditions", ())}
    if conditions.get("Ready") != "True" or "nvidia.com/gpu" not in node["status"]["allocatable"]:
        raise OSError(f"{name} is not ready: {node['status']}")
    plane.call("PATCH", f"/nodes/{name}", {"spec": {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]}})


def _home(home, index, bridge, host, snapshotter):
    (home / "cni").mkdir(parents=True)
    span = {"rangeStart": f"{host[:-1]}{index * 50}", "rangeEnd": f"{host[:-1]}{index * 50 + 49}"}
    addresses = {"type": "host-local", "subnet": f"{host[:-1]}0/24", **span}
    network = {"cniVersion": "0.4.0", "name": "pods", "type": "bridge", "bridge": bridge, "ipam": addresses}
    (home / "cni/pods.conf").write_text(json.dumps(network))
    (home / "containerd.toml").write_text(_CONTAINERD.format(pause=_PAUSE, home=home, snapshotter=snapshotter))
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        **dict.fromkeys(["enableServer", "cgroupsPerQOS", "makeIPTablesUtilChains", "failSwapOn"], False),
        "failCgroupV1": False,
        "healthzPort": 0,
        "oomScoreAdj": 0,
        "enforceNodeAllocatable": [],
        "resolvConf": "",
        "evictionHard": {"memory.available": "1Mi"},
        "nodeStatusUpdateFrequency": "2s",
    }
    (home / "kubelet.json").write_text(json.dumps(settings))
    return home


def _prepare_images(folder, own_images):
    """Returns the files and the config of IMAGE."""
    (server, backends, _), variables, _ = prepare(Runtimes())
    shared = ["/usr", "/etc/alternatives", "/etc/ld.so.cache", sys.base_prefix, sys.prefix, Path(__file__).parents[2]]
    shared += [cache_dir("environments"), backends.partition("=")[2]]
    spec = json.loads(subprocess.run(["ctr", "oci", "spec"], capture_output=True, check=True).stdout)
    spec["process"] |= {"rlimits": [], "env": []}
    spec["mounts"] += [
        {"destination": path, "source": path, "type": "bind", "options": ["rbind", "ro"]}
        for path in dict.fromkeys(map(str, () if own_images else shared))
    ]
    (folder / "spec.json").write_text(json.dumps(spec))
    settings = "".join(f"export {name}={variables[name]}\n" for name in ("PATH", "LD_LIBRARY_PATH"))
    tools = {"opt/bin/tritonserver": f'#!/bin/sh\n{settings}exec {server} {backends} "$@"\n'.encode()}
    tools |= {"tmp": None} | {name: f"usr/{name}" for name in ("bin", "lib", "lib64")}
    path = f"PATH={Path(sys.executable).parent}:/opt/bin:/usr/bin"
    sleep = shutil.which("sleep")
    libraries = re.findall(r"(/\S+) \(0x", subprocess.run(["ldd", sleep], capture_output=True, text=True).stdout)
    files = {os.path.relpath(path, "/"): Path(path).read_bytes() for path in [sleep, *libraries]}
    _write_image(folder / "pause.tar", [_PAUSE], files, {"Entrypoint": [sleep, "infinity"]})
    for index, (name, entrypoint) in enumerate(ENTRYPOINTS.items()):
        config = {"Env": [path], "Entrypoint": [entrypoint]}
        _write_image(folder / f"ngc{index}.tar", [name], tools | {NGC_ENTRYPOINT[1:]: NGC_SCRIPT}, config)
    return tools, {"Env": [path]}


def _write_image(path, names, files, config):
    layer = _tar(files)
    layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    described = {"architecture": "amd64", "os": "linux", "config": config, "rootfs": layers}
    manifest = [{"Config": "config.json", "RepoTags": names, "Layers": ["layer.tar"]}]
    documents = {"config.json": json.dumps(described).encode(), "manifest.json": json.dumps(manifest).encode()}
    path.write_bytes(_tar({"layer.tar": layer, **documents}))


def _tar(files):
    """Bytes are a file's content, text is a link's target, and None is a folder for everyone."""
    with io.BytesIO() as packed:
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for name, content in files.items():
                entry = tarfile.TarInfo(name)
                if isinstance(content, str):
                    entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
                elif content is None:
                    entry.type, content = tarfile.DIRTYPE, b""
                entry.size, entry.mode = len(content), 0o1777 if entry.isdir() else 0o755
                archive.addfile(entry, io.BytesIO(content))
        return packed.getvalue()
