"""The command line: the only layer that prints and exits. It imports the rest only once a command runs."""

from tritongen.cli.entry import main

__all__ = ["main"]
