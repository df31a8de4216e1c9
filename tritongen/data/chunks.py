"""What every reader of samples yields."""

from pathlib import Path
from typing import NamedTuple

from tritongen.data.arrays import Feed
from tritongen.data.label_choice import LabelChoice


class Chunk(NamedTuple):
    arrays: Feed
    """Samples lie along axis 0. The labels are among them if `choice` names an array."""
    file: Path
    is_item: bool = False
    """True if the chunk is one of many in a folder or a stream. It may then be one sample without the sample axis."""
    label: object = None
    choice: LabelChoice = LabelChoice()
    skipped: tuple[str, ...] = ()
    """The files or lines that were not read."""
    columns: tuple[str, ...] = ()
    """The columns of a table that were joined into one input, in their order."""
