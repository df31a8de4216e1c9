"""Makes a typer command from a declaration of its own parameters and the shared options that name it."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from tritongen.errors import BadInput
from tritongen.options import Flag, Topic, flags

Handler = Callable[..., None]
"""Takes the command's name, the keywords for its Python function, and `format` and `verbose`."""


def option(usage: str, text: str, topic: Topic = Topic.FIRST, *more_names: str, **settings: Any) -> Any:
    name, _, metavar = usage.partition(" ")
    settings = {"show_default": False} | settings
    return typer.Option(name, *more_names, metavar=metavar or None, help=text, rich_help_panel=topic, **settings)


class Job(StrEnum):
    """The groups of commands in `tritongen --help`, in their order."""

    START = "Start here"
    STEPS = "One step at a time"
    SPEED = "Make it faster"
    COMPARE = "Upgrade, compare and report"
    DEPLOY = "Publish and deploy"
    FLEET = "Build on several machines"
    MACHINE = "This machine"


class GroupedApp(TyperGroup):
    """The top command, whose `--help` lists the commands by job."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for job in Job:
            rows = [
                (name.ljust(width), command.help)
                for name, command in self.commands.items()
                if getattr(command, "rich_help_panel", None) == job
            ]
            with formatter.section(str(job)):
                formatter.write_dl(rows)


class GroupedCommand(TyperCommand):
    """A command whose `--help` lists its options by topic."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                is_argument = parameter.param_type_name == "argument"
                topic = getattr(parameter, "rich_help_panel", None) or Topic.OUTPUT
                groups["Arguments" if is_argument else topic].append(record)
        for title in ("Arguments", *Topic):
            if groups[title]:
                with formatter.section(str(title)):
                    formatter.write_dl(groups[title])


def bind(declaration: Callable[..., None], handler: Handler) -> Callable[..., None]:
    """Return a function for typer that has the declared and the shared parameters, and passes them to `handler`."""
    name = declaration.__name__
    shared = {
        f"{keyword}_{flag.key}" if flag.key else keyword: (keyword, flag)
        for keyword, flag in flags()
        if name in flag.commands.split()
    }

    def command(*, format: str, verbose: bool = False, **values: Any) -> None:
        keywords: dict[str, Any] = {}
        for parameter, value in values.items():
            if value is None:
                continue
            keyword, flag = shared.get(parameter, (parameter, None))
            if flag and flag.key:
                keywords.setdefault(keyword, {})[flag.key] = value
            else:
                keywords[keyword] = _PARSERS[keyword](value) if flag and keyword in _PARSERS else value
        handler(name, keywords, format=format, verbose=verbose)

    declared = inspect.signature(declaration).parameters.values()
    parameters = [*declared, *(_parameter(parameter, flag) for parameter, (_, flag) in shared.items())]
    command.__name__, command.__doc__ = name, declaration.__doc__
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    vars(command)["__signature__"] = inspect.Signature(parameters)  # This is where typer reads the parameters.
    return command


def _parameter(name: str, flag: Flag) -> inspect.Parameter:
    annotation = Annotated[flag.type | None, option(flag.usage, flag.help, flag.topic)]  # type: ignore[name-defined]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _ranges(flag: str, texts: list[str]) -> dict[str, Any]:
    from tritongen.spec.shapes import parse_option

    try:
        return dict(map(parse_option, texts))
    except ValueError as error:
        raise BadInput("option-invalid", flag, f"{error}.", "Correct the value.") from error


def _pairs(texts: list[str]) -> dict[str, str]:
    pairs = (pair.partition("=") for text in texts for pair in text.split(","))
    return {name: value for name, _, value in pairs}


_PARSERS: dict[str, Callable[[list[str]], Any]] = {
    "shapes": partial(_ranges, "--shape"),
    "shape_values": partial(_ranges, "--shape-values"),
    "arch_precision": _pairs,
    "tensor_types": _pairs,
}
"""The parsers of the keywords that are mappings in Python, and NAME=VALUE on the command line."""
