"""`doctor`: what this machine can build and serve, and the next step for each gap."""

import shutil
import sys
from collections.abc import Iterator
from typing import Unpack

from tritongen import containers
from tritongen.errors import Unavailable
from tritongen.files.cache import cache_dir, cache_root
from tritongen.findings import Finding
from tritongen.options import Options
from tritongen.records.results import Capability, Results
from tritongen.runners.probes import probe_python, probe_trtexec
from tritongen.server.environment import server_python
from tritongen.spec.options import ParsedOptions
from tritongen.targets.backends import backend
from tritongen.targets.gpus import driver_version, local_gpus
from tritongen.targets.jetson import stock_image
from tritongen.targets.releases import DEFAULT_RELEASE, TritonRelease, builds_for, loads_plan, numbers, release

_LOW_DISK_GB = 5


def doctor(**options: Unpack[Options]) -> Results:
    """Check what this machine can build and serve. Gaps are warnings; with `strict` they give exit code 3."""
    parsed = ParsedOptions.for_command("doctor", options)
    target = release(parsed.repo_settings.triton or DEFAULT_RELEASE)
    python = parsed.settings.builder.python or sys.executable
    image = parsed.repo_settings.image or stock_image(target, [gpu.arch for gpu in local_gpus()])
    parts = [*_gpus(target), *_docker(image), *_builders(target, python), *_local()]
    available = {part.name for part in parts if part.available}
    on_gpu = {"gpu", "driver"} <= available
    in_docker = on_gpu and {"docker", "gpu-runtime"} <= available
    jobs = {
        "build onnxruntime": True,
        "build tensorrt_rtx": "tensorrt_rtx" in available,
        "build tensorrt": in_docker or ("gpu" in available and bool({"tensorrt", "trtexec"} & available)),
        "serve onnxruntime": bool({"embedded", "docker"} & available),
        "serve tensorrt_rtx": {"gpu", "embedded", "tensorrt_rtx"} <= available,
        "serve tensorrt": in_docker or {"gpu", "embedded", "tensorrt"} <= available,
    }
    gaps = [
        Finding(f"no-{part.name}", "warning", part.name, part.detail, part.remedy)
        for part in parts
        if not part.available
    ]
    parts += [Capability(name=name, available=possible) for name, possible in jobs.items()]
    return Results(
        command="doctor",
        findings=tuple(gaps),
        capabilities=tuple(parts),
        exit_code=3 if options.get("strict") and gaps else 0,
    )


def _part(name: str, available: object, detail: str, remedy: str = "") -> Capability:
    return Capability(name=name, available=bool(available), detail=detail, remedy="" if available else remedy)


def _gpus(target: TritonRelease) -> Iterator[Capability]:
    gpus = local_gpus()
    driver = driver_version()
    fitting = [gpu for gpu in gpus if not target.tensorrt or builds_for(target.tensorrt, gpu.arch)]
    if not gpus:
        remedy = (
            "Check CUDA_VISIBLE_DEVICES."
            if driver
            else "Install NVIDIA's driver. ONNX models, RTX builds and lint need none."
        )
        yield _part("gpu", False, "No NVIDIA GPU is visible.", remedy)
        return
    detail = ", ".join(
        f"{gpu.name} ({gpu.arch}){'' if gpu in fitting else f', which Triton {target.name} does not support'}"
        for gpu in gpus
    )
    yield _part("gpu", fitting, detail, "Choose a release that supports it with --triton.")
    detail = f"Driver {driver or 'of unknown version'}; Triton {target.name} needs {target.driver or 'an unknown one'}."
    remedy = (
        "Upgrade the driver, or use an older release. Data-centre GPUs may still work, through forward compatibility."
    )
    yield _part("driver", not driver or numbers(driver) >= (target.driver or 0,), detail, remedy)


def _docker(image: str) -> Iterator[Capability]:
    try:
        client = containers.connect()
    except Unavailable as error:
        yield _part("docker", False, error.finding.message, error.finding.remedy)
        return
    info = client.info()
    yield _part("docker", True, f"Docker {info['ServerVersion']}")
    devices = [device.get("ID", "") for device in info.get("DiscoveredDevices") or ()]
    has_runtime = any("nvidia" in name for name in [*info.get("Runtimes", ()), *devices])
    toolkit = has_runtime or shutil.which("nvidia-container-runtime-hook")
    detail = f"Docker {'can' if toolkit else 'cannot'} give containers a GPU."
    yield _part("gpu-runtime", toolkit, detail, "Install the NVIDIA Container Toolkit, and restart Docker.")
    present = containers.local_image(client, image)
    detail = f"{image} is {'here' if present else 'not here'}."
    yield _part("image", present, detail, f"It is pulled on first use, or now: docker pull {image}")


def _builders(target: TritonRelease, python: str) -> Iterator[Capability]:
    python = shutil.which(python) or python
    for name, answer, remedy in (
        ("tensorrt", probe_python(python, "tensorrt"), f"Build in Docker, or: pip install tensorrt=={target.tensorrt}"),
        ("trtexec", probe_trtexec(None), "Only needed to build without Docker, as on Jetson; name it with --trtexec."),
        ("tensorrt_rtx", probe_python(python, "tensorrt_rtx"), "pip install tensorrt-rtx"),
    ):
        version = answer.get("version")
        if version is None:
            yield _part(name, False, f"Not usable: {answer['error']}.", remedy)
        elif backend(name).is_in_stock_images and target.tensorrt and not loads_plan(target.tensorrt, version):
            yield _part(
                name, False, f"Version {version}, but Triton {target.name} has TensorRT {target.tensorrt}.", remedy
            )
        else:
            offline = f"; builds without a GPU for {', '.join(answer['archs'])}" if answer["archs"] else ""
            yield _part(name, True, f"Version {version}{offline}")


def _local() -> Iterator[Capability]:
    try:
        state = "set up" if any(cache_root().glob("environments/*/env")) else "set up on first use"
        yield _part("embedded", True, f"With Python {server_python(may_download=False).version}; {state}")
    except Unavailable as error:
        yield _part("embedded", False, error.finding.message, error.finding.remedy)
    try:
        free = shutil.disk_usage(cache_dir()).free / 1e9
    except Unavailable as error:
        yield _part("cache", False, error.finding.message, error.finding.remedy)
    else:
        yield _part(
            "cache",
            free > _LOW_DISK_GB,
            f"{cache_dir()}, with {free:.0f} GB free",
            "Free space, or set TRITONGEN_CACHE.",
        )
