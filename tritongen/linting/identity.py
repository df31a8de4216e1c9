"""A model's name, platform and backend, completed and checked as Triton's core does."""

import os

from tritongen.linting.layout import subfolders
from tritongen.linting.model import LintedModel
from tritongen.records.model import plans_of
from tritongen.targets.backends import BACKENDS, FORMS, backend
from tritongen.targets.releases import last_with_backend
from tritongen.templating import quoted

_BY_NICKNAME = {nickname: traits.name for traits in BACKENDS for nickname in traits.nicknames}
_FIELDS_SINCE = {"runtime": "24.01", "model_metrics": "24.11"}


def check_identity(model: LintedModel) -> None:
    config = model.config
    if config.name and config.name != model.name:
        message = f"The name is '{config.name}', but Triton needs the folder's, '{model.name}'."
        model.report("name-mismatch", message, "Make them equal.", ("name",), value=quoted(model.name), safe=True)
    _complete(model)
    _check_platform_and_backend(model)
    if config.max_batch_size < 0:
        message = f"max_batch_size must be non-negative, but is {config.max_batch_size}."
        remedy = "Use 0 for no batching."
        model.report("max-batch-size", message, remedy, ("max_batch_size",), value="0", about=model.whether_it_batches)
    if os.path.normpath(config.runtime).startswith(("..", "/")):
        message = f"The runtime '{config.runtime}' escapes the backend's directory."
        model.report("runtime-invalid", message, "Give a file name.", ("runtime",))
    triton_release = model.target.release
    for field, _ in config.ListFields():
        if triton_release and triton_release.name < _FIELDS_SINCE.get(field.name, ""):
            since = _FIELDS_SINCE[field.name]
            message = f"'{field.name}' came with Triton {since}, so {triton_release.name} cannot parse it."
            model.report("field-too-new", message, "Remove it, or use a later release.", (field.name,))


def check_backend_in_release(model: LintedModel) -> None:
    name, triton_release = model.config.backend, model.target.release
    if triton_release is None:
        return
    if not model.traits.is_in_stock_images:
        # Only a warning, because an image that is built on that release may have the backend.
        message = f"The stock image of Triton {triton_release.name} cannot load {model.traits.long_title} plans."
        remedy = "Serve it on the embedded server or an image from docker/Dockerfile.rtx, or use classic TensorRT."
        model.report("backend-not-in-release", message, remedy, ("backend",), certain=False)
        return
    last = last_with_backend(name)
    folders = [model.folder, *(model.folder / str(version) for version in model.versions)]
    if last is None or model.traits.has_library_in(folders, model.config.runtime):
        return
    has_backend = triton_release.has_backend(name)
    plans = plans_of(model.record)
    if has_backend is None and not any(triton_release.is_image(plan.toolchain.image) for plan in plans):
        model.unchecked.add(("backends", "backend"))
    elif has_backend is False:
        message, remedy = f"Triton {triton_release.name} shipped without the {name} backend.", "Use another release."
        if last.name < triton_release.name:
            remedy = f"Convert the model, add the backend to your own image, or stay on {last.name}, the last with it."
        model.report("backend-not-in-release", message, remedy)


def _complete(model: LintedModel) -> None:
    """Fill in the backend, the platform and the model's file name, as Triton's core does."""
    config = model.config
    first_version = next(iter(subfolders(model.folder)), None)
    names_nothing = not (config.backend or config.platform or config.default_model_filename)
    for name, platform, file in FORMS:
        if not config.backend and (
            (platform and config.platform == platform)
            or config.default_model_filename == file
            or (names_nothing and first_version and (first_version / file).exists())
        ):
            config.backend = name
        is_this_form = (
            not backend(name).platform_follows_file
            or config.default_model_filename == file
            or (first_version and (first_version / file).exists())
        )
        if config.backend == name and (config.platform == platform or (not config.platform and is_this_form)):
            config.platform = platform
            config.default_model_filename = config.default_model_filename or file
            return
    if names_nothing and "." in model.name:
        config.backend = model.name.partition(".")[2]


def _check_platform_and_backend(model: LintedModel) -> None:
    config = model.config
    platforms = [platform for name, platform, _ in FORMS if name == config.backend]
    if model.is_ensemble:
        if config.backend:
            message = f"An ensemble must have an empty backend, but this has '{config.backend}'."
            model.report("backend-pair", message, "Remove `backend`.", ("backend",))
    elif not config.backend and not config.platform:
        message = "Triton could not determine the backend: the config names none, and no model file has a default name."
        remedy = "Put the model's file in its version folder, or set `backend` or `platform`."
        relies_on = [model.place("versions"), model.place("ensemble_scheduling")]
        model.report("backend-missing", message, remedy, about=model.place("backend"), relies_on=relies_on)
    elif not config.backend:
        meant = _platform_meant_by(config.platform)
        message = f"Unexpected platform '{config.platform}', and no backend is named."
        remedy = f"Use '{meant}'." if meant else f'If it is a backend, write backend: "{config.platform}".'
        model.report("backend-pair", message, remedy, ("platform",), value=meant and quoted(meant), safe=True)
    elif (
        any(platforms)
        and config.platform not in platforms
        and (config.platform or not model.traits.platform_follows_file)
    ):
        message = f"The platform '{config.platform}' and the backend '{config.backend}' are not a valid pair."
        remedy = f"That backend's platform is '{platforms[0]}'."
        model.report("backend-pair", message, remedy, ("platform",), value=quoted(platforms[0]))
    elif meant := _BY_NICKNAME.get(config.backend) or next(
        (name for name, platform, _ in FORMS if platform == config.backend), None
    ):
        message = f"No Triton image has a backend named '{config.backend}'."
        model.report("backend-pair", message, f"Use '{meant}'.", ("backend",), value=quoted(meant), certain=False)


def _platform_meant_by(text: str) -> str | None:
    word = _BY_NICKNAME.get(text.lower(), text.lower())
    for name, platform, _ in FORMS:
        if platform and not backend(name).platform_follows_file and (word == platform or name.startswith(word)):
            return platform
    return None
