"""Reads the files that Triton writes with `--trace-config level=TENSORS`, as a stream of requests.

They look like JSON, but no JSON parser reads them all: Triton escapes no strings, writes 8-bit integers as raw bytes,
leaves a bare comma for a request without records, and closes the list only when it stops. So a file is cut into records
wherever one begins, and each record must then have the exact form that Triton gives it.
"""

import gzip
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tritongen.data.arrays import Array, numpy_type
from tritongen.datatypes import DATATYPES, FLOATS
from tritongen.errors import BadInput

MAX_RECORD_BYTES = 1 << 30
_BLOCK_BYTES = 1 << 20
_LONGEST_HEAD = 64
_HEAD = re.compile(rb'\{"id":(\d{1,20}),"(model_name|timestamps|activity)":')
_LIST_START = re.compile(rb"\W{0,8}\[[\s,]*\{")
_SIGN = re.compile(rb'"activity"\s*:\s*"TENSOR_|"timestamps"\s*:\s*\[\s*\{\s*"n|"id":\d+,"model_name":"')
_BODIES = {
    b"model_name": re.compile(rb'"(.*?)","model_version":(-?\d+)(?:,"request_id":".*")?(?:,"parent_id":\d+)?\}', re.S),
    b"timestamps": re.compile(rb'\[\{"name":".*","ns":\d+\}\]\}', re.S),
    b"activity": re.compile(
        rb'"(\w+)","tensor":\{"name":"(.*?)","data":"(.*)","shape":"((?:\d+(?:,\d+)*)?)","dtype":"(\w+)"\}\}', re.S
    ),
}


class TracedTensor(NamedTuple):
    datatype: str
    shape: tuple[int, ...]
    """The shape with the batch axis, and after the config's `reshape`."""
    text: bytes

    @property
    def has_values(self) -> bool:
        """Does the trace hold the values? Triton writes none for FP16 and BF16."""
        return bool(self.text) or not math.prod(self.shape)

    def array(self) -> Array:
        """Parse the values. Raise ValueError, with the reason, if the text does not give them back."""
        count = math.prod(self.shape)
        if self.datatype not in DATATYPES:
            raise ValueError(f"its type {self.datatype} is not known")
        if not self.has_values:
            raise ValueError(f"Triton wrote no values for this {self.datatype} tensor")
        values = self._values(count) if count else np.empty(0, numpy_type(self.datatype))
        if values.size != count:
            cause = ", since a string holds what separates them" if self.datatype == "BYTES" else ""
            raise ValueError(f"its shape {list(self.shape)} needs {count} values, and it has {values.size}{cause}")
        return values.reshape(self.shape)

    def _values(self, count: int) -> Array:
        text, dtype = self.text, numpy_type(self.datatype)
        if self.datatype == "BYTES":
            quote = b'\\"' if text.startswith(b"\\") else b'"'  # Triton releases before 22.08 wrote no backslash.
            inner = text[len(quote) : -len(quote)]
            items = inner.split(quote + b"," + quote) if count > 1 else [inner]
            return np.array([_text(item) for item in items], object)
        if self.datatype in ("UINT8", "INT8"):
            if len(text) % 2 == 0 or text[1::2].strip(b","):
                raise ValueError("its bytes are not as Triton wrote them")
            return np.frombuffer(text[::2], dtype).copy()
        try:
            return np.fromiter(map(float if self.datatype in FLOATS else int, text.split(b",")), dtype)
        except (ValueError, OverflowError):
            raise ValueError(f"it holds a value that is not {self.datatype}") from None


@dataclass
class TracedRequest:
    id: int
    model: str | None = None
    """The model's name, which Triton writes only if it traces TIMESTAMPS too."""
    version: int = 1
    inputs: dict[str, TracedTensor] = field(default_factory=dict)
    responses: list[dict[str, TracedTensor]] = field(default_factory=list)
    is_cut: bool = False
    """Is it the last of a file that is still open, or was cut short?"""

    @property
    def outputs(self) -> set[str]:
        return {name for response in self.responses for name in response}

    @property
    def has_input_values(self) -> bool:
        return bool(self.inputs) and all(tensor.has_values for tensor in self.inputs.values())


def is_trace(path: Path) -> bool:
    """Is the file a trace?

    Its content decides, since rotated files end in a number. A trace that was reformatted counts, and is refused later.
    """
    with suppress(OSError, EOFError, zlib.error), _open(path) as file:
        start = file.read(1 << 16)
        return bool(_LIST_START.match(start) and _SIGN.search(start))
    return False


def traced_requests(path: Path) -> Iterator[TracedRequest]:
    """Yield a trace's requests. The records of one request stand together, as do those of each step of an ensemble."""
    request = TracedRequest(0)
    for offset, piece, is_last in _pieces(path):
        is_closed = is_last and piece.rstrip().endswith(b"]")
        head = _HEAD.match(piece)
        content = (piece.rstrip()[:-1] if is_closed else piece).rstrip(b",")
        body = head and _BODIES[head[2]].fullmatch(content, head.end())
        if not (body if offset else content == b"[") and not (is_last and head):
            raise _damaged(path, offset)
        if head and int(head[1]) != request.id:
            if request.id:
                yield request
            request = TracedRequest(int(head[1]))
        if head and body:
            _add(request, head[2], body)
        request.is_cut = is_last and not (is_closed and (body or not offset))
    if request.id:
        yield request


def _add(request: TracedRequest, kind: bytes, body: re.Match[bytes]) -> None:
    if kind == b"model_name":
        request.model, request.version = body[1].decode(errors="replace"), int(body[2])
    elif kind == b"activity":
        name, shape = body[2].decode(errors="replace"), tuple(map(int, body[4].split(b","))) if body[4] else ()
        tensor = TracedTensor(body[5].decode(), shape, body[3])
        if body[1] == b"TENSOR_QUEUE_INPUT":
            request.inputs[name] = tensor
        elif body[1] == b"TENSOR_BACKEND_OUTPUT":
            # Nothing marks the end of a decoupled model's response, but none has an output twice.
            if not request.responses or name in request.responses[-1]:
                request.responses.append({})
            request.responses[-1][name] = tensor


def _pieces(path: Path) -> Iterator[tuple[int, bytes, bool]]:
    """Yield what precedes the first record, and then each record: its offset, its bytes, and whether it is the last."""
    pending = bytearray()
    offset = 0
    try:
        with _open(path) as file:
            while block := file.read(_BLOCK_BYTES):
                searched = max(1, len(pending) - _LONGEST_HEAD)
                start = 0
                pending += block
                for end in [head.start() for head in _HEAD.finditer(pending, searched)]:
                    yield offset + start, bytes(pending[start:end]), False
                    start = end
                del pending[:start]
                offset += start
                if len(pending) > (MAX_RECORD_BYTES if offset else _BLOCK_BYTES):
                    raise _damaged(path, offset)
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput("data-invalid", path, f"It cannot be read: {error}.", "Copy the trace file again.") from error
    yield offset, bytes(pending), True


def _open(path: Path) -> BufferedIOBase:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _damaged(path: Path, offset: int) -> BadInput:
    message = f"From byte {offset}, this is not a trace as Triton writes it. It was reformatted, joined or damaged."
    return BadInput("data-invalid", path, message, "Give the file as Triton wrote it, or a folder of such files.")


def _text(item: bytes) -> str | bytes:
    """Decode UTF-8. Anything else, such as an encoded image, stays bytes."""
    with suppress(UnicodeDecodeError):
        return item.decode()
    return item
