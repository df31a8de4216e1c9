"""The spec's JSON Schema, and the page that lists its keys."""

import inspect
import json
import re
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from generators.markdown import anchor, page, table
from tritongen.records.base import AnyCase
from tritongen.spec.schema import Listed, Spec
from tritongen.spec.shapes import parse_range

Schema = dict[str, Any]
Group = type[BaseModel]

INTRODUCTION = """\
# The spec

`tritongen.yaml` holds many models and their variants; `tritongen init MODEL.onnx` writes a starter.

```yaml
triton: 25.06
backend: tensorrt
arch: [T4, L4]
models:
  encoder:
    source: encoder.onnx
    shapes: {input_ids: "1x1:8x64:32x256"}
    variants:
      half: {precision: fp16}
      small: {precision: int8, calibration: calibration.npz}
```

- Paths are relative to the spec, and an unknown key is an error.
- Options on the command line win over the spec. Between levels, mappings and groups merge key by key; lists do not.
- A choice may be in any letter case, and `25.10` needs no quotes.
- "One or more" is one value, a list, or text with commas.

Editors can check a spec against [spec.schema.json](../spec.schema.json)."""

_TYPES = {"string": "text", "boolean": "true or false", "integer": "integer", "number": "number"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


class AsWritten(GenerateJsonSchema):
    """The schema of what people may write, which is more than the types that it is read into."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> Schema:
        """A group's default is that of its keys."""
        is_group = isinstance(schema.get("default"), BaseModel)
        return self.generate_inner(schema["schema"]) if is_group else super().default_schema(schema)

    def str_schema(self, schema: Any) -> Schema:
        """To other YAML readers, `25.06` and `8.9` are numbers."""
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def function_before_schema(self, schema: Any) -> Schema:
        inner, function = super().function_before_schema(schema), schema["function"]["function"]
        if function is AnyCase.func:
            # JSON Schema has no flag for letter case. The enum stays, for editors to offer.
            words = "|".join(inner.get("enum") or [inner["const"]])
            pattern = re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", words)
            return {"anyOf": [inner, {"type": "string", "pattern": f"^({pattern})$"}]}
        if function is Listed.func:
            return {"anyOf": [inner, inner["items"], {"type": "string", "pattern": "[,;]"}], "x-listed": True}
        return inner

    def function_plain_schema(self, schema: Any) -> Schema:
        inner = super().function_plain_schema(schema)
        if schema["function"]["function"] is not parse_range:
            return inner
        ends = dict.fromkeys(("min", "opt", "max"), inner)
        spelled_out = {"type": "object", "properties": ends, "required": list(ends), "additionalProperties": False}
        return {"anyOf": [inner, spelled_out], "title": "shape range"}


def json_schema() -> Schema:
    schema = {"$schema": AsWritten.schema_dialect, **Spec.model_json_schema(schema_generator=AsWritten)}
    for group in [schema, *schema["$defs"].values()]:
        for key, field in group["properties"].items():
            # A setting with nothing after it is as good as absent.
            if key in Spec.model_fields and key not in group.get("required", ()):
                notes = {note: field.pop(note) for note in ("description", "default") if note in field}
                is_nullable = {"type": "null"} in field.get("anyOf", ())
                group["properties"][key] = (field if is_nullable else {"anyOf": [field, {"type": "null"}]}) | notes
    return schema


def spec_page() -> str:
    schema, paths = json_schema(), _groups()
    # A group that others extend is described once, under its own name.
    shared = [group for group in paths if any(other is not group and issubclass(other, group) for other in paths)]
    titles = {g: g.__name__ if g in shared else f"`{path}`" if path else "Top level" for g, path in paths.items()}
    links = {group.__name__: f"[{title}](#{anchor(title)})" for group, title in titles.items()}
    parts = [INTRODUCTION]
    for group in sorted(paths, key=lambda group: (group is not Spec, group not in shared)):
        own = schema["$defs"].get(group.__name__, schema)
        bases = [base for base in shared if base is not group and issubclass(group, base)]
        inherited = {key for base in bases for key in schema["$defs"][base.__name__]["properties"]}
        rows = [
            (f"`{key}`", _value(field, links), _default(field, key in own.get("required", ())), _meaning(field))
            for key, field in own["properties"].items()
            if key not in inherited
        ]
        notes = [inspect.cleandoc(group.__doc__ or ""), *(f"It also takes all {links[b.__name__]}." for b in bases)]
        parts += [f"## {titles[group]}", " ".join(filter(None, notes))]
        parts += [table(["Key", "Value", "Default", "Meaning"], rows)]
    return page(parts)


def _groups() -> dict[Group, str]:
    """Every group that a spec can hold, with the shortest path of keys to it."""
    paths: dict[Group, str] = {Spec: ""}
    pending: list[Group] = [Spec]
    for group in pending:
        for key, field in group.model_fields.items():
            for inner, path in _groups_in(field.annotation, f"{paths[group]}.{field.alias or key}".lstrip(".")):
                if inner not in paths:
                    paths[inner] = path
                    pending.append(inner)
    return paths


def _groups_in(annotation: Any, path: str) -> Iterator[tuple[Group, str]]:
    is_model = isinstance(annotation, type) and issubclass(annotation, BaseModel)
    if is_model and annotation.model_config.get("extra") == "forbid":
        yield annotation, path
    step = {dict: ".NAME", tuple: "[]", list: "[]"}.get(typing.get_origin(annotation), "")
    for inner in typing.get_args(annotation):
        yield from _groups_in(inner, path + step)


def _value(field: Schema, links: dict[str, str]) -> str:
    if "title" in field:
        return field["title"]
    if "$ref" in field:
        return links[field["$ref"].rpartition("/")[2]]
    if "x-listed" in field:
        return f"one or more: {_value(field['anyOf'][1], links)}"
    if "anyOf" in field:
        options = [option for option in field["anyOf"] if option != {"type": "null"}]
        options = options[:1] if {"enum", "const"} & options[0].keys() else options
        return ", or ".join(_value(option, links) for option in options)
    if choices := field.get("enum") or ([field["const"]] if "const" in field else None):
        return ", ".join(f"`{choice}`" for choice in choices)
    kind = field.get("type", "any")
    if "prefixItems" in field:
        return f"list of {len(field['prefixItems'])}"
    if kind == "array":
        return f"list of {_value(field['items'], links)}"
    if kind == "object":
        values = field.get("additionalProperties")
        return f"mapping to {_value(values, links)}" if isinstance(values, dict) else "mapping"
    name = "path" if field.get("format") == "path" else _TYPES.get(kind[0] if isinstance(kind, list) else kind, kind)
    bounds = ", ".join(f"{sign} {field[bound]:.10g}" for bound, sign in _BOUNDS.items() if bound in field)
    return f"{name} {bounds}".strip()


def _default(field: Schema, is_required: bool) -> str:
    default = field.get("default")
    if is_required or default in (None, [], {}):
        return "required" if is_required else ""
    return f"`{json.dumps(default).replace(chr(34), '')}`"


def _meaning(field: Schema) -> str:
    return " ".join(field.get("description", "").split())
