"""Loading a model that is already loaded, without letting Triton update it in place.

Since 23.05, a load that changes nothing but `instance_group`, or only the config file's date, keeps the model and
replaces its instances. The native TensorRT backend hands batches in turn to every instance that the model has ever
had, so the next request runs on a deleted one and the server dies:
https://github.com/triton-inference-server/server/issues/7723
"""

import json
import time
import uuid
from collections.abc import Mapping
from typing import Any

from tritongen import pbtxt
from tritongen.errors import ServerDown
from tritongen.server.client import REQUEST_TIMEOUT_S, Client
from tritongen.targets.backends import backend

MARK = "tritongen_load"
"""A parameter that no backend reads. A config that has it differs from the one before it and from the one after it."""


def marked(config: str) -> str:
    """Add a unique parameter to a config's JSON.

    Triton then loads the whole model anew, and serves the old one until the new one is ready.
    """
    fields = json.loads(config)
    parameters = fields.get("parameters", {}) | {MARK: {"string_value": uuid.uuid4().hex}}
    return json.dumps(fields | {"parameters": parameters})


def dies_of_updates(config: pbtxt.Config) -> bool:
    traits = backend(config.backend)
    return traits.serves == "plans" and traits.is_in_stock_images


def wait_until_unloaded(client: Client, name: str) -> None:
    """Wait until the model is really unloaded. Triton answers an unload at once, and frees the model's memory later."""
    deadline = time.monotonic() + REQUEST_TIMEOUT_S
    while client.is_unloading(name):
        if time.monotonic() > deadline:
            message = f"Triton did not unload it within {REQUEST_TIMEOUT_S:g} s."
            raise ServerDown("server-hung", name, message, "Check what the model does when it is unloaded.")
        time.sleep(0.02)


def lags_behind(served: pbtxt.Config, written: pbtxt.Config) -> bool:
    """Return whether the server still holds a config that tritongen gave it, although the file says otherwise."""
    return MARK in served.parameters and not includes(pbtxt.to_mapping(served), pbtxt.to_mapping(written))


def includes(whole: Any, part: Any) -> bool:
    """Return whether `whole` has every field and item of `part`, at any depth."""
    if isinstance(part, Mapping):
        return all(key in whole and includes(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) >= len(part) and all(map(includes, whole, part))
    return bool(whole == part)
