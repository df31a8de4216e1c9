"""What is known to change between two Triton releases, before anything is built."""

from collections.abc import Callable, Collection, Iterator, Sequence

from tritongen.findings import Finding, Severity
from tritongen.targets.releases import (
    PART_TITLES,
    TritonRelease,
    builds_for,
    modules_dropped,
    numbers,
    parse_release,
    plugins_dropped,
)

_ARCHS = ("sm60", "sm61", "sm70", "sm72", "sm75", "sm80", "sm86", "sm87", "sm89", "sm90", "sm100", "sm120")
_VERSIONS = ("server", "tensorrt", "onnxruntime", "cuda", "python", "numpy")


def known_changes(
    old: TritonRelease, new: TritonRelease, fleet: Sequence[str], backends: Collection[str] = ()
) -> Iterator[Finding]:
    """Yield what the table of Triton releases says will change.

    The loss of an architecture in `fleet`, or of one of the `backends` in use, is a warning.
    """

    def note(code: str, message: str, remedy: str = "", severity: Severity = "info") -> Finding:
        return Finding(f"known-{code}", severity, f"{old.name} to {new.name}", message, remedy)

    pairs = {PART_TITLES[part]: (getattr(old, part), getattr(new, part)) for part in _VERSIONS}
    changed = [f"{name} {a} to {b}" for name, (a, b) in pairs.items() if a and b and not _may_be_equal(a, b)]
    if old.os and new.os and old.os != new.os:
        changed.append(f"{old.os} to {new.os}")
    if changed:
        yield note("versions", f"{', '.join(changed)}.")
    if old.python and new.python and old.python != new.python:
        message = f"Python models will run in Python {new.python}; it was {old.python}."
        if gone := sorted(modules_dropped(new.python).keys() - modules_dropped(old.python).keys()):
            message += f" It lacks the modules {', '.join(gone)}."
        yield note("python", message, "Build each packed environment, and each stub of your own, again.")
    if old.driver and new.driver and new.driver > old.driver:
        yield note("driver", f"The driver must be {new.driver} or later; it was {old.driver}.")
    if old.tensorrt and new.tensorrt:
        yield from _tensorrt_changes(old.name, old.tensorrt, new.tensorrt, fleet, note)
    limits = [(release.max_ir_version, release.max_opset) for release in (old, new)]
    if None not in (*limits[0], *limits[1]) and limits[0] != limits[1]:
        message = "ONNX Runtime loaded up to IR {} and opset {}, and will load up to IR {} and opset {}."
        yield note("onnx-limits", message.format(*limits[0], *limits[1]))
    for name in dict.fromkeys([*(old.backends or ()), *new.lacks]):
        if old.has_backend(name) is not False and new.has_backend(name) is False:
            remedy = "Its models need another release, another backend, or an image of your own."
            severity: Severity = "warning" if name in backends else "info"
            yield note("backend-missing", f"{new.name} has no {name} backend.", remedy, severity)
    yield from _unknown_parts(old)
    yield from _unknown_parts(new)


def _tensorrt_changes(
    old_release: str, old: str, new: str, fleet: Sequence[str], note: Callable[..., Finding]
) -> Iterator[Finding]:
    """Yield what changes from the TensorRT version `old` to `new`."""
    before, after = numbers(old), numbers(new)
    archs = dict.fromkeys([*_ARCHS, *fleet])
    if dropped := [arch for arch in archs if builds_for(old, arch) and not builds_for(new, arch)]:
        message = f"TensorRT {new} does not support {', '.join(dropped)}."
        if in_use := ", ".join(arch for arch in dropped if arch in fleet):
            yield note("gpus-dropped", message, f"Keep {in_use} on {old_release}.", "warning")
        else:
            yield note("gpus-dropped", message)
    if (before < (10,)) != (after < (10,)):
        types = ("INT32", "INT64") if before < (10,) else ("INT64", "INT32")
        message = "A plan's INT64 inputs and outputs were bound as {}, and will be {}.".format(*types)
        yield note("int64", message, "Clients of such models must change.")
    if gone := sorted(plugins_dropped(new).keys() - plugins_dropped(old).keys()):
        message = f"TensorRT {new} no longer has the plugins {', '.join(gone)}."
        yield note("plugins-dropped", message, "Export the models that use them again, in standard operators.")
    if before < (11,) <= after:
        message = "TensorRT 11 has no calibration caches and no precision flags; precision comes from the graph."
        yield note("calibration-removed", message, "Give samples as `calibration`, for Q/DQ.")


def _may_be_equal(first: str, second: str) -> bool:
    """Compare two versions as far as both are known: NumPy `1` may be `1.26`."""
    return all(a == b for a, b in zip(numbers(first), numbers(second), strict=False))


def _unknown_parts(side: TritonRelease) -> Iterator[Finding]:
    try:
        parse_release(side.name)
    except ValueError:  # A Python environment or a server, which no table could know.
        return
    if unknown := [title for part, title in PART_TITLES.items() if getattr(side, part) is None]:
        message = (
            f"These parts of Triton {side.name} are unknown, so no change to them is listed: {', '.join(unknown)}."
        )
        yield Finding("release-unknown", "warning", side.name, message, "Upgrade tritongen, or read the release notes.")
