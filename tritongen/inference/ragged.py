"""What a model with ragged inputs sees of a request that Triton runs alone."""

from collections.abc import Callable

import numpy as np

from tritongen import pbtxt
from tritongen.data.arrays import Array, Feed, numpy_type
from tritongen.datatypes import from_config
from tritongen.repository.config import inner_shape


def is_ragged(config: pbtxt.Config) -> bool:
    """Does the config have ragged or batch inputs? Then the model's own inputs are not those of its clients."""
    return bool(config.batch_input) or any(entry.allow_ragged_batch for entry in config.input)


def run_alone(run: Callable[[Feed], Feed], config: pbtxt.Config, feed: Feed) -> Feed:
    seen = feed | {entry.name: feed[entry.name].ravel() for entry in config.input if entry.allow_ragged_batch}
    for entry in config.batch_input:
        values = _batch_input(type(entry).Kind.Name(entry.kind), feed[entry.source_input[0]])
        seen |= dict.fromkeys(entry.target_name, values.astype(numpy_type(from_config(pbtxt.type_name(entry)))))
    outputs = run(seen)
    for batch_output in config.batch_output:
        source = feed[batch_output.source_input[0]].shape
        for output in config.output:
            if output.name in batch_output.target_name:
                shape = [source[axis] if size < 0 else size for axis, size in enumerate(inner_shape(config, output))]
                outputs[output.name] = outputs[output.name].reshape(shape)
    return outputs


def _batch_input(kind: str, source: Array) -> Array:
    shapes = np.array([source.shape[1:]] * len(source))
    return {
        "BATCH_ELEMENT_COUNT": np.array([source.size]),
        "BATCH_ACCUMULATED_ELEMENT_COUNT": np.array([source.size]),
        "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": np.array([0, source.size]),
        "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": np.zeros(source.size),
        "BATCH_ITEM_SHAPE": shapes,
        "BATCH_ITEM_SHAPE_FLATTEN": shapes.ravel(),
    }[kind]
