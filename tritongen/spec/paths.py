"""Paths in a spec are relative to the spec; those on the command line, to the working directory."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, ValidationInfo


def located(path: Path, info: ValidationInfo) -> Path:
    joined = Path((info.context or {}).get("folder", "")) / os.path.expanduser(path)
    short = Path(os.path.normpath(joined))
    return short if short.resolve() == joined.resolve() else joined


File = Annotated[Path, AfterValidator(located)]
