"""Turn ONNX models into Triton model repositories, and prove them on a running Triton.

Each command is a function here. Names are imported on first use, so that `tritongen --help` stays quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tritongen.version import __version__

if TYPE_CHECKING:
    from tritongen.commands.bench import bench
    from tritongen.commands.build import build
    from tritongen.commands.bundle import bundle
    from tritongen.commands.cache import cache
    from tritongen.commands.compare import compare, report
    from tritongen.commands.doctor import doctor
    from tritongen.commands.explain import explain
    from tritongen.commands.init import init
    from tritongen.commands.lint import lint
    from tritongen.commands.matrix import matrix
    from tritongen.commands.merge import merge
    from tritongen.commands.publish import publish
    from tritongen.commands.rollback import rollback
    from tritongen.commands.run import run
    from tritongen.commands.serve import serve
    from tritongen.commands.status import status
    from tritongen.commands.tune import tune
    from tritongen.commands.upgrade import upgrade
    from tritongen.commands.validate import validate
    from tritongen.errors import BadInput, Failed, TritongenError, Unavailable
    from tritongen.findings import Finding
    from tritongen.options import Options
    from tritongen.records.results import Results
    from tritongen.server.endpoint import Endpoint

_MODULES = {
    **dict.fromkeys(["BadInput", "Failed", "TritongenError", "Unavailable"], "errors"),
    "Endpoint": "server.endpoint",
    "Finding": "findings",
    "Options": "options",
    "Results": "records.results",
    "report": "commands.compare",
}
"""The module of each public name. A name that is not here is a command, in the module of its name."""

__all__ = [
    "BadInput",
    "Endpoint",
    "Failed",
    "Finding",
    "Options",
    "Results",
    "TritongenError",
    "Unavailable",
    "__version__",
    "bench",
    "build",
    "bundle",
    "cache",
    "compare",
    "doctor",
    "explain",
    "init",
    "lint",
    "matrix",
    "merge",
    "publish",
    "report",
    "rollback",
    "run",
    "serve",
    "status",
    "tune",
    "upgrade",
    "validate",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'tritongen' has no attribute '{name}'")
    return getattr(importlib.import_module("tritongen." + _MODULES.get(name, f"commands.{name}")), name)
