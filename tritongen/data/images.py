"""An image file as one input, by the preprocessing that the spec declares."""

from pathlib import Path

import numpy as np

from tritongen.data.arrays import Array
from tritongen.errors import BadInput
from tritongen.records.checks import Preprocess
from tritongen.records.interface import Tensor

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")


def read_image(path: Path, steps: Preprocess | None, tensor: Tensor) -> Array:
    from PIL import Image, ImageOps

    if steps is None:
        message = "The folder holds images, and nothing says how the model wants them prepared."
        remedy = "Declare it in the spec, such as `preprocess: {resize: 256, crop: 224, mean: [...], std: [...]}`."
        raise BadInput("preprocess-missing", path.parent, message, remedy)
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened).convert("L" if steps.color == "gray" else "RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise BadInput(
            "data-invalid", path, f"It cannot be read as an image: {error}.", "Remove or replace it."
        ) from error
    if steps.resize:
        size = (
            steps.resize[::-1]
            if isinstance(steps.resize, tuple)
            else [steps.resize * s // min(image.size) for s in image.size]
        )
        image = image.resize((size[0], size[1]), Image.Resampling[steps.interpolation.upper()])
    if steps.crop:
        height, width = steps.crop if isinstance(steps.crop, tuple) else (steps.crop, steps.crop)
        left, top = round((image.width - width) / 2), round((image.height - height) / 2)
        image = image.crop((left, top, left + width, top + height))
    pixels = np.atleast_3d(np.asarray(image))[..., :: -1 if steps.color == "bgr" else 1]
    if {len(steps.mean), len(steps.std)} - {1, pixels.shape[-1]}:
        message = f"`mean` and `std` need 1 or {pixels.shape[-1]} values."
        raise BadInput("spec-invalid", "preprocess", message, "Give one for each channel.")
    if tensor.datatype != "UINT8":
        pixels = ((pixels / steps.divide - np.array(steps.mean)) / np.array(steps.std)).astype(np.float32)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1) if steps.layout == "nchw" else pixels)
