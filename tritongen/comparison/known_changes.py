"""What is known to change between two Triton releases, before anything is built."""

from collections.abc import Iterator, Sequence

from tritongen.findings import Finding, Severity
from tritongen.targets.releases import Release, builds_for, numbers

_ARCHS = ("sm60", "sm61", "sm70", "sm72", "sm75", "sm80", "sm86", "sm87", "sm89", "sm90", "sm100", "sm120")


def known_changes(old: Release, new: Release, fleet: Sequence[str]) -> Iterator[Finding]:
    def note(code: str, message: str, remedy: str = "", severity: Severity = "info") -> Finding:
        return Finding(f"known-{code}", severity, f"{old.name} to {new.name}", message, remedy)

    parts = {"server": "Triton", "tensorrt": "TensorRT", "onnxruntime": "ONNX Runtime", "cuda": "CUDA"}
    pairs = {name: (getattr(old, key), getattr(new, key)) for key, name in parts.items()}
    if listed := [f"{name} {a} to {b}" for name, (a, b) in pairs.items() if a and b and a != b]:
        yield note("versions", f"{', '.join(listed)}.")
    if old.driver and new.driver and new.driver > old.driver:
        yield note("driver", f"The driver must be {new.driver} or later; it was {old.driver}.")
    if old.tensorrt and new.tensorrt:
        before, after = numbers(old.tensorrt), numbers(new.tensorrt)
        archs = dict.fromkeys([*_ARCHS, *fleet])
        if dropped := [a for a in archs if builds_for(old.tensorrt, a) and not builds_for(new.tensorrt, a)]:
            hit = ", ".join(arch for arch in dropped if arch in fleet)
            message = f"TensorRT {new.tensorrt} does not support {', '.join(dropped)}."
            yield note("gpus-dropped", message, hit and f"Keep {hit} on {old.name}.", "warning" if hit else "info")
        if (before < (10,)) != (after < (10,)):
            types = ("INT32", "INT64") if before < (10,) else ("INT64", "INT32")
            message = "A plan's INT64 inputs and outputs were bound as {}, and will be {}.".format(*types)
            yield note("int64", message, "Clients of such models must change.")
        if before < (11,) <= after:
            message = "TensorRT 11 has no calibration caches and no precision flags; precision comes from the graph."
            yield note("calibration-removed", message, "Give samples as `calibration`, for Q/DQ.")
    limits = [(release.max_ir_version, release.max_opset) for release in (old, new)]
    if None not in (*limits[0], *limits[1]) and limits[0] != limits[1]:
        yield note(
            "onnx-limits",
            "ONNX Runtime loaded up to IR {} and opset {}, and will load up to IR {} and opset {}.".format(
                *limits[0], *limits[1]
            ),
        )
    for backend in (name for name in new.lacks if name not in old.lacks):
        yield note("backend-missing", f"{new.name} has no {backend} backend.", "Choose another release.", "warning")
