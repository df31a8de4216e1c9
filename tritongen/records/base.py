import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from tritongen.errors import BadInput
from tritongen.files.text import parse_json, read_text
from tritongen.precisions import PrecisionName

FORMAT_VERSION = 1

AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Backend = Annotated[Literal["onnxruntime", "tensorrt", "tensorrt_rtx"], AnyCase]
Precision = Annotated[PrecisionName, AnyCase]
Shape = tuple[int, ...]
Status = Literal["passed", "failed", "inconclusive", "not run"]


class RecordModel(BaseModel):
    """The base of every part of a record: frozen, and copied with `updated`."""

    model_config = ConfigDict(
        frozen=True,
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
        protected_namespaces=(),
        ser_json_inf_nan="strings",  # Written as null, an infinity could not be read back.
    )

    def updated(self, **fields: Any) -> Self:
        """Return a copy with these fields replaced. mypy checks their types, through `typing_support`."""
        if unknown := fields.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {', '.join(sorted(unknown))}")
        return self.model_copy(update=fields)


class SpecModel(RecordModel):
    """The base of the groups that users write in a spec, where an unknown key is a mistake."""

    # The docstrings become the spec's reference. Reading them takes 0.1 s, so only docs/generate.py asks for them.
    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, use_attribute_docstrings="TRITONGEN_READ_DOCSTRINGS" in os.environ
    )


class Record(RecordModel):
    """The base of the records that are stored as a whole file."""

    format_version: int = Field(default=FORMAT_VERSION, alias="schema")

    def to_json(self) -> str:
        return self.model_dump_json(indent=2) + "\n"

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.parse(read_text(path, "a tritongen record"), path)

    @classmethod
    def parse(cls, text: str, path: object) -> Self:
        remedy = "Restore the file, or make it again with tritongen."
        try:
            content = parse_json(text)
            version = content.get("schema") if isinstance(content, dict) else None
            if not isinstance(version, int):
                raise BadInput("record-invalid", path, "This is not a tritongen record.", remedy)
            if version > FORMAT_VERSION:
                message = f"It has format version {version}; this tritongen reads up to {FORMAT_VERSION}."
                raise BadInput("record-too-new", path, message, "Upgrade tritongen.")
            return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            message = f"The record is damaged at '{'.'.join(map(str, first['loc']))}': {first['msg']}."
            raise BadInput("record-invalid", path, message, remedy) from error
        except (ValueError, RecursionError) as error:
            raise BadInput("record-invalid", path, f"This is not valid JSON: {error}.", remedy) from error
