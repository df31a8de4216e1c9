"""The commands with which a user tries a service that takes text or an image."""

import base64
import json
import shlex
from collections.abc import Sequence
from pathlib import Path

from tritongen.bundling.requests import Input, request_for
from tritongen.repository.listing import list_models

_PORT = 8000


def commands_to_try(repository: Path, names: Sequence[str], server: str | None) -> tuple[str, ...]:
    """Return a `serve` line, and a `curl` line for each such service among `names`. Empty if there is none."""
    ensembles = [model for model in list_models(repository) if model.name in names and model.members]
    requests = {model.name: request_for(model) for model in ensembles}
    lines = [
        _curl(name, inputs)
        for name, inputs in requests.items()
        if inputs and all(tensor.datatype == "BYTES" and not tensor.is_guessed for tensor in inputs)
    ]
    serve = ["tritongen", "serve", str(repository), "--http-port", str(_PORT)]
    if server:
        serve += ["--server", server]
    return (shlex.join(serve), *lines) if lines else ()


def _curl(model: str, inputs: Sequence[Input]) -> str:
    tensors = [
        {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape, "data": [_as_json(tensor.values)]}
        for tensor in inputs
    ]
    return shlex.join(["curl", f"localhost:{_PORT}/v2/models/{model}/infer", "-d", json.dumps({"inputs": tensors})])


def _as_json(value: object) -> object:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value
