"""Loads and checks a `Spec` from the sources and options, and reports each mistake with its line or option."""

import re
import typing
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from pydantic import BaseModel, ValidationError

from tritongen.errors import BadInput, suggest
from tritongen.files.urls import is_on_hub, is_url, without_credentials
from tritongen.options import spelling
from tritongen.records.base import FORMAT_VERSION
from tritongen.spec.document import Document, KeyPath
from tritongen.spec.schema import RepositorySettings, Spec

DEFAULT_SPEC = Path("tritongen.yaml")
M = TypeVar("M", bound=BaseModel)


def load_spec(sources: Sequence[str]) -> Spec:
    """Load one spec, or make one from ONNX files and URLs. With no sources, load tritongen.yaml."""
    if not sources and not DEFAULT_SPEC.exists():
        message = f"No model was given, and there is no {DEFAULT_SPEC} here."
        raise BadInput("file-missing", DEFAULT_SPEC, message, "Give an ONNX file, or run `tritongen init`.")
    for source in sources:
        if is_repository(source):
            remedy = f"Give an ONNX file or a spec. For a Triton repository, `tritongen init {source}` writes the spec."
            raise BadInput("option-invalid", source, "This is a folder of models.", remedy)
    specs = [source for source in sources if not is_url(source) and source.lower().endswith((".yaml", ".yml"))]
    if specs and len(sources) > 1:
        message = "A spec cannot be combined with other sources."
        raise BadInput("option-invalid", specs[0], message, "List every model in the spec.")
    if specs or not sources:
        return read_spec(Path(specs[0]) if specs else DEFAULT_SPEC)
    return spec_of_files(sources)


def is_repository(source: str) -> bool:
    """Return whether the source is a folder of Triton models. One model's folder counts too, for a clearer error."""
    patterns = ("config.pbtxt", "*/config.pbtxt", "*/[0-9]*/")
    return not is_url(source) and Path(source).is_dir() and any(any(Path(source).glob(pattern)) for pattern in patterns)


def spec_of_files(sources: Sequence[str]) -> Spec:
    return check_options(
        Spec, {"models": {name: {"source": source} for name, source in default_names(sources).items()}}
    )


def read_spec(path: Path) -> Spec:
    document = Document.read(path)
    content = document.content
    if not isinstance(content, dict):
        raise document.error(1, "A spec is a mapping with a 'models' key.", "Start one with `tritongen init`.")
    version = str(content.get("schema", FORMAT_VERSION))
    if version.isdecimal() and int(version) > FORMAT_VERSION:
        message = f"It has format version {version}; this tritongen reads up to {FORMAT_VERSION}."
        raise document.error(document.line_of(("schema",)), message, "Upgrade tritongen.", "spec-too-new")
    try:
        return Spec.model_validate(_without_blanks(content), context={"folder": path.parent}, by_name=False)
    except ValidationError as error:
        keys, message, remedy, code = _explain(error, Spec)
        raise document.error(document.line_of(keys), message, remedy, code) from error


def check_options(schema: type[M], options: Mapping[str, Any]) -> M:
    """Check options from the command line or from Python by the rules of the spec's keys."""
    try:
        return schema.model_validate({key: value for key, value in options.items() if value is not None})
    except ValidationError as error:
        keys, message, remedy, _ = _explain(error, schema, names_the_key=False)
        raise BadInput("option-invalid", spelling(tuple(keys)), message, remedy) from error


def default_names(sources: Sequence[str]) -> dict[str, str]:
    """Name each model after its file, or where files share a name, after the nearest folder that differs."""
    paths = list(map(_as_file, sources))
    stems = [path.stem for path in paths]
    named: dict[str, str] = {}
    for source, path in zip(sources, paths, strict=True):
        name = path.stem
        if stems.count(name) > 1:
            others = [other for other in paths if other is not path]
            distinct = (
                parent.name for parent in path.parents if not any(parent.name in other.parts for other in others)
            )
            name = next(distinct, name)
        bare = "".join(letter for letter in unicodedata.normalize("NFKD", name) if not unicodedata.combining(letter))
        name = re.sub(r"[^A-Za-z0-9_.-]+|\.\.+", "_", bare).lstrip(".-")[:128]
        name = name if name.strip("_") else "model"
        if name in named:
            message = f"Two sources would both be named '{name}'."
            raise BadInput("name-clash", name, message, "Name them in a spec; `tritongen init` writes one.")
        named[name] = source
    return named


def _as_file(source: str) -> PurePosixPath:
    """Return a path whose stem names the model. A dot in the name of a folder or a Hub model starts no suffix."""
    if is_url(source):
        return PurePosixPath(unquote(urlsplit(source).path))
    if is_on_hub(source):
        return PurePosixPath(f"{source.partition('@')[0]}.onnx")
    return PurePosixPath(f"{Path(source).resolve()}.onnx" if Path(source).is_dir() else Path(source).absolute())


def _without_blanks(content: Any) -> Any:
    """Drop the known keys that have no value, as happens when their entries are commented out."""
    if not isinstance(content, dict):
        return content
    return {
        key: value if key == "config" else _without_blanks(value)
        for key, value in content.items()
        if value is not None or key not in _KNOWN_KEYS
    }


_KNOWN_KEYS = {*Spec.model_fields, "variants", "versions", "sha256", "name"}


def _explain(
    error: ValidationError, schema: type[BaseModel], *, names_the_key: bool = True
) -> tuple[KeyPath, str, str, str]:
    """Return the keys, the message, the remedy and the finding code for a validation error."""
    # A mistyped key also makes the right one go missing; the typo is the one to report.
    first = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    keys: KeyPath = first["loc"]
    names = [key for key in keys if isinstance(key, str) and "[" not in key]
    last = names[-1] if names else "value"
    if first["type"] == "extra_forbidden":
        remedy = suggest(last, _keys_at(schema, keys[:-1]))
        if last in RepositorySettings.model_fields and len(keys) > 1:
            remedy = "It holds for the whole repository; move it to the top of the spec."
        return keys, f"Unknown key '{last}'.", remedy, "spec-unknown-key"
    if first["type"] == "missing":
        return keys, f"The key '{last}' is missing.", "Add it.", "spec-invalid"
    cause = first.get("ctx", {}).get("error")
    if cause is not None:
        message = str(cause) if str(cause).endswith((".", "?")) else f"{cause}."
        inner = getattr(cause, "path", ())
        code = "spec-unknown-key" if "is not a field" in message else "spec-invalid"
        return (*keys, *inner), message, getattr(cause, "remedy", ""), code
    wanted = re.sub(r"a valid dictionary.*", "a mapping of keys to values", first["msg"].removeprefix("Input "))
    wanted = wanted.replace("a valid tuple", "a list")
    subject = f"'{last}'" if names_the_key else "The value"
    shown = without_credentials(str(first["input"]))[:80]
    return keys, f"{subject} {wanted}; it is {shown!r}.", "Correct the value.", "spec-invalid"


def _keys_at(annotation: Any, keys: KeyPath) -> list[str]:
    """Return the keys allowed in the mapping that `keys` leads to."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = {field.alias or name: field for name, field in annotation.model_fields.items()}
        if not keys:
            return list(fields)
        return _keys_at(fields[str(keys[0])].annotation, keys[1:]) if keys[0] in fields else []
    rest = keys[1:] if typing.get_origin(annotation) in (dict, tuple) else keys
    return [key for inner in typing.get_args(annotation) for key in _keys_at(inner, rest)]
