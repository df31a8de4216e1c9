"""The page of every command and flag, from the command line itself."""

from typing import Any

import typer

from generators.markdown import page, table
from tritongen.cli.app import make_app
from tritongen.options import flags

INTRODUCTION = """\
# The command line

`tritongen COMMAND --help` prints the same options, and `tritongen --version` the version. The last column is the
keyword of the command's [Python function](programs.md#python), where `bench.max_seconds` stands for
`bench={"max_seconds": ...}`. Most keywords are also keys of the [spec](spec.md), and an option wins over the spec."""
NOT_IN_PYTHON = {"format", "verbose"}


def commands_page() -> str:
    commands = typer.main.get_command(make_app()).commands
    overview = [(f"[`{name}`](#{name})", command.help) for name, command in commands.items()]
    parts = [INTRODUCTION, table(["Command", "Does"], overview)]
    for name, command in commands.items():
        context = command.make_context(name, [], resilient_parsing=True)
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        options = sorted((one for one in command.params if one not in arguments), key=_long_flag)
        usage = " ".join(["tritongen", name, *map(_placeholder, arguments), "[OPTIONS]"])
        rows = [(f"`{_placeholder(argument)}`", argument.help, f"`{argument.name}`") for argument in arguments]
        for option in options:
            spelling, meaning = option.get_help_record(context)
            rows.append((f"`{spelling}`", " ".join(meaning.split()), _keyword(name, option)))
        parts += [f"## {name}", f"`{usage}`", command.help, table(["Argument or option", "Meaning", "Python"], rows)]
    return page(parts)


def _long_flag(option: Any) -> str:
    return max(option.opts, key=len)


def _placeholder(argument: Any) -> str:
    return argument.metavar or argument.name.upper()


def _keyword(command: str, option: Any) -> str:
    """Return the option's Python keyword. For a shared option inside a group, the key follows after a dot."""
    if option.name in NOT_IN_PYTHON:
        return ""
    for keyword, flag in flags():
        if flag.key and command in flag.commands.split() and flag.name.partition("/")[0] in option.opts:
            return f"`{keyword}.{flag.key}`"
    return f"`{option.name}`"
