"""Jetson: which GPUs are its own, and which of NGC's images runs there."""

import re
from collections.abc import Collection
from pathlib import Path

from tritongen.errors import TargetRefuses
from tritongen.targets.releases import TritonRelease

XAVIER, ORIN, THOR = "sm72", "sm87", "sm110"
JETSON_ARCHS = (XAVIER, ORIN, THOR)
_L4T_FILE = Path("/etc/nv_tegra_release")
_JETPACK_6 = 36
"""The major version of Jetson Linux in JetPack 6."""
_FIRST_IGPU_RELEASE = "23.11"


def stock_image(triton_release: TritonRelease, archs: Collection[str]) -> str:
    """Return NGC's image for these GPUs. JetPack 6 needs the `-igpu` one, and JetPack 7 runs the ordinary one."""
    is_jetpack_6 = set(archs) == {ORIN} and _linux_version() <= _JETPACK_6
    return triton_release.igpu_image if is_jetpack_6 else triton_release.image


def require_stock_image(triton_release: TritonRelease, archs: Collection[str]) -> str:
    """Return the `stock_image`, but refuse a Jetson for which NGC has none."""
    if set(archs) == {XAVIER} or (set(archs) == {ORIN} and _linux_version() < _JETPACK_6):
        message = "NGC has no Triton image for JetPack 5 or earlier."
        remedy = "Build with --trtexec PATH and serve with --server PATH, or name your own --image."
        raise TargetRefuses("arch-unsupported", "Jetson", message, remedy)
    image = stock_image(triton_release, archs)
    if image == triton_release.igpu_image and triton_release.name < _FIRST_IGPU_RELEASE:
        message = f"Triton {triton_release.name} has no image for Jetson."
        raise TargetRefuses("arch-unsupported", "Jetson", message, f"Use --triton {_FIRST_IGPU_RELEASE} or later.")
    return image


def _linux_version() -> int:
    """Return the major version of this machine's Jetson Linux.

    An Orin that is another machine is taken to run JetPack 6.
    """
    try:
        match = re.match(r"# R(\d+)", _L4T_FILE.read_text())
    except OSError:
        return _JETPACK_6
    return int(match[1]) if match else _JETPACK_6
