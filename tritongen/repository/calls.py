"""Finds, in a Python model's code, the models that it calls through Triton's BLS API."""

import re
from pathlib import Path

from tritongen import pbtxt

_CALL = b"InferenceRequest"
_QUOTED = re.compile(rb"""["']([^"'\s/]+)["']""")


def makes_calls(folder: Path) -> bool:
    return any(_CALL in path.read_bytes() for path in _code(folder))


def named_models(folder: Path, config: pbtxt.Config) -> list[str]:
    """Return the other models of the repository whose names stand in its code or its parameters.

    A name that the code builds at run time is not among them.
    """
    names = _names(folder, config) - {folder.name}
    return sorted(path.name for path in folder.parent.iterdir() if path.name in names and path.is_dir())


def names_in_code(source: Path, config: pbtxt.Config) -> set[str]:
    """Return the texts that may name a model that this file or folder calls. The build reports what is unreadable."""
    try:
        return _names(source, config) if makes_calls(source) else set()
    except OSError:
        return set()


def _names(source: Path, config: pbtxt.Config) -> set[str]:
    names = {name.decode(errors="replace") for path in _code(source) for name in _QUOTED.findall(path.read_bytes())}
    names |= {parameter.string_value for parameter in config.parameters.values()}
    return names - {tensor.name for tensor in pbtxt.tensors(config)}


def _code(source: Path) -> list[Path]:
    return [path for path in (source, *source.rglob("*.py")) if path.is_file()]
