"""Triton's own `ModelConfig` protobuf, and plain mappings checked against it."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from google.protobuf import json_format, text_format
from google.protobuf.message import Message

from tritongen.errors import suggest


def _load_schema() -> Any:
    """Load Triton's protobuf module by its path, since `tritonclient.grpc` imports gRPC and NumPy, which are slow."""
    package = importlib.util.find_spec("tritonclient")
    assert package and package.submodule_search_locations
    path = Path(package.submodule_search_locations[0], "grpc", "model_config_pb2.py")
    spec = importlib.util.spec_from_file_location("model_config_pb2", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import triton_model_config

    schema = triton_model_config
else:
    schema = _load_schema()

Config: TypeAlias = schema.ModelConfig
Tensor: TypeAlias = schema.ModelInput | schema.ModelOutput
State: TypeAlias = schema.ModelSequenceBatching.State
Step: TypeAlias = schema.ModelEnsembling.Step


class Typed(Protocol):
    """Any part of a config that has a `data_type`."""

    @property
    def data_type(self) -> schema.DataType: ...


class FieldError(ValueError):
    """A mapping does not fit the protobuf; `path` leads to the key at fault."""

    def __init__(self, path: tuple[str | int, ...], message: str, remedy: str = "") -> None:
        super().__init__(message)
        self.path, self.remedy = path, remedy


def parse(text: str, *, allow_unknown: bool = False) -> Config:
    return text_format.Parse(text, schema.ModelConfig(), allow_unknown_field=allow_unknown)


def from_mapping(fields: Mapping[str, Any], *, allow_unknown: bool = False) -> Config:
    return json_format.ParseDict(dict(fields), schema.ModelConfig(), allow_unknown)


def to_mapping(config: Message) -> dict[str, Any]:
    return json_format.MessageToDict(config, preserving_proto_field_name=True)


def tensors(config: Config) -> list[Tensor]:
    """Return the inputs, then the outputs."""
    return [*config.input, *config.output]


def type_name(entry: Typed) -> str:
    """Return the `data_type` of an input or an output, as in `TYPE_FP32`, or its number if it is unknown."""
    is_known = entry.data_type in schema.DataType.values()
    return str(schema.DataType.Name(entry.data_type) if is_known else entry.data_type)


def to_text(config: Message) -> str:
    return text_format.MessageToString(config, as_utf8=True, use_short_repeated_primitives=True)


def checked_fields(fields: object) -> dict[str, Any]:
    """Return config fields from a mapping or from pbtxt text, with every value in its protobuf type."""
    try:
        if isinstance(fields, str):
            fields = to_mapping(parse(fields))
        typed = _typed_message(fields, schema.ModelConfig.DESCRIPTOR, ())
        from_mapping(typed)
    except (text_format.ParseError, json_format.ParseError) as error:
        raise FieldError((), f"Triton's config schema rejects this: {error}") from error
    return typed


def _typed_message(value: object, descriptor: Any, path: tuple[str | int, ...]) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise FieldError(path, f"Expected the fields of a {descriptor.name}, not {value!r}.")
    typed = {}
    for key, item in value.items():
        field = descriptor.fields_by_name.get(key)
        if field is None:
            message = f"'{key}' is not a field of Triton's {descriptor.name}."
            raise FieldError((*path, key), message, suggest(key, descriptor.fields_by_name))
        typed[key] = None if item is None else _typed_field(item, field, (*path, key))
    return typed


def _typed_field(value: object, field: Any, path: tuple[str | int, ...]) -> object:
    if field.message_type and field.message_type.GetOptions().map_entry:
        if not isinstance(value, Mapping):
            raise FieldError(path, f"'{field.name}' takes a mapping, not {value!r}.")
        entry = field.message_type.fields_by_name["value"]
        return {str(key): _typed_value(item, entry, (*path, key)) for key, item in value.items()}
    if not field.is_repeated:
        return _typed_value(value, field, path)
    if isinstance(value, list):
        return [_typed_value(item, field, (*path, index)) for index, item in enumerate(value)]
    return [_typed_value(value, field, path)]


def _typed_value(value: object, field: Any, path: tuple[str | int, ...]) -> object:
    if field.message_type:
        if field.message_type.name == "ModelParameter" and not isinstance(value, Mapping):
            value = {"string_value": value}
        return _typed_message(value, field.message_type, path)
    text = str(value)
    if isinstance(value, list | Mapping):
        raise FieldError(path, f"'{field.name}' takes a single value, not {value!r}.")
    if field.enum_type:
        names = field.enum_type.values_by_name
        if text.upper() not in names:
            raise FieldError(path, f"'{text}' is not a value of '{field.name}'.", suggest(text, names))
        return text.upper()
    if field.type == field.TYPE_STRING:
        return text
    try:
        if field.type == field.TYPE_BOOL:
            return {"true": True, "false": False}[text.lower()]
        return float(text) if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE) else int(text)
    except (KeyError, ValueError):
        wanted = "true or false" if field.type == field.TYPE_BOOL else "a number"
        raise FieldError(path, f"'{field.name}' takes {wanted}, not '{text}'.") from None
