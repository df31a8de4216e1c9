"""A script that stands for an installed `tritonserver`: the embedded one, with flags of the test's choice."""

import shlex

from tritongen.server.embedded import Runtimes, prepare


def write_server(path, *flags, before="", command=None):
    """`before` is shell code that runs first. `command` starts another server than the embedded one."""
    if command is None:
        command, variables, _ = prepare(Runtimes())
        command = ["env", *(f"{name}={value}" for name, value in variables.items()), *command]
    path.write_text(f'#!/bin/bash\n{before}\nexec {shlex.join([*command, *map(str, flags)])} "$@"\n')
    path.chmod(0o755)
    return str(path)
