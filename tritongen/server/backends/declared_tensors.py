"""Every tensor that a config promises the model, including those that Triton and the backend supply."""

from __future__ import annotations

from typing import Any, NamedTuple

_CONTROL_TYPES = {"int32_false_true": "TYPE_INT32", "fp32_false_true": "TYPE_FP32", "bool_false_true": "TYPE_BOOL"}


class DeclaredTensor(NamedTuple):
    name: str
    data_type: str
    shape: list[int]
    """The shape as the model sees it, with the batch axis."""
    field: str
    """`input`, `output`, `state`, `control_input`, `batch_input`, `batch_output` or `allow_ragged_batch`."""
    entry: dict[str, Any]


def model_dims(tensor: dict[str, Any], batching: bool) -> list[int]:
    """Return the shape that a config entry promises the model."""
    dims = tensor["reshape"].get("shape", ()) if "reshape" in tensor else tensor["dims"]
    return [-1] * batching + [int(size) for size in dims]


def states_of(config: dict[str, Any]) -> list[dict[str, Any]]:
    return list(config.get("sequence_batching", {}).get("state", ()))


def declared_inputs(config: dict[str, Any]) -> list[DeclaredTensor]:
    batching, found = config["max_batch_size"] > 0, []
    for tensor in config["input"]:
        is_ragged = tensor.get("allow_ragged_batch")
        shape, field = ([-1], "allow_ragged_batch") if is_ragged else (model_dims(tensor, batching), "input")
        found.append(DeclaredTensor(tensor["name"], tensor["data_type"], shape, field, tensor))
    for entry in config.get("sequence_batching", {}).get("control_input", ()):
        for control in entry.get("control", ()):
            data_type = next((name for key, name in _CONTROL_TYPES.items() if control.get(key)), None)
            shape = [-1] * batching + [1]
            found.append(
                DeclaredTensor(entry["name"], data_type or control["data_type"], shape, "control_input", entry)
            )
    for state in states_of(config):
        found.append(
            DeclaredTensor(state["input_name"], state["data_type"], model_dims(state, batching), "state", state)
        )
    for entry in config.get("batch_input", ()):
        shape = _batch_input_shape(config, entry)
        found += [
            DeclaredTensor(name, entry["data_type"], shape, "batch_input", entry) for name in entry["target_name"]
        ]
    return found


def _batch_input_shape(config: dict[str, Any], entry: dict[str, Any]) -> list[int]:
    if entry.get("kind") != "BATCH_ITEM_SHAPE":
        return [-1]
    source = next(tensor for tensor in config["input"] if tensor["name"] == entry["source_input"][0])
    return [-1, len(model_dims(source, config["max_batch_size"] > 0)) - 1]


def declared_outputs(config: dict[str, Any]) -> list[DeclaredTensor]:
    """Return the outputs that the config declares. A state's output that is also under `output` appears twice."""
    batching, found = config["max_batch_size"] > 0, []
    scattered = {name for entry in config.get("batch_output", ()) for name in entry["target_name"]}
    for tensor in config["output"]:
        field = "batch_output" if tensor["name"] in scattered else "output"
        found.append(DeclaredTensor(tensor["name"], tensor["data_type"], model_dims(tensor, batching), field, tensor))
    for state in states_of(config):
        found.append(
            DeclaredTensor(state["output_name"], state["data_type"], model_dims(state, batching), "state", state)
        )
    return found
