"""A model's name, platform and backend, completed and checked as Triton's core does."""

import os

from tritongen.linting.layout import subfolders
from tritongen.linting.model import LintedModel
from tritongen.templating import quoted

# In the order in which Triton tries them: backend, platform, file.
_KNOWN = [
    ("tensorflow", "tensorflow_savedmodel", "model.savedmodel"),
    ("tensorflow", "tensorflow_graphdef", "model.graphdef"),
    ("tensorrt", "tensorrt_plan", "model.plan"),
    ("onnxruntime", "onnxruntime_onnx", "model.onnx"),
    ("openvino", "", "model.xml"),
    ("pytorch", "pytorch_libtorch", "model.pt"),
    ("pytorch", "torch_aoti", "model.pt2"),
    ("python", "", "model.py"),
]
_PAIRED = ("tensorrt", "onnxruntime", "pytorch", "tensorflow")
_MISTAKEN = {"onnx": "onnxruntime", "ort": "onnxruntime", "trt": "tensorrt", "torch": "pytorch"}
_FIELDS_SINCE = {"runtime": "24.01", "model_metrics": "24.11"}


def check_identity(model: LintedModel) -> None:
    config = model.config
    if config.name and config.name != model.name:
        message = f"The name is '{config.name}', but Triton needs the folder's, '{model.name}'."
        model.report("name-mismatch", message, "Make them equal.", ("name",), value=quoted(model.name), safe=True)
    _complete(model)
    _check_pair(model)
    if config.max_batch_size < 0:
        message = f"max_batch_size must be non-negative, but is {config.max_batch_size}."
        model.report("max-batch-size", message, "Use 0 for no batching.", ("max_batch_size",), value="0")
    if os.path.normpath(config.runtime).startswith(("..", "/")):
        message = f"The runtime '{config.runtime}' escapes the backend's directory."
        model.report("runtime-invalid", message, "Give a file name.", ("runtime",))
    release = model.target.release
    if release and config.backend in release.lacks:
        message = f"Triton {release.name} shipped without the {config.backend} backend."
        model.report("backend-not-in-release", message, "Use another release.")
    for field, _ in config.ListFields() if release else ():
        if release and release.name < _FIELDS_SINCE.get(field.name, ""):
            message = f"'{field.name}' came with Triton {_FIELDS_SINCE[field.name]}, so {release.name} cannot parse it."
            model.report("field-too-new", message, "Remove it, or use a later release.", (field.name,))


def _complete(model: LintedModel) -> None:
    config = model.config
    first = next(iter(subfolders(model.folder)), None)
    unsaid = not (config.backend or config.platform or config.default_model_filename)
    for backend, platform, file in _KNOWN:
        if not config.backend and (
            (platform and config.platform == platform)
            or config.default_model_filename == file
            or (unsaid and first and (first / file).exists())
        ):
            config.backend = backend
        is_this_form = (
            backend != "tensorflow" or config.default_model_filename == file or (first and (first / file).exists())
        )
        if config.backend == backend and (config.platform == platform or (not config.platform and is_this_form)):
            config.platform = platform
            config.default_model_filename = config.default_model_filename or file
            return
    if unsaid and "." in model.name:
        config.backend = model.name.partition(".")[2]


def _check_pair(model: LintedModel) -> None:
    config = model.config
    platforms = [platform for backend, platform, _ in _KNOWN if backend == config.backend]
    if config.platform == "ensemble":
        if config.backend:
            message = f"An ensemble must have an empty backend, but this has '{config.backend}'."
            model.report("backend-pair", message, "Remove `backend`.", ("backend",))
    elif not config.backend and not config.platform:
        message = "Triton could not determine the backend: the config names none, and no model file has a default name."
        model.report("backend-missing", message, "Set `backend` or `platform`.")
    elif not config.backend:
        word = _MISTAKEN.get(config.platform.lower(), config.platform.lower())
        meant = next(
            (p for b, p, _ in _KNOWN if p and b != "tensorflow" and (word in (b, p) or b.startswith(word))), None
        )
        message = f"Unexpected platform '{config.platform}', and no backend is named."
        remedy = f"Use '{meant}'." if meant else f'If it is a backend, write backend: "{config.platform}".'
        model.report("backend-pair", message, remedy, ("platform",), value=meant and quoted(meant), safe=True)
    elif (
        config.backend in _PAIRED
        and config.platform not in platforms
        and (config.platform or config.backend != "tensorflow")
    ):
        message = f"The platform '{config.platform}' and the backend '{config.backend}' are not a valid pair."
        model.report(
            "backend-pair",
            message,
            f"That backend's platform is '{platforms[0]}'.",
            ("platform",),
            value=quoted(platforms[0]),
        )
    elif meant := _MISTAKEN.get(config.backend) or next((b for b, p, _ in _KNOWN if p == config.backend), None):
        message = f"No Triton image has a backend named '{config.backend}'."
        model.report("backend-pair", message, f"Use '{meant}'.", ("backend",), value=quoted(meant), certain=False)
