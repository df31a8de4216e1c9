"""Finds the TensorRT that will build a variant's plans, and makes sure that it is the one that will serve them."""

import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from tritongen import containers
from tritongen.errors import BadInput, ImageMissing, Unavailable, Unreachable
from tritongen.findings import Finding
from tritongen.records.model import Toolchain
from tritongen.runners.choice import image_runner
from tritongen.runners.jobs import Runner
from tritongen.runners.local import LocalRunner
from tritongen.runners.probes import as_probed, probe_python, probe_trtexec
from tritongen.spec.schema import Builder, RepositorySettings
from tritongen.targets.backends import backend
from tritongen.targets.gpus import Gpu, local_gpus
from tritongen.targets.jetson import ORIN, require_stock_image, stock_image
from tritongen.targets.releases import DEFAULT_RELEASE, assumed_tensorrt, loads_plan, release, releases
from tritongen.targets.tensorrt import Feature

Library = Literal["tensorrt", "tensorrt_rtx"]
_IN_IMAGES = "/usr/src/tensorrt/bin/trtexec"


@dataclass(frozen=True)
class BuildEnvironment:
    """A TensorRT, and the way to reach it."""

    toolchain: Toolchain
    runner: Runner
    offline_archs: tuple[str, ...] = ()
    """The architectures that it can build for without their GPU."""
    program: str = _IN_IMAGES
    obstacle: str | None = None
    """Why it cannot be reached from here. The toolchain is then the one in the table of Triton releases."""
    is_probed: bool = True
    findings: tuple[Finding, ...] = ()
    has_api: bool = False
    """Whether the image has TensorRT's Python API. Stock images of Triton mostly lack it."""

    @property
    def way_to_the_api(self) -> str:
        """How to build with TensorRT's Python API, worded as the end of a remedy."""
        if self.has_api:
            return "build with --builder api"
        return f"build on a host whose Python has TensorRT {self.toolchain.version}, named by --builder-python"

    @property
    def is_cluster(self) -> bool:
        return self.runner.is_cluster

    def gpus(self) -> tuple[Gpu, ...]:
        return self.runner.gpus(may_start=self.is_probed)


def find_environment(
    library: Library, builder: Builder, repo_settings: RepositorySettings, *, pull: bool, archs: Sequence[str] = ()
) -> BuildEnvironment:
    """Find the TensorRT to build with.

    Classic TensorRT is by default the serving image's own, so that the two cannot differ. `archs` choose the image if
    no GPU of this machine does.
    """
    if (builder.kind == "trtexec" or builder.trtexec) and not Feature.TRTEXEC.is_in_any_version(library):
        message = f"trtexec does not build {backend(library).long_title} plans."
        raise BadInput("option-invalid", "builder", message, "Leave the kind of builder out.")
    is_local = repo_settings.runner == "local" or builder.python or builder.trtexec
    if repo_settings.runner not in (None, "local"):
        if builder.python or builder.trtexec:
            message = f"A builder on this host is named, but the runner is {repo_settings.runner}."
            raise BadInput("option-invalid", "builder", message, "Give only one of them.")
        return _in_image(library, builder, repo_settings, pull, archs)
    if is_local or not backend(library).is_in_stock_images:
        return _checked(_on_host(library, builder), builder, repo_settings)
    if not (repo_settings.triton or repo_settings.image) or not containers.is_reachable():
        with suppress(NoBuilder):
            return _checked(_on_host(library, builder), builder, repo_settings)
    return _in_image(library, builder, repo_settings, pull, archs)


def as_on_orin(environment: BuildEnvironment, repo_settings: RepositorySettings) -> BuildEnvironment:
    """Return the environment with Orin's image, so that the command shown for building on an Orin is right."""
    image = repo_settings.image or stock_image(release(repo_settings.triton or DEFAULT_RELEASE), [ORIN])
    toolchain = environment.toolchain.updated(image=image)
    return replace(environment, toolchain=toolchain, runner=image_runner(image, repo_settings))


class NoBuilder(Unavailable):
    """This host does not have that TensorRT."""


def _on_host(library: Library, builder: Builder) -> BuildEnvironment:
    python = shutil.which(builder.python or sys.executable)
    if python is None:
        raise BadInput("option-invalid", builder.python, "There is no such Python.", "Give its full path.")
    reasons = []
    kind = builder.kind
    if not kind and builder.trtexec:
        kind = "trtexec"
    elif not kind and builder.python:
        kind = "api"
    if kind != "trtexec":
        answer = probe_python(python, library)
        if "error" not in answer:
            return BuildEnvironment(
                Toolchain(library=library, version=answer["version"]), LocalRunner(python), tuple(answer["archs"])
            )
        reasons.append(f"{python} cannot import {library} ({answer['error']})")
    if Feature.TRTEXEC.is_in_any_version(library) and kind != "api":
        answer = probe_trtexec(builder.trtexec)
        if "error" not in answer:
            toolchain = Toolchain(library=library, version=answer["version"], builder="trtexec")
            return BuildEnvironment(toolchain, LocalRunner(python), program=answer["file"])
        reasons.append(answer["error"])
    extra = backend(library).extra
    remedy = f"Install tritongen's `{extra}` extra, name a Python with --builder-python, or use --runner docker."
    raise NoBuilder("builder-missing", library, f"{', and '.join(reasons)}.", remedy)


def _in_image(
    library: Library, builder: Builder, repo_settings: RepositorySettings, pull: bool, archs: Sequence[str]
) -> BuildEnvironment:
    traits = backend(library)
    if not traits.is_in_stock_images and not repo_settings.image:
        message = f"NGC's images do not hold {traits.long_title}."
        raise BadInput("option-invalid", "--runner", message, "Name one that does with --image; docker/ has a recipe.")
    target = release(repo_settings.triton or DEFAULT_RELEASE)
    if local_gpus() and repo_settings.runner != "kubernetes" and not containers.is_remote():
        archs = [gpu.arch for gpu in local_gpus()]
    image = repo_settings.image or require_stock_image(target, archs)
    kind = builder.kind or ("trtexec" if Feature.TRTEXEC.is_in_any_version(library) else "api")
    runner = image_runner(image, repo_settings)
    answer = obstacle = None
    try:
        answer = runner.probe({"builder": kind, "library": library}, pull=pull)
    except Unreachable:
        if runner.is_cluster:
            raise
        obstacle = "there is no TensorRT here, and Docker cannot be reached"
    except ImageMissing as error:
        obstacle = f"{error.finding.message} {error.finding.remedy}".rstrip(".")
    if answer is None:
        listed = assumed_tensorrt(target)
        if listed is None:
            message = f"Triton {target.name} is older than any release that tritongen knows, and {image} is not here."
            remedy = f"Target --triton {releases()[0].name} or later, or pull that image to have it asked."
            raise Unavailable("tensorrt-unknown", "TensorRT", message, remedy)
        toolchain = Toolchain(library=library, version=listed, builder=kind, image=image)
        message = f"The image was not probed; TensorRT {listed} is assumed. A real build asks the image."
        notes = (Finding("tensorrt-assumed", "info", image, message),) if traits.is_in_stock_images else ()
        return BuildEnvironment(toolchain, runner, obstacle=obstacle, is_probed=False, findings=notes)
    if "error" in answer:
        message = f"The image has no {kind} builder for {library}: {answer['error']}."
        has_other = kind == "api" and Feature.TRTEXEC.is_in_any_version(library)
        remedy = "Leave --builder out, to use its trtexec." if has_other else "Use an image with TensorRT and python3."
        raise Unavailable("builder-missing", image, message, remedy)
    toolchain = Toolchain(library=library, version=answer["version"], builder=kind, image=image)
    return BuildEnvironment(
        toolchain, runner, tuple(answer["archs"]), answer["file"], has_api=bool(answer.get("has_api"))
    )


def _checked(environment: BuildEnvironment, builder: Builder, repo_settings: RepositorySettings) -> BuildEnvironment:
    """Return a host's environment, unless the target's TensorRT would not load its plans."""
    local = environment.toolchain.version
    has_target = repo_settings.triton or repo_settings.image
    if not backend(environment.toolchain.library).is_in_stock_images or not has_target:
        return environment
    listed = release("" if repo_settings.image else repo_settings.triton or "")
    target = as_probed(listed, repo_settings.image or stock_image(listed, [gpu.arch for gpu in local_gpus()]))
    name = repo_settings.image or f"Triton {repo_settings.triton}"
    if target.tensorrt is None:
        message = f"Which TensorRT {name} holds is not known, so nothing shows that plans from {local} load there."
        raise Unavailable(
            "tensorrt-unknown", "TensorRT", message, "Pull that image, or build in it with --runner docker."
        )
    if not loads_plan(target.tensorrt, local, version_compatible=builder.version_compatible):
        doubt = " (unconfirmed; pull the image to have it checked)" if "tensorrt" in target.unconfirmed else ""
        raise Unavailable(
            "tensorrt-mismatch",
            "TensorRT",
            f"The builder here is TensorRT {local}, but {name} has TensorRT {target.tensorrt}{doubt}, "
            "which would not load its plans.",
            f"Build in the image with --runner docker, or install TensorRT {target.tensorrt}.",
        )
    return environment
