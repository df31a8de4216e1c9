"""The bundle's five files, as text."""

import re
from collections.abc import Mapping, Sequence
from urllib.parse import quote

from tritongen import containers, templating
from tritongen.bundling.destination import Polled
from tritongen.bundling.hardware import Hardware
from tritongen.bundling.image import MODELS, BaseImage
from tritongen.bundling.requests import Input
from tritongen.bundling.writing import FILES, IMAGE_FOLDER
from tritongen.errors import BadInput
from tritongen.records.bundle import Bundle
from tritongen.runners.kubernetes.manifests import MAJOR, MINOR
from tritongen.server.image_packages import install_steps
from tritongen.server.stores import CREDENTIAL_VARIABLES
from tritongen.targets.arch import capability

_LONGEST_NAME = 32
"""KServe adds `-predictor` and the namespace to it, within the 63 characters of a DNS label."""
_WORD = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?:[A-Za-z0-9.-]+(?::\d+)?/)?{_WORD}(?:/{_WORD})*(?::\w[\w.-]{{0,127}})?(?:@sha256:[0-9a-f]{{64}})?", re.ASCII
)


def object_name(text: str) -> str:
    """Return a name that is valid for a Service, an InferenceService, a Compose project and an image."""
    name = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    return (name if name[:1].isalpha() else f"triton-{name}")[:_LONGEST_NAME].rstrip("-")


def check_reference(image: str, subject: str) -> None:
    """Refuse an invalid image name.

    A Dockerfile cannot quote the name after FROM, and Compose would expand a `$` in it.
    """
    if not _REFERENCE.fullmatch(image):
        remedy = "Write it as REGISTRY/NAME:TAG, with the name in lower case."
        raise BadInput("option-invalid", subject, f"'{image}' is not the name of an image.", remedy)


def render_files(
    bundle: Bundle,
    image: BaseImage,
    hardware: Hardware,
    requests: Mapping[str, Sequence[Input]],
    sequences: Sequence[str],
    shared_memory: str,
    size: int,
    polled: Polled | None,
) -> dict[str, str]:
    """Return each file's text by its name. `size` is that of the models' files, in bytes."""
    command = ["tritonserver", *bundle.flags]
    if image.rtx and (for_backend := [flag for flag in bundle.flags if flag.startswith("--backend-config=")]):
        # Python-based backends are not given the command line's settings.
        command = ["env", "TRITONGEN_TENSORRT_FLAGS=" + "\n".join(for_backend), *command]
    packages = ["--requirement", "/opt/requirements.txt"] if bundle.requirements else []
    if image.rtx:
        packages += [f"tensorrt-rtx=={image.rtx}", "cuda-bindings"]
    values = {
        "bundle": bundle,
        "folder": IMAGE_FOLDER,
        "models_path": MODELS,
        "command": command,
        "polled": polled,
        "credential_variables": list(CREDENTIAL_VARIABLES),
        "rtx": image.rtx,
        "gpus": hardware.gpus,
        "labels": [dict(zip((MAJOR, MINOR), map(str, capability(arch)), strict=True)) for arch in hardware.archs],
        "shared_memory": shared_memory,
        "is_jetson": hardware.is_jetson,
        "jetson_variables": containers.JETSON_VARIABLES,
        "video_group": containers.VIDEO_GROUP,
        "install_steps": install_steps(packages) if packages else [],
        "memory_gib": 8 + 3 * size // 2**30,
        "requests": requests,
        "sequences": list(sequences),
        # Triton does not find a model whose name had to be percent-encoded in a URL.
        "needs_grpc": any(quote(name) != name for name in requests),
    }
    return {name: templating.render(f"bundle-{name}.j2", **values) for name in FILES}
