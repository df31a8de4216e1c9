"""An image file as a model's input.

The `decode_image` step serves a copy of this file, so it keeps to Python 3.8 and imports nothing of tritongen's.
"""

from __future__ import annotations

import math
from typing import Any, Mapping, Sequence

import numpy as np
from PIL import Image, ImageOps

UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
"""What Pillow raises for a file that is no image, or a damaged one."""


def decode(file: Any, steps: Mapping[str, Any], as_uint8: bool, formats: Sequence[str] | None = None) -> Any:
    """`steps` has the keys of `preprocess`."""
    with Image.open(file, formats=list(formats) if formats else None) as opened:
        image = ImageOps.exif_transpose(opened).convert("L" if steps["color"] == "gray" else "RGB")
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
