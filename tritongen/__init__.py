"""Turn ONNX models into Triton model repositories, and prove them on a running Triton.

Each command is a function here. Names are imported on first use, so that `tritongen --help` stays quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tritongen.version import __version__

if TYPE_CHECKING:
    from tritongen.errors import BadInput, Failed, TritongenError, Unavailable
    from tritongen.findings import Finding
    from tritongen.records.results import Results
    from tritongen.server.endpoint import Endpoint
    from tritongen.verbs.building import build
    from tritongen.verbs.checking import lint
    from tritongen.verbs.comparing import compare, report
    from tritongen.verbs.diagnosing import doctor
    from tritongen.verbs.explaining import explain
    from tritongen.verbs.fanning import matrix
    from tritongen.verbs.measuring import bench, validate
    from tritongen.verbs.merging import merge
    from tritongen.verbs.options import Options
    from tritongen.verbs.publishing import publish
    from tritongen.verbs.running import run
    from tritongen.verbs.serving import serve
    from tritongen.verbs.starting import init
    from tritongen.verbs.tuning import tune
    from tritongen.verbs.upgrading import upgrade

_MODULES = {
    "errors": ["BadInput", "Failed", "TritongenError", "Unavailable"],
    "findings": ["Finding"],
    "records.results": ["Results"],
    "server.endpoint": ["Endpoint"],
    "verbs.building": ["build"],
    "verbs.checking": ["lint"],
    "verbs.comparing": ["compare", "report"],
    "verbs.diagnosing": ["doctor"],
    "verbs.explaining": ["explain"],
    "verbs.fanning": ["matrix"],
    "verbs.measuring": ["bench", "validate"],
    "verbs.merging": ["merge"],
    "verbs.options": ["Options"],
    "verbs.publishing": ["publish"],
    "verbs.running": ["run"],
    "verbs.serving": ["serve"],
    "verbs.starting": ["init"],
    "verbs.tuning": ["tune"],
    "verbs.upgrading": ["upgrade"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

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
    "compare",
    "doctor",
    "explain",
    "init",
    "lint",
    "matrix",
    "merge",
    "publish",
    "report",
    "run",
    "serve",
    "tune",
    "upgrade",
    "validate",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tritongen' has no attribute '{name}'")
    return getattr(importlib.import_module(f"tritongen.{_HOMES[name]}"), name)
