"""Decides which of a model's files may be copied by `build`, `publish` and `bundle`.

Hidden files and version-control folders stay behind, and package lists lose their credentials.
"""

import ast
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tritongen import pbtxt
from tritongen.errors import BadInput
from tritongen.findings import Finding
from tritongen.repository.contents import Contents
from tritongen.repository.credentials import masked_package_lists

_HIDDEN = re.compile(r"\..*|CVS|_darcs", re.DOTALL)
_BY_PRODUCT = re.compile(r"__pycache__|.+\.edited-.+")
"""Python's compiled code, and the edits that a rebuild has set aside."""
_PLACEHOLDERS = (".keep", ".gitkeep")
_READ_DOT_ENV = {"load_dotenv", "dotenv_values", "find_dotenv", "read_dotenv", "read_env", "decouple"}


@dataclass(frozen=True)
class Shipment:
    files: Contents
    """What may be copied. A folder that is left empty has a `.keep`, as object stores and Git need."""
    hidden: tuple[str, ...] = ()
    """The hidden files and folders that are left out."""
    masked: tuple[str, ...] = ()
    """The package lists whose credentials are masked in `files`."""

    @classmethod
    def of(cls, contents: Contents) -> "Shipment":
        """Sort out a model's files. `contents` may list a folder that stays behind in place of its files."""
        files: Contents = {}
        hidden: set[str] = set()
        emptied: set[PurePosixPath] = set()
        for name, content in contents.items():
            path = PurePosixPath(name)
            outermost = next((part for part in [*path.parents[-2::-1], path] if stays_behind(part.name)), None)
            if outermost is None or (outermost == path and _is_placeholder(path.name, content)):
                files[name] = content
                continue
            emptied.add(outermost.parent)
            if _HIDDEN.fullmatch(outermost.name):
                hidden.add(str(outermost))
        filled = {folder for name in files for folder in PurePosixPath(name).parents}
        files |= {f"{folder}/.keep": b"" for folder in sorted(emptied - filled) if folder.name}
        masked = masked_package_lists(files)
        return cls(files | masked, tuple(sorted(hidden)), tuple(sorted(masked)))

    def check_complete(self, model: str, config: pbtxt.Config) -> None:
        """Refuse a model that needs a hidden file, or the credentials in a package list."""
        if not (self.hidden or self.masked):
            return
        users = dict(self._names_in_use(config))
        for name in self.hidden:
            if user := users.get(PurePosixPath(name).name):
                message = f"{user} needs {name}, and hidden files are never copied, since they often hold secrets."
                remedy = "Move its secrets into the server's environment, and remove it. If it has none, rename it."
                raise BadInput("private-file-needed", model, message, remedy)
        for name in self.masked:
            if user := users.get(PurePosixPath(name).name):
                message = f"{user} needs {name}, and the credentials in its URLs are never copied."
                remedy = "Write them there as ${NAME}, which pip takes from the server's environment."
                raise BadInput("private-file-needed", model, message, remedy)

    def findings(self, model: str) -> Iterator[Finding]:
        if self.hidden:
            message = f"Hidden files and version-control folders are not copied: {', '.join(self.hidden)}."
            yield Finding("file-left-out", "warning", model, message, "If the model needs one, rename it.")
        if self.masked:
            message = f"The credentials in the URLs of {', '.join(self.masked)} are masked in the copy."
            remedy = "Write them there as ${NAME}, which pip takes from the environment."
            yield Finding("credentials-masked", "warning", model, message, remedy)

    def _names_in_use(self, config: pbtxt.Config) -> Iterator[tuple[str, str]]:
        """Yield each part of each path that the model may open, with what names it."""
        texts = [(text, "Its config") for text in _strings(pbtxt.to_mapping(config))]
        for name, content in self.files.items():
            path = PurePosixPath(name)
            if path.suffix == ".py" and path.name != "setup.py" and "site-packages" not in path.parts:
                texts += [(text, name) for text in _strings_in_code(content)]
            elif path.suffix == ".onnx" and isinstance(content, Path):
                texts += [(text, name) for text in _external_data(content)]
            elif path.suffix == ".so":
                texts.append((".libs", name))  # Where older wheels keep the libraries that they link to.
        for text, user in texts:
            yield from ((part, user) for part in re.split(r"[/\\]", text))
            if text.startswith(("pip ", "pip3 ")) or " pip install " in text:
                yield from ((PurePosixPath(word).name, user) for word in text.split())


def stays_behind(name: str) -> bool:
    """Return whether a file or folder of this name is never copied, so that such a folder need not be listed."""
    return bool(_HIDDEN.fullmatch(name) or _BY_PRODUCT.fullmatch(name))


def files_in(folder: Path) -> Contents:
    """List a folder for `Shipment.of`."""
    files: Contents = {}
    for parent, folders, names in os.walk(folder):
        paths = [Path(parent, name) for name in (*names, *folders)]
        files |= {
            path.relative_to(folder).as_posix(): path for path in paths if stays_behind(path.name) or path.is_file()
        }
        folders[:] = [name for name in folders if not stays_behind(name)]
    return dict(sorted(files.items()))


def check_recorded_files(folder: Path, recorded: Mapping[str, str], config: pbtxt.Config) -> None:
    """Refuse a record that lists private files, as an older tritongen's may. `publish` copies all that it lists."""
    listed: Contents = {name: folder / name for name in recorded}
    added = {name: path for name, path in files_in(folder).items() if stays_behind(PurePosixPath(name).name)}
    shipment = Shipment.of(added | listed)
    shipment.check_complete(folder.name, config)
    if private := [name for name in listed if shipment.files.get(name) != listed[name]]:
        shown = ", ".join(private[:5]) + (f" and {len(private) - 5} more" if len(private) > 5 else "")
        message = f"Its record lists files that are hidden, were set aside or hold credentials: {shown}."
        remedy = "Build it again, which leaves those out, and validate it."
        raise BadInput("private-file-recorded", folder, message, remedy)


def _is_placeholder(name: str, content: Path | bytes) -> bool:
    is_empty = not content if isinstance(content, bytes) else content.is_file() and not content.stat().st_size
    return name in _PLACEHOLDERS and is_empty


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def _strings_in_code(content: Path | bytes) -> Iterator[str]:
    """Yield its string literals, and `.env` if it uses a library that reads that file without being told its name."""
    with suppress(SyntaxError, ValueError, RecursionError):  # `lint` reports code that does not parse.
        for node in ast.walk(ast.parse(content if isinstance(content, bytes) else content.read_bytes())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value
            elif _READ_DOT_ENV & {getattr(node, field, None) for field in ("id", "attr", "name", "module")}:
                yield ".env"


def _external_data(model: Path) -> tuple[str, ...]:
    from tritongen.graph.source import open_source

    with suppress(BadInput):  # `lint` reports a model that cannot be read.
        return open_source(str(model)).external
    return ()
