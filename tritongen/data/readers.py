"""Sample files, read as a stream of chunks: one array for each name, samples along axis 0. Never pickle."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from tritongen.data.arrays import Array, Feed
from tritongen.data.images import IMAGE_SUFFIXES, read_image
from tritongen.data.json_samples import read_json_samples
from tritongen.data.samples import SEQUENCE_ID, Samples, TextPreprocess
from tritongen.data.texts import read_texts
from tritongen.data.trace_format import is_trace
from tritongen.data.traces import read_traces
from tritongen.data.user_code import load_function
from tritongen.errors import BadInput
from tritongen.files.text import require_file
from tritongen.parallel import in_order
from tritongen.records.interface import Tensor

LABEL_ARRAYS = ("labels", "label", "targets", "target", "y")
_SIDE_ARRAYS = (*LABEL_ARRAYS, SEQUENCE_ID)
MAX_PIECE_BYTES = 4 << 30
_CHUNK_BYTES = 16 << 20


class Chunk(NamedTuple):
    arrays: Feed
    file: Path
    is_item: bool = False
    """Whether it is one of many in a folder or a stream. If so, it may be one sample without the sample axis."""
    label: object = None


def read_chunks(samples: Samples, inputs: Sequence[Tensor]) -> Iterator[Chunk]:
    path = samples.file
    files = _visible_files(path) if path.is_dir() else [path] * path.is_file()
    if samples.is_code:
        yield from _generated(samples, inputs)
    elif traces := _trace_files(files):
        yield from (Chunk(feed, file) for file, feed in read_traces(path, traces, inputs, samples.function))
    elif samples.function:
        message = f"':{samples.function}' names a function of a Python file or a model in a trace, and this is neither."
        raise BadInput("data-invalid", path, message, "Give the path alone.")
    elif samples.is_text:
        yield from (Chunk(feed, path, True, label) for feed, label in read_texts(samples, inputs))
    elif path.is_dir():
        yield from _folder(samples, files, inputs)
    else:
        yield from _file(path, inputs, is_item=False)


def estimate_count(samples: Samples, inputs: Sequence[Tensor]) -> int | None:
    """From an array's header, or the number of files in a folder. A folder's files may hold more than one each."""
    path, first = samples.file, inputs[0]
    if path.is_dir():
        if not (path / f"{first.name}.npy").is_file():
            return sum(file.suffix.lower() in (*IMAGE_SUFFIXES, ".npy", ".npz") for file in path.rglob("*")) or None
        path /= f"{first.name}.npy"
    with suppress(OSError, ValueError, KeyError, IndexError, zipfile.BadZipFile), ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(path)) if zipfile.is_zipfile(path) else None
        shape = _header(stack.enter_context(archive.open(f"{first.name}.npy") if archive else path.open("rb")))[0]
        return shape[0] // (max(first.shape[0], 1) if len(shape) == len(first.shape) else 1)
    return None


def _file(path: Path, inputs: Sequence[Tensor], *, is_item: bool) -> Iterator[Chunk]:
    require_file(path, "a sample file")
    if path.suffix.lower() == ".json":
        yield from (Chunk(arrays, path, True) for arrays in read_json_samples(path, inputs))
        return
    with ExitStack() as stack:
        if not zipfile.is_zipfile(path):
            streams: dict[str, IO[bytes]] = {_only(inputs, path): stack.enter_context(path.open("rb"))}
        else:
            archive = stack.enter_context(zipfile.ZipFile(path))
            streams = {
                name.removesuffix(".npy"): stack.enter_context(archive.open(name)) for name in archive.namelist()
            }
            if list(streams) == ["arr_0"]:
                streams = {_only(inputs, path): streams["arr_0"]}
        yield from (Chunk(arrays, path, is_item) for arrays in _arrays(path, streams, inputs, whole=is_item))


def _arrays(path: Path, streams: Mapping[str, IO[bytes]], inputs: Sequence[Tensor], *, whole: bool) -> Iterator[Feed]:
    """A few megabytes of rows at a time, from arrays in NumPy's format."""
    wanted = {tensor.name for tensor in inputs}
    if wanted <= streams.keys():  # Otherwise all are read, so that the error can list them.
        streams = {name: stream for name, stream in streams.items() if name in wanted or name in _SIDE_ARRAYS}
    try:
        headers = {name: _header(stream) for name, stream in streams.items()}
        lengths = {shape[0] for shape, *_ in headers.values() if shape}
        if whole or len(lengths) != 1 or 0 in lengths or any(by_column for _, by_column, _ in headers.values()):
            yield {name: _read(streams[name], *header) for name, header in headers.items()}
            return
        scalars = {name: _read(streams[name], *header) for name, header in headers.items() if not header[0]}
        row_bytes = sum(math.prod(shape[1:]) * dtype.itemsize for shape, _, dtype in headers.values())
        group = math.lcm(*(max(tensor.shape[0], 1) for tensor in inputs if tensor.shape))
        step, (total,) = max(1, _CHUNK_BYTES // max(row_bytes, 1) // group) * group, lengths
        for start in range(0, total, step):
            rows = min(step, total - start)
            yield scalars | {n: _read(streams[n], (rows, *s[1:]), False, d) for n, (s, _, d) in headers.items() if s}
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        remedy = "Save one array for each input with numpy.savez; strings as dtype str, not object."
        raise BadInput("data-invalid", path, f"It cannot be read as NumPy arrays: {error}.", remedy) from error


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    formats = np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(stream) == (1, 0) else formats.read_array_header_2_0
    shape, by_column, dtype = read(stream)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded")
    return shape, by_column, dtype


def _read(stream: IO[bytes], shape: tuple[int, ...], by_column: bool, dtype: np.dtype[np.generic]) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if not 0 <= size <= MAX_PIECE_BYTES:
        raise ValueError(f"an array of shape {list(shape)} must be read whole, and is over {MAX_PIECE_BYTES >> 30} GiB")
    content = bytearray()
    while len(content) < size:  # Read in steps, so that a false size in the header allocates nothing.
        if not (more := stream.read(min(size - len(content), _CHUNK_BYTES))):
            raise ValueError("it is truncated")
        content += more
    return np.frombuffer(content, dtype).reshape(shape, order="F" if by_column else "C")


def _visible_files(root: Path) -> list[Path]:
    visible = (
        p
        for p in root.rglob("*")
        if p.is_file() and not any(s[0] == "." or s == "__MACOSX" for s in p.relative_to(root).parts)
    )
    return sorted(visible, key=lambda path: _natural(str(path.relative_to(root))))


def trace_files(path: Path) -> list[Path]:
    """Return the trace files at a path. Empty if it holds something else."""
    return _trace_files(_visible_files(path) if path.is_dir() else [path] * path.is_file())


def _trace_files(files: Sequence[Path]) -> list[Path]:
    """A folder of traces may hold nothing else but traces without requests, so that none goes unread."""
    traces = [file for file in files if file.suffix.lower() not in (*IMAGE_SUFFIXES, ".npy", ".npz") and is_trace(file)]
    for other in sorted(set(files) - set(traces)) if traces else ():
        if other.stat().st_size > 1 << 16 or other.read_bytes().strip(b"[,] \r\n"):
            message = "It lies among Triton's trace files, and is not one."
            raise BadInput("data-invalid", other, message, "Move it out of the folder, or unpack it.")
    return traces


def _folder(samples: Samples, files: Sequence[Path], inputs: Sequence[Tensor]) -> Iterator[Chunk]:
    root = samples.file
    images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    arrays = [path for path in files if path.suffix.lower() in (".npy", ".npz")]
    by_input = {tensor.name: root / f"{tensor.name}.npy" for tensor in inputs}
    if images and not arrays:
        name = _only(inputs, root)
        steps = None if isinstance(samples.preprocess, TextPreprocess) else samples.preprocess
        decoded = in_order(lambda path: read_image(path, steps, inputs[0]), images)
        for path, image in zip(images, decoded, strict=True):
            yield Chunk({name: image}, path, True, path.parent.name if path.parent != root else None)
    elif all(path in arrays for path in by_input.values()):
        by_input |= {name: root / f"{name}.npy" for name in _SIDE_ARRAYS if root / f"{name}.npy" in arrays}
        with ExitStack() as stack:
            streams = {name: stack.enter_context(path.open("rb")) for name, path in by_input.items()}
            yield from (Chunk(arrays, root) for arrays in _arrays(root, streams, inputs, whole=False))
    else:
        for path in arrays or [path for path in files if path.suffix.lower() == ".json"]:
            yield from _file(path, inputs, is_item=True)


def _generated(samples: Samples, inputs: Sequence[Tensor]) -> Iterator[Chunk]:
    """Each item is a mapping of arrays, or one array, alone or in a pair with its labels."""
    function = load_function(samples.path)
    try:
        items: Iterable[object] = function()
        for item in items:
            values, labels = item if isinstance(item, tuple) and len(item) == 2 else (item, None)
            named = values if isinstance(values, Mapping) else {_only(inputs, samples.file): values}
            arrays = {str(name): np.asarray(array) for name, array in named.items()}
            yield Chunk(arrays | ({} if labels is None else {"labels": np.atleast_1d(labels)}), samples.file, True)
    except BadInput:
        raise
    except Exception as error:
        message = f"The generator failed: {type(error).__name__}: {error}."
        raise BadInput("data-invalid", samples.path, message, "It must yield mappings of arrays.") from error


def _only(inputs: Sequence[Tensor], path: Path) -> str:
    if len(inputs) > 1:
        message = f"Expected arrays named {[tensor.name for tensor in inputs]}, found one without a name."
        raise BadInput("data-mismatch", path, message, "Save them together with numpy.savez.")
    return inputs[0].name


def _natural(text: str) -> list[object]:
    """A sort key that puts 2.png before 10.png."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", text))]
