"""Reads an image file as one input, by the preprocessing that the spec declares."""

import io
from pathlib import Path

import numpy as np

from tritongen.data.arrays import Array
from tritongen.errors import BadInput
from tritongen.records.checks import Preprocess
from tritongen.records.interface import Tensor

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".avif", ".jp2", ".tga"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
    # Pillow cannot read these. They are listed so that they are refused, and not left out.
    *(".heic", ".heif", ".jxl", ".dcm", ".exr", ".svg"),
)
_FORMATS_BY_CONTENT = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "AVIF", "JPEG2000", "QOI", "PCX", "ICO")
_PIXEL_SLACK = 0.01


def has_image_content(path: Path) -> bool:
    from PIL import Image

    from tritongen.data.pixels import UNREADABLE

    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS_BY_CONTENT if name in Image.OPEN]):
            return True
    except UNREADABLE:
        return False


def read_image(file: Path | bytes, steps: Preprocess | None, tensor: Tensor, source: Path | None = None) -> Array:
    """Return an image as the input takes it: preprocessed, or for a BYTES input, as the file's bytes.

    `source` is the folder or the table that holds the image.
    """
    if tensor.datatype == "BYTES":
        return _whole_file(file, tensor)
    if steps is None:
        message = "It holds images, and nothing says how the model wants them prepared."
        remedy = "Declare it in the spec, such as `preprocess: {resize: 256, crop: 224, mean: [...], std: [...]}`."
        raise BadInput("preprocess-missing", source or file, message, remedy)
    return decoded(file, steps, tensor.datatype)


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


def is_image(array: Array, tensor: Tensor, steps: Preprocess) -> bool:
    """Does the array have the channels of `preprocess`, on the axis of its layout?"""
    axis = -3 if steps.layout == "nchw" else -1
    return len(tensor.shape) == 4 and array.ndim >= 3 and array.shape[axis] == check_channels(steps)


def scaled(pixels: Array, steps: Preprocess) -> Array:
    """Scale pixels to the values that the source model takes."""
    mean, std = _by_channel(steps)
    return np.asarray((pixels / steps.divide - mean) / std, np.float32)


def as_pixels(values: Array, steps: Preprocess, name: str) -> Array:
    """Return the pixels that these values were scaled from. If there are no such pixels, `preprocess` is wrong."""
    mean, std = _by_channel(steps)
    exact = (values * std + mean) * steps.divide
    pixels = np.rint(exact).clip(0, 255)
    is_whole = np.abs(exact - pixels) <= _PIXEL_SLACK
    if not is_whole.all():
        message = (
            f"By `preprocess`, a sample has the pixel {exact[~is_whole][0]:.2f}, not a whole number from 0 to 255."
        )
        remedy = "Correct `divide`, `mean` and `std`, or give the samples as image files or UINT8 arrays."
        raise BadInput("data-mismatch", f"Input '{name}'", message, remedy)
    return np.asarray(pixels, np.uint8)


def _by_channel(steps: Preprocess) -> tuple[Array, Array]:
    shape = (-1, 1, 1) if steps.layout == "nchw" else (-1,)
    return np.reshape(steps.mean, shape), np.reshape(steps.std, shape)


def check_channels(steps: Preprocess) -> int:
    channels = 1 if steps.color == "gray" else 3
    if {len(steps.mean), len(steps.std)} - {1, channels}:
        message = f"`mean` and `std` need 1 or {channels} values."
        raise BadInput("spec-invalid", "preprocess", message, "Give one for each channel.")
    return channels


def _whole_file(file: Path | bytes, tensor: Tensor) -> Array:
    """Return the file's bytes as an array. It is decoded once first, so that the error for a damaged file names it."""
    decoded(file, Preprocess(crop=1), "UINT8")
    content = file.read_bytes() if isinstance(file, Path) else file
    return np.array([content], object).reshape((1,) * max(len(tensor.shape), 1))
