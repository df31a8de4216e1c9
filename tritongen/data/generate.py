"""Generates seeded inputs. It uses `RandomState`, whose stream NumPy never changes, so that all hosts agree."""

import io
from collections.abc import Mapping, Sequence

import numpy as np

from tritongen.data.arrays import Array, Feed, numpy_type
from tritongen.data.images import scaled
from tritongen.records.base import Shape
from tritongen.records.interface import Category, Tensor, Values

_WORDS = ["the", "river", "seven", "blue", "quickly", "model", "paper", "north", "glass", "under", "café", "42"]


def generate(inputs: Sequence[Tensor], values: Mapping[str, Values], shapes: Mapping[str, Shape], seed: int) -> Feed:
    """Generate a request. Its rows differ, and all masks and lengths of a row describe the same padding."""
    random = np.random.RandomState(seed)
    filled = random.uniform(0.5, 1.2, max((shape[0] for shape in shapes.values() if shape), default=1)).clip(0, 1)
    longest = min((shape[1] for shape in shapes.values() if len(shape) > 1), default=1)
    feed = {}
    for tensor in inputs:
        rule = values[tensor.name]
        array = _values(rule, shapes[tensor.name], random, filled, longest)
        if rule.preprocess and tensor.datatype != "UINT8":
            array = scaled(array, rule.preprocess)
        feed[tensor.name] = np.asarray(array).astype(numpy_type(tensor.datatype))
        _draw_categories(feed[tensor.name], rule.categories, random)
    return feed


def with_image_files(feed: Feed, seed: int) -> Feed:
    """Return the feed with a PNG file of a few random colours in the place of each string."""
    from PIL import Image

    random = np.random.RandomState(seed)

    def image_file() -> bytes:
        file = io.BytesIO()
        Image.fromarray(random.randint(0, 256, (3, 3, 3), dtype=np.uint8)).resize((64, 64)).save(file, "PNG")
        return file.getvalue()

    strings = {name: array for name, array in feed.items() if array.dtype == object}
    return feed | {
        name: np.array([image_file() for _ in array.flat], object).reshape(array.shape)
        for name, array in strings.items()
    }


def _draw_categories(array: Array, categories: Sequence[Sequence[Category]], random: np.random.RandomState) -> None:
    for column, choices in enumerate(categories):
        part = array if len(categories) == 1 else array[..., column]
        if choices:
            part[...] = np.array(choices, array.dtype)[random.randint(len(choices), size=part.shape)]


def _values(rule: Values, shape: Shape, random: np.random.RandomState, filled: Array, longest: int) -> Array:
    if rule.kind == "normal":
        return np.asarray(random.standard_normal(shape))
    if rule.kind == "uniform":
        return np.asarray(random.uniform(rule.low, rule.high, shape))
    if rule.kind == "integers":
        return np.asarray(random.randint(int(rule.low), int(rule.high) + 1, shape, dtype=np.int64))
    if rule.kind == "pixels":
        return np.asarray(random.randint(0, 256, shape, dtype=np.uint8))
    if rule.sizes:
        return np.reshape(random.randint(rule.sizes.min, np.add(rule.sizes.max, 1), dtype=np.int64), shape)
    if rule.kind == "text":
        texts = [" ".join(random.choice(_WORDS, 3)) for _ in range(int(np.prod(shape)))]
        return np.array(texts, object).reshape(shape)
    by_row = filled[: shape[0]].reshape(-1, *[1] * (len(shape) - 1)) if shape else np.ones(())
    if rule.kind == "lengths":
        return np.broadcast_to(np.ceil(by_row * longest), shape)
    kept = np.arange(shape[-1]) < np.ceil(by_row * shape[-1]) if len(shape) > 1 else np.ones(shape, bool)
    return np.broadcast_to(np.where(kept, rule.high, rule.low), shape)
