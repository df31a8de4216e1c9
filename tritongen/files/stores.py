"""A folder, or a prefix in an object store, through fsspec. A file appears there whole or not at all."""

import copy
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from tritongen.errors import BadInput, TritongenError, Unavailable, Unreachable
from tritongen.files.atomic import copy_file
from tritongen.files.urls import redact

_BINARY = "application/octet-stream"
_ONE_REQUEST_BYTES = 1 << 20
_PARTIAL = ".tritongen-partial."
Listing = dict[str, tuple[int, float]]
"""The size and the time of each file."""


class Pending(NamedTuple):
    """A file whose content is at the store, and that appears once it is committed."""

    commit: Callable[[], None]
    discard: Callable[[], None]


class FileStore:
    def __init__(self, location: str) -> None:
        import fsspec

        self.is_local = "://" not in location
        self.shown = location if self.is_local else redact(location)
        if self.is_local and (scheme := re.match(r"(s3|gs|gcs|az|abfs):/*(.*)", location, re.IGNORECASE)):
            remedy = f"Write {scheme[1].lower()}://{scheme[2]}, in Python as a string. For a folder, start with ./"
            raise BadInput("option-invalid", location, "This is neither a store's URL nor a likely folder.", remedy)
        if not self.is_local and ("@" in location or "?" in location):
            message = "Credentials and queries do not go in this URL."
            raise BadInput("option-invalid", self.shown, message, "Use the AWS_* variables, or ~/.aws.")
        options: dict[str, Any] = {"use_listings_cache": False}
        if location.startswith("s3://"):
            options["config_kwargs"] = {"signature_version": "s3v4"}
            options["skip_instance_cache"] = True  # A cached one would keep an earlier endpoint and its keys.
        try:
            if self.is_local:
                filesystem, root = fsspec.filesystem("file"), os.path.abspath(location)
            else:
                filesystem, root = fsspec.url_to_fs(location, **options)
        except ImportError as error:
            remedy = "Install tritongen's `s3` extra, or fsspec's package for that store."
            raise Unavailable("storage-unsupported", self.shown, f"{error}.", remedy) from error
        except ValueError as error:
            raise BadInput(
                "option-invalid", self.shown, f"{error}.", "Give a folder, or s3://BUCKET/PREFIX."
            ) from error
        self._files: Any = filesystem
        self.root = str(root).rstrip("/")

    def beside(self, suffix: str) -> "FileStore":
        """Return the store whose root is this one's with a suffix."""
        other = copy.copy(self)
        other.root, other.shown = self.root + suffix, self.shown.rstrip("/") + suffix
        return other

    def size(self, key: str) -> int | None:
        with self._translating_errors(), suppress(FileNotFoundError):
            return int(self._files.size(f"{self.root}/{key}"))
        return None

    def names(self, key: str) -> list[str]:
        with self._translating_errors(), suppress(FileNotFoundError):
            return [
                entry.rstrip("/").rpartition("/")[2] for entry in self._files.ls(f"{self.root}/{key}", detail=False)
            ]
        return []

    def listing(self, key: str) -> Listing:
        """Return the size and the time of each file at any depth under a folder, by its relative path."""
        top = f"{self.root}/{key}".rstrip("/") + "/"
        with self._translating_errors(), suppress(FileNotFoundError, NotADirectoryError):
            entries = self._files.find(top, detail=True)
            files = {name: info for name, info in entries.items() if name.startswith(top) and not name.endswith("/")}
            return {name.removeprefix(top): (int(info["size"]), self._time(name, info)) for name, info in files.items()}
        return {}

    def _time(self, name: str, info: dict[str, Any]) -> float:
        """Return a file's modification time. Folders and S3 list it, and other stores have to be asked."""
        return float(
            info["mtime"] if self.is_local else (info.get("LastModified") or self._files.modified(name)).timestamp()
        )

    def get(self, key: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._translating_errors():
            self._files.get_file(f"{self.root}/{key}", str(target))

    def read(self, key: str) -> bytes | None:
        with self._translating_errors(), suppress(FileNotFoundError):
            return bytes(self._files.cat_file(f"{self.root}/{key}"))
        return None

    @contextmanager
    def open(self, key: str) -> Iterator[IO[bytes]]:
        with self._translating_errors(), self._files.open(f"{self.root}/{key}", "rb") as file:
            yield file

    def put(self, key: str, content: Path | bytes) -> None:
        if self.is_local:
            self.send(key, content).commit()
            return
        with self._writing():
            if isinstance(content, bytes):
                self._files.pipe_file(f"{self.root}/{key}", content)
            else:
                self._files.put_file(str(content), f"{self.root}/{key}")

    def send(self, key: str, content: Path | bytes) -> Pending:
        """Transfer a file without letting it appear. In a folder it waits in the root, as a hidden file."""
        target = f"{self.root}/{key}"
        if self.is_local:
            return _staged(Path(self.root, _PARTIAL + uuid.uuid4().hex), content, Path(target))
        if isinstance(content, bytes) or content.stat().st_size < _ONE_REQUEST_BYTES:
            return Pending(lambda: self.put(key, content), lambda: None)
        with self._writing(), content.open("rb") as source, self._files.open(target, "wb", autocommit=False) as file:
            shutil.copyfileobj(source, file, _ONE_REQUEST_BYTES)
        return Pending(self._writing()(file.commit), self._translating_errors()(file.discard))

    def copy(self, key: str, target: "FileStore", target_key: str) -> None:
        """Copy a file to another store. Within one object store, no bytes pass through this machine."""
        if self.is_local:
            target.put(target_key, Path(self.root, key))
            return
        with self._translating_errors():
            self._files.cp_file(f"{self.root}/{key}", f"{target.root}/{target_key}")

    def remove(self, key: str) -> None:
        """Remove a file, or a folder with all that it holds. fsspec's own `rm` would take the path for a glob."""
        path = f"{self.root}/{key}"
        if self.is_local and os.path.isdir(path):
            shutil.rmtree(path)
            return
        for file in [*(f"{path}/{name}" for name in self.listing(key)), path]:
            with self._translating_errors(), suppress(FileNotFoundError):
                self._files.rm_file(file)

    def remove_leftovers(self) -> None:
        """Remove what a killed writer had sent to a folder. No other writer may be at work."""
        if self.is_local:
            for path in Path(self.root).glob(f"{_PARTIAL}*"):
                path.unlink()

    def sign(self, key: str, seconds: int, *, upload: bool = False) -> str:
        """Return a URL that needs no credentials."""
        more = {"client_method": "put_object", "ContentType": _BINARY} if upload else {}
        with self._translating_errors():
            return str(self._files.sign(f"{self.root}/{key}", seconds, **more))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._translating_errors():
                yield
        except FileNotFoundError as error:
            message = f"It cannot be written: {error}."
            raise BadInput("storage-missing", self.shown, message, "Create the bucket.") from error

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (TritongenError, FileNotFoundError):
            raise
        except Exception as error:  # Each store's library has exceptions of its own.
            if self.is_local:
                raise
            message = f"{type(error).__name__}: {str(error).partition('?')[0][:300]}"
            remedy = "Check the bucket, the credentials and AWS_ENDPOINT_URL."
            raise Unreachable("storage-unreachable", self.shown, message, remedy) from None


def _staged(staged: Path, content: Path | bytes, target: Path) -> Pending:
    def commit() -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(staged, target)

    staged.parent.mkdir(parents=True, exist_ok=True)
    try:
        if isinstance(content, bytes):
            staged.write_bytes(content)
        else:
            copy_file(content, staged)
        # An executable file, such as a Python model's own stub, must stay executable.
        staged.chmod(0o755 if isinstance(content, Path) and os.access(content, os.X_OK) else 0o644)
        with staged.open("rb") as file:
            os.fsync(file.fileno())
    except BaseException:
        staged.unlink(missing_ok=True)
        raise
    return Pending(commit, lambda: staged.unlink(missing_ok=True))
