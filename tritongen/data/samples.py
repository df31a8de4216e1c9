"""Where a model's samples are, and how to read them. Holding one imports nothing heavy."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tritongen.errors import BadInput
from tritongen.files.digests import digest_of, path_digest
from tritongen.records.checks import Metric, Preprocess
from tritongen.records.interface import Tensor
from tritongen.records.steps import Tokenization

SEQUENCE_ID = "sequence_id"
"""The array that divides the samples of a stateful model into sequences."""
TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
"""The suffixes of files that hold texts, or for a model that takes numbers, a table of those."""


class TextPreprocess(Preprocess):
    """The `preprocess` of a model that follows a `tokenize` step, which lets it read files of text."""

    tokenizer: Path
    tokenization: Tokenization
    location: str = ""
    """Where the tokenizer came from, for the record."""


@dataclass(frozen=True)
class Samples:
    path: Path
    """A file, a folder, `FILE.py:function`, or `TRACES:model`."""
    preprocess: Preprocess | None = None

    @property
    def file(self) -> Path:
        return split_function(self.path)[0]

    @property
    def function(self) -> str | None:
        """What follows the colon: a function of a Python file, or the model that is meant in traces."""
        return split_function(self.path)[1]

    @property
    def is_code(self) -> bool:
        return bool(self.function) and self.file.suffix == ".py"

    @property
    def is_text(self) -> bool:
        return self.file.suffix.lower() in TEXT_SUFFIXES and not self.file.is_dir()

    @property
    def digest(self) -> str:
        if not self.file.exists():
            raise BadInput("file-missing", self.file, "There is no such file or folder of samples.", "Check the path.")
        steps = self.preprocess.model_dump() if self.preprocess else None
        if isinstance(self.preprocess, TextPreprocess):
            steps = {"tokenizer": path_digest(self.preprocess.tokenizer), **self.preprocess.tokenization.model_dump()}
        return digest_of([path_digest(self.file), self.function, steps])


@dataclass(frozen=True)
class SampleCheck:
    samples: Samples
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...] = ()
    targets: Path | None = None
    expected: Samples | None = None
    metrics: tuple[Metric, ...] = ()
    class_names: Sequence[str] | None = None
    """None where the classes are not known, as they are not behind an ensemble's last step."""
    needs_labels: bool = True
    """False for calibration, which reads none."""


def split_function(path: Path) -> tuple[Path, str | None]:
    """Split a path into a file and the name after its colon.

    `data/loader.py:batches` and `data.loader:batches` both name a function in data/loader.py.
    """
    match = re.fullmatch(r"(.+):([^:]+)", path.name)
    if not match or path.exists():
        return path, None
    module = path.parent / (match[1] if match[1].endswith(".py") else f"{match[1].replace('.', '/')}.py")
    if not module.exists() and (path.parent / match[1]).exists():
        return path.parent / match[1], match[2]
    return (module, match[2]) if re.fullmatch(r"[A-Za-z_]\w*", match[2]) else (path, None)
