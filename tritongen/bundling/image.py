"""The one Triton image that loads all the models, and the flags that it needs for them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tritongen.bundling.plans import BuiltBy, builders
from tritongen.errors import BadInput
from tritongen.findings import Finding
from tritongen.records.model import ModelRecord, PlanRecord, plans_of
from tritongen.repository.listing import StoredModel
from tritongen.repository.server_flags import server_flags
from tritongen.server.launch import ALLOW_SHARED_MEMORY
from tritongen.targets.backends import ENSEMBLE, UNKNOWN
from tritongen.targets.jetson import require_stock_image
from tritongen.targets.releases import (
    DEFAULT_RELEASE,
    TritonRelease,
    last_with_backend,
    loads_plan,
    oldest_loading,
    release,
    releases,
)

MODELS = "/models"
_RTX_RELEASE = "25.10"
"""As in docker/Dockerfile.rtx."""
_PYTHON_BASED_SINCE, _SHARED_MEMORY_FLAG_SINCE = "23.10", "26.04"
_APART = "Give each a bundle of its own with --name"


@dataclass(frozen=True)
class BaseImage:
    name: str
    release: TritonRelease | None
    """The Triton release. None if the name of a user's own image does not show it."""
    rtx: str | None = None
    """The version of TensorRT-RTX to install."""
    findings: tuple[Finding, ...] = ()

    @property
    def is_stock(self) -> bool:
        return self.release is not None and self.name in (self.release.image, self.release.igpu_image)


def choose_image(
    models: Sequence[StoredModel], triton: str | None, image: str | None, archs: Sequence[str]
) -> BaseImage:
    """Return the image that was asked for, or else the recorded one, or else a Triton release that loads the models."""
    classic = builders(models, in_stock_images=True)
    rtx = _rtx_version(models)
    if len({built.version for built in classic if built.version}) > 1 and not _loading(classic):
        message = f"No one TensorRT loads all these plans: {_listed(classic)}."
        raise BadInput("bundle-conflict", "TensorRT", message, f"{_APART}, or build them for one release.")
    if not image and not triton:
        image, triton = _recorded(models, archs)
    findings = []
    if not image and not triton:
        triton = _fitting(models, classic, _RTX_RELEASE if rtx else DEFAULT_RELEASE)
        message = f"The repository names no Triton release, so the image is that of {triton}."
        findings.append(Finding("release-assumed", "warning", "Triton", message, "Name yours with --triton."))
    tagged = re.fullmatch(r"nvcr\.io/nvidia/tritonserver:(\d\d\.\d\d)[\w.@:-]*", image or "")
    if tagged and triton and tagged[1] != triton:
        message = f"The image {image} is not of release {triton}."
        raise BadInput("option-invalid", "--image", message, "Give only one of --image and --triton.")
    known = release(name) if (name := tagged[1] if tagged else triton) else None
    chosen = BaseImage(image or require_stock_image(release(str(triton)), archs), known, rtx, tuple(findings))
    if chosen.release and chosen.is_stock:
        # An image loads the plans that it built, whatever the table says. A Jetson image's TensorRT may be older.
        built_here = {plan.toolchain.version for plan in _plans(models, archs) if plan.toolchain.image == chosen.name}
        _check_stock(chosen.release, models, [plan for plan in classic if plan.version not in built_here])
    return chosen


def flags_for(models: Sequence[StoredModel], image: BaseImage, shares_memory: bool) -> list[str]:
    flags = [f"--model-repository={MODELS}", *server_flags(served_records(models), MODELS)]
    if shares_memory and image.release is None:
        message = f"Shared memory needs a flag from {_SHARED_MEMORY_FLAG_SINCE} on, which earlier releases refuse."
        remedy = "Name the image's release with --triton, or give --shared-memory none."
        raise BadInput("option-invalid", image.name, message, remedy)
    is_needed = shares_memory and image.release and image.release.name >= _SHARED_MEMORY_FLAG_SINCE
    return [*flags, ALLOW_SHARED_MEMORY] if is_needed else flags


def served_records(models: Sequence[StoredModel]) -> list[ModelRecord]:
    served = (model.at(version) for model in models for version in model.served_versions)
    return [model.record for model in served if model.record]


def _plans(models: Sequence[StoredModel], archs: Sequence[str]) -> list[PlanRecord]:
    return [plan for record in served_records(models) for plan in plans_of(record) if plan.arch in archs]


def _recorded(models: Sequence[StoredModel], archs: Sequence[str]) -> tuple[str | None, str | None]:
    """Return the image and the Triton release that the models were built for, if their records name them."""
    users: dict[str, dict[str, None]] = {}
    records = served_records(models)
    building = [plan.toolchain.image for plan in _plans(models, archs) if plan.toolchain.image]
    for record in records:
        named = [plan.toolchain.image for plan in plans_of(record) if plan.toolchain.image and plan.arch in archs]
        if record.image:
            named = [record.image]
        elif record.triton and not named:
            triton_release = release(record.triton)
            named = [
                next(filter(triton_release.is_image, building), None) or require_stock_image(triton_release, archs)
            ]
        for image in named:
            users.setdefault(image, {})[record.name] = None
    if len(users) > 1:
        listed = "; ".join(f"{', '.join(names)} for {image}" for image, names in users.items())
        message = f"The models were built for different images: {listed}."
        raise BadInput("bundle-conflict", "Triton", message, f"{_APART}, or choose one with --triton or --image.")
    return next(iter(users), None), next((record.triton for record in records if record.triton), None)


def _rtx_version(models: Sequence[StoredModel]) -> str | None:
    built = builders(models, in_stock_images=False)
    if len({plan.version for plan in built}) > 1:
        message = f"An image holds one TensorRT-RTX, and these plans need several: {_listed(built)}."
        raise BadInput("bundle-conflict", "TensorRT-RTX", message, f"{_APART}, or build them with one version.")
    return built[0].version if built else None


def _loading(plans: Sequence[BuiltBy]) -> list[TritonRelease]:
    return [candidate for candidate in releases() if candidate.tensorrt and not _refused(candidate, plans)]


def _refused(candidate: TritonRelease, plans: Sequence[BuiltBy]) -> list[BuiltBy]:
    return [
        plan
        for plan in plans
        if plan.version
        and candidate.tensorrt
        and not loads_plan(candidate.tensorrt, plan.version, version_compatible=plan.is_version_compatible)
    ]


def _fitting(models: Sequence[StoredModel], plans: Sequence[BuiltBy], usual: str) -> str:
    """Return a Triton release that loads the models, as near to `usual` as possible."""
    if unknown := [plan for plan in plans if plan.version is None]:
        message = "Its plan does not tell which TensorRT built it, and loads on no other."
        raise BadInput("bundle-conflict", unknown[0].model, message, "Name its release with --triton, or its --image.")
    usual = min([usual, *(last.name for model in models if (last := last_with_backend(model.backend)))])
    wanted = max([usual, *(oldest.name for needs in _onnx_needs(models) if (oldest := oldest_loading(*needs)))])
    loading = [candidate.name for candidate in _loading(plans)]
    if not loading:
        message = f"No Triton release holds the TensorRT of these plans: {_listed(plans)}."
        raise BadInput("tensorrt-mismatch", "Triton", message, "Build them with --triton, or give an --image.")
    return next((name for name in loading if name >= wanted), loading[-1])


def _onnx_needs(models: Sequence[StoredModel]) -> Iterator[tuple[int, int]]:
    for model in (m.at(version) for m in models if m.traits.serves == "onnx" for version in m.served_versions):
        from tritongen.graph.onnx_file import load_model, opset_of

        with suppress(BadInput, OSError):  # Lint reports it.
            graph = load_model(model.onnx_file)
            yield graph.ir_version, opset_of(graph)


def _check_stock(chosen: TritonRelease, models: Sequence[StoredModel], plans: Sequence[BuiltBy]) -> None:
    if refused := _refused(chosen, plans):
        message = f"Triton {chosen.name} holds TensorRT {chosen.tensorrt}, which cannot load: {_listed(refused)}."
        raise BadInput("tensorrt-mismatch", "Triton", message, "Build the plans for that release, or choose theirs.")
    for model in models:
        if not _may_have_backend(chosen, model):
            message = f"The image {chosen.image} does not have its backend, {model.backend}."
            raise BadInput("bundle-conflict", model.name, message, "Give an image that has it, with --image.")


def _may_have_backend(chosen: TritonRelease, model: StoredModel) -> bool:
    """Return False only if the image is known to lack the model's backend.

    Lint reports a model that has no backend, and a release whose backends are unknown.
    """
    traits = model.traits
    if traits in (ENSEMBLE, UNKNOWN) or traits.has_library_in(
        (model.folder, model.version_folder), model.config.runtime
    ):
        return True
    if not traits.is_in_stock_images:  # The bundle adds ours, which is a Python-based backend.
        return chosen.name >= _PYTHON_BASED_SINCE
    return last_with_backend(model.backend) is not None and chosen.has_backend(model.backend) is not False


def _listed(plans: Sequence[BuiltBy]) -> str:
    return ", ".join(f"{plan.model} from {plan.version or 'an unknown version'}" for plan in plans)
