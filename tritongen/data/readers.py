"""Sample files, read as a stream of chunks: one array for each name, samples along axis 0. Never pickle."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tritongen.data.arrays import Feed
from tritongen.errors import BadInput
from tritongen.files.text import require_file
from tritongen.records.interface import Tensor


def read_chunks(path: Path, inputs: Sequence[Tensor]) -> Iterator[Feed]:
    require_file(path, "a sample file")
    try:
        loaded = np.load(path, allow_pickle=False)
        yield {inputs[0].name: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        message = f"It cannot be read as NumPy arrays: {error}"
        remedy = "Save one array for each input with numpy.savez; strings as dtype str, not object."
        raise BadInput("data-invalid", path, message, remedy) from error
