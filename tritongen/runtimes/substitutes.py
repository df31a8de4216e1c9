"""What to tell the user when a release's ONNX Runtime or Python cannot be had."""

from tritongen.findings import Finding
from tritongen.runtimes.installer import WHEELS_VARIABLE
from tritongen.targets.releases import TritonRelease

NOT_KNOWN = "its version is not known"


def owner_of(triton_release: TritonRelease) -> str:
    """Return how a message names the Triton release. An image or an environment need not belong to one."""
    return f"Triton {triton_release.name}" if triton_release.name else "the target"


def substitution(triton_release: TritonRelease, part: str, wanted: str | None, used: str, reason: str) -> str:
    return f"{part} {used} was used in place of {owner_of(triton_release)}'s {wanted or 'own'} ({reason})."


def substitution_finding(subject: str, message: str) -> Finding:
    remedy = (
        "The release may refuse a model that loads here, or need other output dims, so validate with --server docker. "
        f"Offline, put the release's wheel in the folder that {WHEELS_VARIABLE} names."
    )
    return Finding("runtime-substituted", "warning", subject, message, remedy)
