"""An image file as one input, by the preprocessing that the spec declares."""

import io
from pathlib import Path

import numpy as np

from tritongen.data.arrays import Array
from tritongen.errors import BadInput
from tritongen.records.checks import Preprocess
from tritongen.records.interface import Tensor

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")


def read_image(path: Path, steps: Preprocess | None, tensor: Tensor) -> Array:
    """An input of the type BYTES gets the file as it is."""
    if tensor.datatype == "BYTES":
        return _whole_file(path, tensor)
    if steps is None:
        message = "The folder holds images, and nothing says how the model wants them prepared."
        remedy = "Declare it in the spec, such as `preprocess: {resize: 256, crop: 224, mean: [...], std: [...]}`."
        raise BadInput("preprocess-missing", path.parent, message, remedy)
    return decoded(path, steps, tensor.datatype)


def decoded(file: Path | bytes, steps: Preprocess, datatype: str) -> Array:
    from tritongen.data import pixels

    check_channels(steps)
    try:
        return np.asarray(
            pixels.decode(file if isinstance(file, Path) else io.BytesIO(file), steps.model_dump(), datatype == "UINT8")
        )
    except pixels.UNREADABLE as error:
        subject = file if isinstance(file, Path) else "A sample"
        message = f"It cannot be read as an image: {error}."
        raise BadInput("data-invalid", subject, message, "Remove or replace it.") from error


def check_channels(steps: Preprocess) -> int:
    channels = 1 if steps.color == "gray" else 3
    if {len(steps.mean), len(steps.std)} - {1, channels}:
        message = f"`mean` and `std` need 1 or {channels} values."
        raise BadInput("spec-invalid", "preprocess", message, "Give one for each channel.")
    return channels


def _whole_file(path: Path, tensor: Tensor) -> Array:
    """It is decoded once here, so that the error for a damaged file can name it."""
    decoded(path, Preprocess(crop=1), "UINT8")
    return np.array([path.read_bytes()], object).reshape((1,) * max(len(tensor.shape), 1))
