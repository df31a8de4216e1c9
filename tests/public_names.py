"""Everything that a program may rely on, a line each. Run this to add new names to golden/names.txt."""

import dataclasses
import inspect
import typing
from pathlib import Path

import typer
from pydantic import BaseModel

import tritongen
from tritongen.cli.app import make_app
from tritongen.finding_codes import CODES
from tritongen.linting.rules import RULES
from tritongen.records.model import ModelRecord
from tritongen.spec.schema import Spec

SNAPSHOT = Path(__file__).with_name("golden") / "names.txt"


def python_names():
    for name in tritongen.__all__:
        value = getattr(tritongen, name)
        yield f"python {name}"
        if inspect.isfunction(value) or dataclasses.is_dataclass(value):
            for index, parameter in enumerate(inspect.signature(value).parameters.values()):
                place = f" at {index}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
                yield f"python {name}({parameter.name}){place}"
                if parameter.default is not parameter.empty:
                    yield f"python {name}({parameter.name}) is optional"
    yield from (f"python Options.{key}" for key in tritongen.Options.__annotations__)
    for owner in (tritongen.Results, tritongen.Endpoint):
        yield from (
            f"python {owner.__name__}.{key}"
            for key, attribute in vars(owner).items()
            if isinstance(attribute, property)
        )


def command_line():
    for name, command in typer.main.get_command(make_app()).commands.items():
        hints = typing.get_type_hints(command.callback.__wrapped__)
        for parameter in command.params:
            for flag in [*parameter.opts, *parameter.secondary_opts]:
                yield f"command {name} {flag}"
                yield from (f"command {name} {flag} {choice}" for choice in words(hints[parameter.name]))


def keys(kind, annotation, seen):
    """Each class's fields once, with the words that they allow."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel) and annotation not in seen:
        seen.add(annotation)
        annotation.model_rebuild()
        for name, field in annotation.model_fields.items():
            if not any(name in getattr(base, "model_fields", ()) and base in seen for base in annotation.__bases__):
                yield f"{kind} {annotation.__name__}.{field.alias or name}"
                yield from (f"{kind} {annotation.__name__}.{name} = {word}" for word in words(field.annotation))
            yield from keys(kind, field.annotation, seen)
    for inner in typing.get_args(annotation):
        yield from keys(kind, inner, seen)


def words(annotation):
    inner = typing.get_args(annotation)
    return (
        inner
        if typing.get_origin(annotation) is typing.Literal
        else [word for argument in inner for word in words(argument)]
    )


def current():
    fields = [*keys("spec", Spec, set()), *keys("record", ModelRecord | tritongen.Results, set())]
    codes = [*(f"rule {code}" for code in RULES), *(f"finding {code}" for code in CODES)]
    return {*python_names(), *command_line(), *fields, *codes}


def released():
    return set(SNAPSHOT.read_text().splitlines())


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(released() | current())))
