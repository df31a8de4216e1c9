"""Which release's ONNX Runtime and Python some models need of the embedded server."""

from collections.abc import Sequence
from dataclasses import replace

from tritongen.records.model import requirements_of
from tritongen.repository.listing import StoredModel
from tritongen.runners.probes import as_probed
from tritongen.server.embedded import Runtimes
from tritongen.targets.releases import TritonRelease, release


def releases_of(models: Sequence[StoredModel], asked: str | None) -> tuple[str, ...]:
    """Return the release that was asked for, or else those that the records name, the latest first."""
    if asked:
        return (asked,)
    return tuple(sorted({record.triton for model in models for record in model.records if record.triton}, reverse=True))


def runtimes_for(
    models: Sequence[StoredModel], triton: str | None, image: str | None, onnxruntime: str | None
) -> Runtimes:
    """Choose the latest of the models' releases, which loads the most. `image` and `onnxruntime` correct its row."""
    releases = [release(name) for name in releases_of(models, triton)]
    target = releases[0] if releases else None
    served = {part.traits.serves for model in models for part in [model, *model.members]}
    if image and "onnx" in served:
        target = as_probed(target or TritonRelease(""), image)
    if onnxruntime:
        target = replace(target or TritonRelease(""), onnxruntime=onnxruntime)
    records = [record for model in models for record in model.records]
    return Runtimes(
        release=target,
        has_onnx_models="onnx" in served,
        has_python_models="code" in served,
        requirements={record.name: requirements_of(record) for record in records if requirements_of(record)},
        other_releases=releases[1:],
    )
