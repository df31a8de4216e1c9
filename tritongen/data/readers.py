"""Reads sample files as a stream of chunks: one array for each name, samples along axis 0. It never unpickles."""

import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import numpy as np

from tritongen.data.arrays import Array, Feed
from tritongen.data.chunks import Chunk
from tritongen.data.columns import Table, read_table
from tritongen.data.images import IMAGE_SUFFIXES, read_image
from tritongen.data.json_samples import read_json_samples
from tritongen.data.label_choice import LabelChoice, choose_among, choose_labels
from tritongen.data.sample_folders import ARRAY_SUFFIXES, image_files, sample_files, visible_files
from tritongen.data.samples import SEQUENCE_ID, TEXT_SUFFIXES, Samples, TextPreprocess
from tritongen.data.tables import image_columns, table_chunks
from tritongen.data.targets import FolderLabel
from tritongen.data.texts import read_texts
from tritongen.data.trace_format import is_trace
from tritongen.data.traces import read_traces
from tritongen.data.user_code import load_function
from tritongen.errors import BadInput
from tritongen.files.text import require_file
from tritongen.parallel import in_order
from tritongen.records.checks import Preprocess
from tritongen.records.interface import Tensor

MAX_PIECE_BYTES = 4 << 30
_CHUNK_BYTES = 16 << 20


def read_chunks(samples: Samples, inputs: Sequence[Tensor], outputs: Sequence[Tensor] = ()) -> Iterator[Chunk]:
    """Yield the samples of a file, a folder, a generator or traces. `outputs` show which values can be labels."""
    path = samples.file
    files = visible_files(path)
    if samples.is_code:
        yield from _generated(samples, inputs, outputs)
    elif traces := _trace_files(files):
        yield from (Chunk(feed, file) for file, feed in read_traces(path, traces, inputs, samples.function))
    elif samples.function:
        message = f"':{samples.function}' names a function of a Python file or a model in a trace, and this is neither."
        raise BadInput("data-invalid", path, message, "Give the path alone.")
    elif path.is_dir():
        yield from _folder(samples, files, inputs, outputs)
    else:
        yield from _file(path, samples.preprocess, inputs, outputs, is_item=False)


def estimate_count(samples: Samples, inputs: Sequence[Tensor]) -> int | None:
    """Estimate the number of samples from an array's header, or else from the number of files in a folder."""
    path, first = samples.file, inputs[0]
    if path.is_dir():
        if not (path / f"{first.name}.npy").is_file():
            suffixes = (*IMAGE_SUFFIXES, *ARRAY_SUFFIXES)
            return sum(file.suffix.lower() in suffixes for file in visible_files(path)) or None
        path /= f"{first.name}.npy"
    with suppress(OSError, ValueError, KeyError, IndexError, zipfile.BadZipFile), ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(path)) if zipfile.is_zipfile(path) else None
        shape = _header(stack.enter_context(archive.open(f"{first.name}.npy") if archive else path.open("rb")))[0]
        return _count(shape, first)
    return None


def _file(
    path: Path, steps: Preprocess | None, inputs: Sequence[Tensor], outputs: Sequence[Tensor], *, is_item: bool
) -> Iterator[Chunk]:
    require_file(path, "a sample file")
    if path.suffix.lower() in TEXT_SUFFIXES:
        yield from _texts_or_table(path, steps, inputs, outputs)
    elif path.suffix.lower() != ".json":
        yield from _numpy_file(path, inputs, outputs, is_item=is_item)
    elif isinstance(content := read_json_samples(path, inputs), Table):
        yield from table_chunks(path, content, inputs, outputs, steps)
    else:
        yield from (_item(arrays, path, inputs, outputs) for arrays in content)


def _texts_or_table(
    path: Path, steps: Preprocess | None, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Iterator[Chunk]:
    takes_texts = isinstance(steps, TextPreprocess) or all(tensor.datatype == "BYTES" for tensor in inputs)
    if path.suffix.lower() == ".parquet" or not takes_texts:
        table = read_table(path, [tensor.name for tensor in inputs])
        if image_columns(table) or not takes_texts:
            return table_chunks(path, table, inputs, outputs, steps)
    return read_texts(path, steps, inputs, outputs)


def _numpy_file(path: Path, inputs: Sequence[Tensor], outputs: Sequence[Tensor], *, is_item: bool) -> Iterator[Chunk]:
    with ExitStack() as stack:
        if not zipfile.is_zipfile(path):
            streams: dict[str, IO[bytes]] = {_only(inputs, path): stack.enter_context(path.open("rb"))}
        else:
            archive = stack.enter_context(zipfile.ZipFile(path))
            streams = {
                name.removesuffix(".npy"): stack.enter_context(archive.open(name)) for name in archive.namelist()
            }
            if "arr_0" in streams and all(tensor.name not in streams for tensor in inputs):
                streams[_only(inputs, path)] = streams.pop("arr_0")
        yield from _arrays(path, streams, inputs, outputs, is_item=is_item)


def _item(arrays: Feed, file: Path, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Chunk:
    spare = {name: array for name, array in arrays.items() if all(name != tensor.name for tensor in inputs)}
    count = _count(arrays[inputs[0].name].shape, inputs[0]) if inputs[0].name in arrays else 1
    return Chunk(arrays, file, True, choice=choose_among(spare, count, outputs))


def _count(shape: tuple[int, ...], tensor: Tensor) -> int:
    """Return how many samples an array of this shape holds for the input."""
    if not shape or len(shape) < len(tensor.shape):
        return 1
    return shape[0] // (max(tensor.shape[0], 1) if len(shape) == len(tensor.shape) else 1)


def _choice(streams: Mapping[str, IO[bytes]], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> LabelChoice:
    """Choose the labels, and leave each stream at its start.

    An array that cannot be read is refused only if it is the labels.
    """
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(streams, ())
    for name, stream in streams.items():
        with suppress(ValueError):
            shapes[name] = _header(stream)[0]
        stream.seek(0)

    def load(name: str) -> Array:
        array = _read(streams[name], *_header(streams[name]))
        streams[name].seek(0)
        return array

    spare = {name: shape for name, shape in shapes.items() if all(name != tensor.name for tensor in inputs)}
    return choose_labels(spare, load, _count(shapes[inputs[0].name], inputs[0]), outputs)


def _arrays(
    path: Path, streams: Mapping[str, IO[bytes]], inputs: Sequence[Tensor], outputs: Sequence[Tensor], *, is_item: bool
) -> Iterator[Chunk]:
    """Yield a few megabytes of rows at a time, from arrays in NumPy's format."""
    wanted = {tensor.name for tensor in inputs}
    choice = LabelChoice()
    try:
        if wanted <= streams.keys():  # Otherwise all are read, so that the error can list them.
            choice = _choice(streams, inputs, outputs)
            streams = {name: stream for name, stream in streams.items() if name in (*wanted, choice.name, SEQUENCE_ID)}
        headers = {name: _header(stream) for name, stream in streams.items()}
        lengths = {shape[0] for shape, *_ in headers.values() if shape}
        if is_item or len(lengths) != 1 or 0 in lengths or any(by_column for _, by_column, _ in headers.values()):
            arrays = {name: _read(streams[name], *header) for name, header in headers.items()}
            yield Chunk(arrays, path, is_item, choice=choice)
            return
        scalars = {name: _read(streams[name], *header) for name, header in headers.items() if not header[0]}
        row_bytes = sum(math.prod(shape[1:]) * dtype.itemsize for shape, _, dtype in headers.values())
        group = math.lcm(*(max(tensor.shape[0], 1) for tensor in inputs if tensor.shape))
        step = max(1, _CHUNK_BYTES // max(row_bytes, 1) // group) * group
        (total,) = lengths
        for start in range(0, total, step):
            rows = min(step, total - start)
            arrays = {
                name: _read(streams[name], (rows, *shape[1:]), False, dtype)
                for name, (shape, _, dtype) in headers.items()
                if shape
            }
            yield Chunk(scalars | arrays, path, choice=choice)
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


def trace_files(path: Path) -> list[Path]:
    """Return the trace files at a path. Empty if it holds something else."""
    return _trace_files(visible_files(path))


def _trace_files(files: Sequence[Path]) -> list[Path]:
    """Return the traces among the files. Any other file beside them must be empty of requests, so none goes unread."""
    traces = [
        file for file in files if file.suffix.lower() not in (*IMAGE_SUFFIXES, *ARRAY_SUFFIXES) and is_trace(file)
    ]
    if not traces:
        return []
    for other in sorted(set(files) - set(traces)):
        if other.stat().st_size > 1 << 16 or other.read_bytes().strip(b"[,] \r\n"):
            message = "It lies among Triton's trace files, and is not one."
            raise BadInput("data-invalid", other, message, "Move it out of the folder, or unpack it.")
    return traces


def _folder(
    samples: Samples, files: Sequence[Path], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Iterator[Chunk]:
    root = samples.file
    by_name = {file.stem: file for file in files if file.parent == root and file.suffix.lower() == ".npy"}
    with ExitStack() as stack:
        if all(tensor.name in by_name for tensor in inputs):
            read = list(by_name.values())
            streams = {name: stack.enter_context(path.open("rb")) for name, path in by_name.items()}
            chunks = _arrays(root, streams, inputs, outputs, is_item=False)
        elif read := image_files(root, files):
            chunks = _images(samples, read, inputs)
        else:
            read = sample_files(files)
            chunks = (c for file in read for c in _file(file, samples.preprocess, inputs, outputs, is_item=True))
        skipped = tuple(sorted(str(file.relative_to(root)) for file in set(files) - set(read)))
        for chunk in chunks:
            yield chunk._replace(skipped=(*chunk.skipped, *skipped))
            skipped = ()


def _images(samples: Samples, files: Sequence[Path], inputs: Sequence[Tensor]) -> Iterator[Chunk]:
    root = samples.file
    name = _only(inputs, root)
    steps = None if isinstance(samples.preprocess, TextPreprocess) else samples.preprocess
    decoded = in_order(lambda path: read_image(path, steps, inputs[0], root), files)
    for path, image in zip(files, decoded, strict=True):
        folders = path.parent.relative_to(root).parts
        yield Chunk({name: image}, path, True, FolderLabel.of(folders) if folders else None)


def _generated(samples: Samples, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Iterator[Chunk]:
    """Read the user's generator. Each item is a mapping of arrays, or one array, alone or paired with its labels."""
    function = load_function(samples.path)
    try:
        items: Iterable[object] = function()
        for item in items:
            values, labels = item if isinstance(item, tuple) and len(item) == 2 else (item, None)
            named = values if isinstance(values, Mapping) else {_only(inputs, samples.file): values}
            # NumPy's own type for bytes would drop the zeros at their end.
            arrays = {str(n): np.asarray(a, object if isinstance(a, bytes) else None) for n, a in named.items()}
            if labels is not None:
                arrays["labels"] = np.atleast_1d(labels)
            yield _item(arrays, samples.file, inputs, outputs)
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
