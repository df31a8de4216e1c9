"""A folder, or a prefix in an object store, through fsspec. A file appears there whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from tritongen.errors import BadInput, TritongenError, Unavailable, Unreachable
from tritongen.files.urls import redact

_BINARY = "application/octet-stream"


class FileStore:
    def __init__(self, location: str) -> None:
        import fsspec

        self.is_local = "://" not in location
        self.shown = location if self.is_local else redact(location)
        if not self.is_local and ("@" in location or "?" in location):
            message = "Credentials and queries do not go in this URL."
            raise BadInput("option-invalid", self.shown, message, "Use the AWS_* variables, or ~/.aws.")
        options: dict[str, Any] = {"use_listings_cache": False}
        if location.startswith("s3://"):
            options["config_kwargs"] = {"signature_version": "s3v4"}
            options["skip_instance_cache"] = True  # A cached one would keep an earlier endpoint and its keys.
        try:
            found = (
                (fsspec.filesystem("file"), os.path.abspath(location))
                if self.is_local
                else fsspec.url_to_fs(location, **options)
            )
        except ImportError as error:
            remedy = "Install tritongen's `s3` extra, or fsspec's package for that store."
            raise Unavailable("storage-unsupported", self.shown, f"{error}.", remedy) from error
        except ValueError as error:
            raise BadInput(
                "option-invalid", self.shown, f"{error}.", "Give a folder, or s3://BUCKET/PREFIX."
            ) from error
        self._files: Any = found[0]
        self.root = str(found[1]).rstrip("/")

    def size(self, key: str) -> int | None:
        with self._asking(), suppress(FileNotFoundError):
            return int(self._files.size(f"{self.root}/{key}"))
        return None

    def names(self, key: str) -> list[str]:
        with self._asking(), suppress(FileNotFoundError):
            return [
                entry.rstrip("/").rpartition("/")[2] for entry in self._files.ls(f"{self.root}/{key}", detail=False)
            ]
        return []

    def listing(self, key: str) -> dict[str, tuple[int, float]]:
        """The size and the time of each file at any depth under a folder, by its path inside that."""
        top = f"{self.root}/{key}/"
        with self._asking(), suppress(FileNotFoundError, NotADirectoryError):
            found = self._files.find(top, detail=True)
            files = {name: info for name, info in found.items() if name.startswith(top) and not name.endswith("/")}
            return {name.removeprefix(top): (int(info["size"]), self._time(name, info)) for name, info in files.items()}
        return {}

    def _time(self, name: str, info: dict[str, Any]) -> float:
        """Folders and S3 give it in their listings, and other stores have to be asked."""
        return float(
            info["mtime"] if self.is_local else (info.get("LastModified") or self._files.modified(name)).timestamp()
        )

    def get(self, key: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._asking():
            self._files.get_file(f"{self.root}/{key}", str(target))

    def read(self, key: str) -> bytes | None:
        with self._asking(), suppress(FileNotFoundError):
            return bytes(self._files.cat_file(f"{self.root}/{key}"))
        return None

    @contextmanager
    def open(self, key: str) -> Iterator[IO[bytes]]:
        with self._asking(), self._files.open(f"{self.root}/{key}", "rb") as file:
            yield file

    def put(self, key: str, content: Path | bytes) -> None:
        target = f"{self.root}/{key}"
        staged = f"{target}.{uuid.uuid4().hex[:8]}.partial" if self.is_local else target
        with self._asking():
            if self.is_local:
                Path(target).parent.mkdir(parents=True, exist_ok=True)
            try:
                if isinstance(content, bytes):
                    self._files.pipe_file(staged, content)
                else:
                    self._files.put_file(str(content), staged)
                if self.is_local:
                    os.chmod(staged, 0o644)
                    os.replace(staged, target)
            except FileNotFoundError as error:
                raise BadInput(
                    "storage-missing", self.shown, f"It cannot be written: {error}.", "Create the bucket."
                ) from error
            finally:
                if self.is_local:
                    Path(staged).unlink(missing_ok=True)

    def remove(self, key: str) -> None:
        with self._asking(), suppress(FileNotFoundError):
            self._files.rm(f"{self.root}/{key}", recursive=True)

    def sign(self, key: str, seconds: int, *, upload: bool = False) -> str:
        """A URL that needs no credentials."""
        more = {"client_method": "put_object", "ContentType": _BINARY} if upload else {}
        with self._asking():
            return str(self._files.sign(f"{self.root}/{key}", seconds, **more))

    @contextmanager
    def _asking(self) -> Iterator[None]:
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
