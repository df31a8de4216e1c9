"""Decodes an image file into a model's input.

The `decode_image` step serves a copy of this file, so it keeps to Python 3.8 and imports nothing of tritongen's.
"""

from __future__ import annotations

import math
from typing import Any, Mapping, Sequence

import numpy as np
from PIL import Image, ImageOps

UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
"""What Pillow raises for a file that is no image, or a damaged one."""


def _in_8_bits(image: Any, file_format: str | None) -> Any:
    """Scale deeper pixels to 8 bits, since Pillow's `convert` would clip them at 255."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image, np.float64)
    low, high = values.min(), values.max()
    if image.mode.startswith("I;16") or (image.mode == "I" and file_format in ("PNG", "PPM")):
        white = 65535
    else:
        white = 1 if image.mode == "F" and high <= 1 else 255
    # 32-bit files do not say which value is white. Floats just over 1 would come out black on a scale of 255.
    if not 0 <= low <= high <= white or (white == 255 and high < 2 and image.mode == "F"):
        raise ValueError(f"its 32-bit pixels run from {low:g} to {high:g}, on no known scale; save it in 8 or 16 bits")
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


def decode(file: Any, steps: Mapping[str, Any], as_uint8: bool, formats: Sequence[str] | None = None) -> Any:
    """Decode, resize, crop and normalize an image. `steps` has the keys of `preprocess`."""
    Image.init()  # Old versions of Pillow lack some formats, and fail on their names.
    with Image.open(file, formats=[name for name in formats if name in Image.OPEN] if formats else None) as opened:
        image = _in_8_bits(ImageOps.exif_transpose(opened), opened.format)
        image = image.convert("L" if steps["color"] == "gray" else "RGB")
    resize, crop = steps["resize"], steps["crop"]
    if resize:
        size = [resize * side // min(image.size) for side in image.size] if isinstance(resize, int) else resize[::-1]
        if size[0] * size[1] > (Image.MAX_IMAGE_PIXELS or np.inf):
            raise ValueError(f"resized, it would have {size[0]} by {size[1]} pixels")
        image = image.resize((size[0], size[1]), Image.Resampling[steps["interpolation"].upper()])
    if crop:
        height, width = (crop, crop) if isinstance(crop, int) else crop
        rounded: Any = math.floor if steps.get("crop_rounding") == "down" else round
        left, top = rounded((image.width - width) / 2), rounded((image.height - height) / 2)
        image = image.crop((left, top, left + width, top + height))
    pixels = np.atleast_3d(np.asarray(image))[..., :: -1 if steps["color"] == "bgr" else 1]
    if not as_uint8:
        pixels = ((pixels / steps["divide"] - np.array(steps["mean"])) / np.array(steps["std"])).astype(np.float32)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1) if steps["layout"] == "nchw" else pixels)
