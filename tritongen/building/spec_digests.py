"""One digest for all that a model is built from and judged by, taken without building or probing anything.

It covers the contents of files, and not their paths or times, so every checkout of one commit gives the same.
"""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path

from pydantic import BaseModel

from tritongen.building.selecting import SpecModels
from tritongen.data.labels import read_class_names
from tritongen.data.samples import split_function
from tritongen.errors import TritongenError
from tritongen.files.digests import digest_of, file_digest
from tritongen.files.urls import is_on_hub, is_remote, is_url
from tritongen.graph.source import open_source
from tritongen.pretrained.model import is_pretrained, open_pretrained
from tritongen.records.checks import Metric
from tritongen.spec.matrix import layered
from tritongen.spec.schema import Builder, RepositorySettings, Settings
from tritongen.spec.steps import Tokenize
from tritongen.targets.gpus import local_gpus
from tritongen.version import __version__

_EXTERNAL_DATA = b"\x0a\x08location"
"""How the key that names a tensor's external file is encoded in an ONNX file."""
_SMALL_MODEL_BYTES = 32 << 20


class _Unknowable(Exception):
    """An input can change while the spec and its files stay as they are."""


def spec_digests(models: SpecModels, names: Iterable[str], repo_settings: RepositorySettings) -> dict[str, str | None]:
    """Return each model's digest, which covers the models that it needs too.

    None if an input is unknown or unreadable.
    """
    target = repo_settings.model_dump(include={"triton", "image", "tools_image"})
    shared = [__version__, target, repo_settings.server_kind]
    digest_alone = cache(partial(_own_digest, models))
    digests: dict[str, str | None] = {}
    for name in names:
        parts = {other: digest_alone(other) for other in models.with_needs([name])}
        digests[name] = digest_of([shared, parts]) if all(parts.values()) else None
    return digests


def _own_digest(models: SpecModels, name: str) -> str | None:
    try:
        return digest_of(list(_inputs(models, name)))
    except (_Unknowable, OSError, TritongenError):  # The build reports a file that it cannot read.
        return None


def _inputs(models: SpecModels, name: str) -> Iterator[object]:
    spec = models.spec
    for variant in models.variants:
        if variant.name == name:
            yield [variant.model, _onnx(variant.source, variant.sha256), variant.sha256, _settings(variant.settings)]
    if entry := spec.existing_models.get(name) or spec.python_models.get(name) or spec.ensembles.get(name):
        yield [_content(layer) for layer in (layered(Settings, spec), entry, models.overrides)]


def _settings(settings: Settings) -> object:
    """Return the settings to hash. The plans' architectures are left out, since each host may build just one."""
    left_out = set() if settings.backend == "onnxruntime" else {"arch"}
    stated = {key: _field(settings, key) for key in settings.model_fields_set - left_out}
    # The default backend depends on whether a GPU is in reach.
    return [stated, settings.backend or [bool(settings.arch), bool(local_gpus())]]


def _content(value: object) -> object:
    """Return the value as JSON, with digests in place of paths. New keys of the spec need no code here."""
    match value:
        case BaseModel():
            return {key: _field(value, key) for key in value.model_fields_set}
        case Path():
            return _samples_or_files(value)
        case dict():
            return [[str(key), _content(item)] for key, item in value.items()]
        case list() | tuple():
            return [_content(item) for item in value]
    return repr(value)


def _field(owner: BaseModel, key: str) -> object:
    value = getattr(owner, key)
    match owner, key, value:
        case Builder(), "timing_cache", _:  # Every build adds to it.
            return None
        case Builder(), "python" | "trtexec", str():
            return os.path.relpath(value)
        case _, "labels", Path():
            return read_class_names(value)
        case _, "labels", dict():
            return {output: read_class_names(path) for output, path in value.items()}
        case Tokenize(), "source", str():
            return _tokenizer(value)
        case Metric(), "function", str():
            return _metric_code(value)
        case _, "source" | "reference", str():
            return _onnx(value, getattr(owner, "sha256", None) if key == "source" else None)
    return _content(value)


def _onnx(source: str, sha256: str | None) -> str:
    if is_pretrained(source):
        return open_pretrained(source).digest
    if is_url(source):
        if not sha256:
            raise _Unknowable
        return sha256
    path = Path(source)
    # With an empty cache, `open_source` imports ONNX to look for external data, which takes longer than this search.
    if path.is_file() and path.stat().st_size < _SMALL_MODEL_BYTES and _EXTERNAL_DATA not in path.read_bytes():
        return file_digest(path)
    return open_source(source).digest


def _tokenizer(source: str) -> object:
    if is_remote(source):
        if not re.search(r"[@/][0-9a-f]{40}(/|$)", source):  # Only a commit's hash pins it.
            raise _Unknowable
        return source.rpartition("@")[2].partition("?")[0], source if is_on_hub(source) else None
    path = Path(source, "tokenizer.json") if Path(source).is_dir() else Path(source)
    return [_files(path), {beside.name: _files(beside) for beside in path.parent.glob("*_config.json")}]


def _metric_code(function: str) -> object:
    """Hash a metric's file, and the modules and packages beside it, which it can import."""
    file, name = split_function(Path(function))
    if not file.is_file():
        raise _Unknowable
    beside = [*file.parent.glob("*.py"), *(path.parent for path in file.parent.glob("*/__init__.py"))]
    return [file.name, name, {path.name: _files(path) for path in beside}]


def _samples_or_files(path: Path) -> object:
    file, name = split_function(path)
    if name and file.suffix == ".py":  # A function that gives samples can read them from anywhere.
        raise _Unknowable
    # Triton continues a trace in FILE.0, FILE.1 and so on.
    continued = sorted(file.parent.glob(f"{glob.escape(file.name)}.[0-9]*"))
    files = [file, *continued] if file.exists() or not continued else continued
    parts = [_files(part) for part in files]
    return [file.suffix if file.is_file() else "", name, parts]


def _files(path: Path, within: tuple[Path, ...] = ()) -> object:
    """Hash a file or folder, following links.

    Version control and bytecode differ between checkouts, and are skipped.
    """
    if path.is_file():
        return file_digest(path)
    if not path.is_dir() or path.resolve() in within:
        raise _Unknowable
    children = (child for child in path.iterdir() if child.name not in (".git", ".hg", ".svn", "__pycache__"))
    return {child.name: _files(child, (*within, path.resolve())) for child in children}
