"""Docker, through its SDK: reaching the daemon, pulling, and containers that do not outlive tritongen."""

import os
import sys
import tarfile
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from tritongen import progress
from tritongen.errors import Failed, Unavailable, Unreachable
from tritongen.files.cache import cache_dir
from tritongen.processes import guard

LABEL = "tritongen"
SHARED_MEMORY = "2g"
"""Python-based backends pass every tensor through shared memory. Docker's default is 64 MB; unused pages are free."""
JETSON_VARIABLES = {"NVIDIA_VISIBLE_DEVICES": "all"}
VIDEO_GROUP = "44"
"""On Jetson, only root and this group may open the GPU."""
UserMapping = Literal["none", "rootless", "remapped"]
"""Who a container's root is on this machine: root, the caller, or a user that owns none of the caller's files."""
_REMOVE = (
    "import docker, sys; docker.from_env(use_ssh_client=True).api.remove_container(sys.argv[1], v=True, force=True)"
)


def connect() -> Any:
    import docker

    try:
        client = docker.from_env(timeout=120, use_ssh_client=True)
        client.ping()
    except (docker.errors.DockerException, OSError, ImportError) as error:
        if "paramiko" in str(error):
            message, remedy = "An ssh:// host needs paramiko.", "pip install paramiko"
        elif "Permission" in str(error):
            message, remedy = "This user may not use the Docker daemon.", "Join the `docker` group."
        else:
            message, remedy = "The Docker daemon cannot be reached.", "Start it, or point DOCKER_HOST at one."
        raise Unreachable("docker-missing", "Docker", message, remedy) from error
    return client


def is_remote() -> bool:
    """Tell whether the daemon cannot see this machine's files, as when its socket is passed into a container."""
    host = os.environ.get("DOCKER_HOST", "")
    return bool(os.environ.get("TRITONGEN_DOCKER_REMOTE")) or (bool(host) and not host.startswith("unix:"))


def is_reachable() -> bool:
    try:
        connect().close()
    except Unavailable:
        return False
    return True


def user_mapping(client: Any) -> UserMapping:
    options = {option.partition(",")[0] for option in client.info().get("SecurityOptions") or ()}
    if "name=rootless" in options:
        return "rootless"
    return "remapped" if "name=userns" in options else "none"


def caller(mapping: UserMapping = "none") -> str:
    """Return the user to run a container as. In a user namespace, the caller's id is another user's, or nobody's."""
    return f"{os.getuid()}:{os.getgid()}" if mapping == "none" else "0:0"


def local_image(client: Any, image: str) -> Any:
    import docker

    with suppress(docker.errors.APIError):
        return client.images.get(image)
    return None


def ensure_image(client: Any, image: str) -> Any:
    import docker

    if present := local_image(client, image):
        return present
    layers: dict[str, tuple[int, int]] = {}
    try:
        with progress.step(f"Pulling {image}") as update:
            for event in client.api.pull(image, stream=True, decode=True):
                if "error" in event:
                    raise docker.errors.DockerException(event["error"])
                detail = event.get("progressDetail") or {}
                if event.get("status") == "Downloading" and detail.get("total"):
                    layers[event["id"]] = detail["current"], detail["total"]
                    update(sum(done for done, _ in layers.values()), sum(size for _, size in layers.values()))
        return client.images.get(image)
    except (docker.errors.DockerException, OSError) as error:
        message = f"The image is not here, and cannot be pulled: {getattr(error, 'explanation', None) or error}"
        remedy = "Check its name and `docker login`, or bring it here with `docker load`."
        raise Unavailable("image-missing", image, message, remedy) from error


def with_gpus(settings: Mapping[str, Any], ids: Sequence[str], *, is_jetson: bool) -> dict[str, Any]:
    """Add to a container's settings the GPUs that are named, or all if none is.

    On Jetson, the NVIDIA Container Toolkit refuses a device request, and gives the GPU only through its runtime.
    """
    from docker.types import DeviceRequest

    if is_jetson:
        environment = {**settings.get("environment", {}), **JETSON_VARIABLES}
        return {**settings, "runtime": "nvidia", "group_add": [VIDEO_GROUP], "environment": environment}
    choice = {"device_ids": list(ids)} if ids else {"count": -1}
    return {**settings, "device_requests": [DeviceRequest(capabilities=[["gpu"]], **choice)]}


def ending(container: Any) -> str | None:
    """Describe how a container ended, or return None while it runs."""
    container.reload()
    state = container.attrs["State"]
    if state["Running"]:
        return None
    return "ran out of memory" if state["OOMKilled"] else f"exited with status {state['ExitCode']}"


@contextmanager
def created(client: Any, image: str, command: Sequence[str], **settings: Any) -> Iterator[Any]:
    """Yield a container that is not yet started, and is removed however tritongen ends."""
    import docker

    name = f"tritongen-{uuid.uuid4().hex[:12]}"
    with guard(then=[sys.executable, "-c", _REMOVE, name]):
        try:
            yield client.containers.create(image, list(command), name=name, labels=[LABEL], init=True, **settings)
        except docker.errors.APIError as error:
            reason = str(error.explanation)
            if "device driver" in reason or "nvidia" in reason.lower() or "CDI" in reason:
                remedy = "Install the NVIDIA Container Toolkit, and restart Docker."
                message = f"Docker cannot give the container a GPU: {reason}"
                raise Unavailable("docker-no-gpu", image, message, remedy) from error
            raise Failed("docker-failed", image, f"Docker refused: {reason}", "Check the image.") from error


@contextmanager
def created_on(
    client: Any, image: str, command: Sequence[str], folder: Path, inside: str, *, shared_memory: str, **settings: Any
) -> Iterator[Any]:
    """Yield a container that can read `folder` at `inside`, and open the caller's `shared_memory` regions."""
    from docker.types import Mount

    mapping = user_mapping(client)
    shares_memory = shared_memory != "none"
    if shared_memory == "cuda":  # CUDA opens a handle only within the PID namespace that made it.
        settings["pid_mode"] = "host"
    is_copied = mapping == "remapped" and not shares_memory
    mounts = [] if is_copied else [Mount(inside, str(folder.resolve()), type="bind", read_only=True)]
    if not shares_memory:
        settings["shm_size"] = SHARED_MEMORY
    elif mapping == "rootless":  # Older daemons cannot join the host's IPC namespace, and the regions are only files.
        mounts.append(Mount("/dev/shm", "/dev/shm", type="bind"))
    else:
        settings["ipc_mode"] = "host"
        if mapping == "remapped":  # No remapped user may open the regions, so it runs as the caller instead.
            environment = {**settings.get("environment", {}), "HOME": "/tmp"}
            settings |= {"userns_mode": "host", "user": caller(), "environment": environment}
    with created(client, image, command, mounts=mounts, **settings) as container:
        if is_copied:
            entries = {path.name: path for path in folder.iterdir() if not path.name.startswith(".")}
            copy_in(container, inside, entries, caller(mapping), follows_links=False)
        yield container


def copy_in(container: Any, folder: str, entries: Mapping[str, Path], owner: str, *, follows_links: bool) -> None:
    """Make `folder` in the container, with these files and folders in it. `owner` is `UID:GID`."""

    def owned(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid, entry.gid = map(int, owner.split(":"))
        entry.mode = 0o755
        return entry

    top = tarfile.TarInfo(folder.lstrip("/"))
    top.type = tarfile.DIRTYPE
    with tempfile.TemporaryFile(dir=cache_dir("jobs")) as packed:
        with tarfile.open(fileobj=packed, mode="w", dereference=follows_links) as archive:
            archive.addfile(owned(top))
            for name, path in entries.items():
                archive.add(path, f"{top.name}/{name}", filter=owned)
        packed.seek(0)
        container.put_archive("/", packed)
