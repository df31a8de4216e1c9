"""Functions that the user names: sample generators and metrics. They run with the user's own rights."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tritongen.data.samples import split_function
from tritongen.errors import BadInput


def load_function(reference: str | Path) -> Callable[..., Any]:
    """Load `FILE.py:function`, or else `module:function` from an installed module."""
    file, name = split_function(Path(reference))
    try:
        spec = importlib.util.spec_from_file_location(f"tritongen_user_{file.stem}", file) if file.is_file() else None
        if spec and spec.loader:
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            sys.path.append(str(file.parent))  # For the modules beside it.
            spec.loader.exec_module(module)
        else:
            module = importlib.import_module(str(reference).rpartition(":")[0])
        function: Callable[..., Any] = getattr(module, name or "")
    except Exception as error:
        message = f"It cannot be imported: {type(error).__name__}: {error}."
        raise BadInput("function-invalid", reference, message, "Write FILE.py:function or module:function.") from error
    return function
