"""Installs model folders atomically, and never touches one that tritongen did not write."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.text_format import ParseError

from tritongen import pbtxt
from tritongen.errors import BadInput
from tritongen.files.atomic import copy_file, exchange, write_file
from tritongen.files.digests import file_digest
from tritongen.files.text import read_text
from tritongen.findings import Finding
from tritongen.records.model import MODEL_RECORD, ModelRecord
from tritongen.repository.config import model_config, render
from tritongen.repository.contents import Contents

CONFIG = "config.pbtxt"
MAX_CONFIG_BYTES = 4 << 20


def read_record(folder: Path) -> ModelRecord | None:
    return ModelRecord.load(folder / MODEL_RECORD) if (folder / MODEL_RECORD).is_file() else None


def read_records(folder: Path) -> dict[int, ModelRecord]:
    """Return the folder's own record and those that its version folders keep, by version."""
    highest = read_record(folder)
    if highest is None:
        return {}
    kept = {}
    for path in folder.iterdir():
        if not path.name.isdecimal() or path.name == str(highest.version):
            continue
        with suppress(BadInput):  # Building that version again replaces a damaged record.
            if (record := read_record(path)) and str(record.version) == path.name:
                kept[record.version] = record
    return kept | {highest.version: highest}


def read_config(path: Path) -> pbtxt.Config:
    """Return the config as written, or an empty one if it is absent or does not parse, which Triton reports."""
    with suppress(BadInput, OSError, ValueError, ParseError, RecursionError):
        return pbtxt.parse(read_text(path, "a config", MAX_CONFIG_BYTES), allow_unknown=True)
    return pbtxt.schema.ModelConfig()


def check_writable(repository: Path, name: str) -> None:
    blocker = next((path for path in [repository, *repository.parents] if path.exists() and not path.is_dir()), None)
    if blocker:
        raise BadInput("output-invalid", blocker, "This is a file, not a folder.", "Choose another -o.")
    folder = repository / name
    is_ours = folder.is_dir() and ((folder / MODEL_RECORD).is_file() or not any(folder.iterdir()))
    if folder.is_symlink() or (folder.exists() and not is_ours):
        message = "This exists, and tritongen did not write it, so it will not be replaced."
        raise BadInput("folder-not-ours", folder, message, "Choose another --name or -o, or move it away.")


def altered_files(folder: Path, record: ModelRecord) -> list[str]:
    files = record.files.items()
    return [name for name, digest in files if not (folder / name).is_file() or file_digest(folder / name) != digest]


def with_digests(record: ModelRecord, contents: Contents) -> tuple[ModelRecord, Contents]:
    """Add the config to the contents, and list the files of this version and the shared ones in the record."""
    contents = _with_config(record, contents)
    return _listing(record, contents), contents


def _with_config(record: ModelRecord, contents: Contents) -> Contents:
    """Add the rendered config.

    A model that was taken over keeps its own file and comments, while those say the same.
    """
    config = model_config(record)
    if record.is_taken_over:
        original = contents.get(CONFIG)
        is_unchanged = read_config(original) == config if isinstance(original, Path) else not config.ListFields()
        if is_unchanged:
            return contents
    return contents | {CONFIG: render(config, record.interface.batching).encode()}


def _listing(record: ModelRecord, contents: Contents) -> ModelRecord:
    others = tuple(f"{version}/" for version in record.versions if version != record.version)
    files = {name: _digest(contents[name]) for name in sorted(contents) if not name.startswith(others)}
    return record.updated(files=files)


@dataclass(frozen=True)
class Store:
    """A repository that this process has locked."""

    root: Path
    staging: Path

    def install(self, record: ModelRecord, contents: Contents) -> tuple[ModelRecord, list[Finding]]:
        """Write one version. Those that were built with it stay, and get its tuning, since they share its config."""
        folder = self.root / record.name
        records = [record]
        existing = read_records(folder) if record.versions else {}
        for version, other in existing.items():
            if version != record.version and version in record.versions:
                records.append(other.updated(tuned=record.tuned))
                contents = contents | {name: folder / name for name in other.files if name.startswith(f"{version}/")}
        return self.install_versions(records, contents)

    def install_versions(self, records: Sequence[ModelRecord], contents: Contents) -> tuple[ModelRecord, list[Finding]]:
        """Write several versions of one model at once, and return the record of the highest."""
        *older, highest = sorted(records, key=lambda record: record.version)
        check_writable(self.root, highest.name)
        folder = self.root / highest.name
        previous, before = read_record(folder), read_records(folder)
        highest, contents = with_digests(highest, contents)
        written = {record.version: _listing(record, contents) for record in older} | {highest.version: highest}
        replaced = set(written)
        if previous and previous.is_taken_over and highest.is_taken_over:
            # Such a model has exactly the versions of its spec, so those of its last build do not stay.
            replaced.update(previous.versions)
        earlier = [record for version, record in before.items() if version in replaced or record is previous]
        altered = [name for record in earlier for name in altered_files(folder, record)]
        if previous == highest and not altered and all(before.get(version) == written[version] for version in written):
            return highest, []
        staged = self.staging / "new" / highest.name
        record_files: Contents = {
            MODEL_RECORD if record is highest else f"{version}/{MODEL_RECORD}": record.to_json().encode()
            for version, record in written.items()
        }
        for name, content in (contents | record_files).items():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                (staged / name).write_bytes(content)
            else:
                copy_file(content, staged / name)
                if highest.is_taken_over and os.access(content, os.X_OK):  # Such as a Python model's own stub.
                    (staged / name).chmod((staged / name).stat().st_mode | 0o111)
        findings = _carry_over(folder, staged, previous, earlier, replaced) if previous else []
        if previous and previous.version not in replaced and (staged / str(previous.version)).is_dir():
            # The version stays, and may still be served, so validation has to know its source.
            write_file(staged / str(previous.version) / MODEL_RECORD, previous.to_json())
        flush(staged)
        self.swap(staged, folder)
        return highest, findings

    def swap(self, staged: Path, folder: Path) -> None:
        if not folder.exists():
            staged.rename(folder)
        elif not exchange(staged, folder):
            aside = self.staging / "old" / folder.name
            aside.parent.mkdir(exist_ok=True)
            folder.rename(aside)
            staged.rename(folder)

    def tidy(self) -> None:
        """Remove the staging folder. If a two-step swap was killed halfway, first put the old folder back."""
        for aside in (self.staging / "old").glob("*"):
            if not (self.root / aside.name).exists():
                aside.rename(self.root / aside.name)
        shutil.rmtree(self.staging, ignore_errors=True)


@contextmanager
def locked(repository: Path) -> Iterator[Store]:
    """Lock the repository's folder. Staging is beside it if possible, since Triton takes folders inside for models."""
    is_new = not repository.exists()
    repository.mkdir(parents=True, exist_ok=True)
    root = repository.resolve()
    store = Store(root, (root.parent if can_stage_beside(root) else root) / f".{root.name}.staging")
    descriptor = os.open(root, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        root.mkdir(exist_ok=True)
        store.tidy()
        yield store
    finally:
        store.tidy()
        if is_new:
            with suppress(OSError):
                root.rmdir()  # Only if nothing was installed.
        os.close(descriptor)


def can_stage_beside(root: Path) -> bool:
    """Return whether a folder that lies beside the repository can be renamed into it."""
    return not root.exists() or (os.access(root.resolve().parent, os.W_OK) and not _is_mount(root.resolve()))


def _is_mount(path: Path) -> bool:
    """Return whether the path is a mount point. `Path.is_mount` misses bind mounts, which also block a rename."""
    with suppress(OSError):
        points = {line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()}
        return str(path).replace(" ", "\\040") in points
    return path.is_mount()


def _digest(content: Path | bytes) -> str:
    return hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else file_digest(content)


def _carry_over(
    folder: Path, staged: Path, previous: ModelRecord, earlier: Sequence[ModelRecord], replaced: set[int]
) -> list[Finding]:
    """Keep other versions and the user's own files. Set an edited file aside, where Triton does not read it."""
    findings = []
    records = {MODEL_RECORD, *(f"{version}/{MODEL_RECORD}" for version in replaced)}
    written = {
        name: digest for old in earlier for name, digest in old.files.items() if name.startswith(f"{old.version}/")
    }
    written |= previous.files
    for path in sorted(path for path in folder.rglob("*") if path.is_symlink() or path.is_file()):
        name = path.relative_to(folder).as_posix()
        if name in records:
            continue
        version, target = name.partition("/")[0], staged / name
        is_superseded = name in written and not (version.isdecimal() and int(version) not in replaced)
        if is_superseded or target.exists() or any(parent.is_file() for parent in target.parents):
            digest = _digest(path if path.is_file() else os.fsencode(path.readlink()))
            if digest == written.get(name) or (target.is_file() and file_digest(target) == digest):
                continue
            target = staged / f"{name.replace('/', '_')[-200:]}.edited-{digest[:8]}"
            message = f"{name} was changed by hand, and is now kept as {target.name}."
            remedy = "Put the change in the spec or in the file's source, so that every build has it."
            findings.append(Finding("edit-set-aside", "warning", previous.name, message, remedy))
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(path, target, follow_symlinks=False)
        except OSError:
            shutil.copy2(path, target, follow_symlinks=False)
    return findings


def flush(folder: Path) -> None:
    """Sync the folder to disk, so that a power cut cannot leave the new names with no content."""
    for path in [*folder.rglob("*"), folder]:
        if not path.is_symlink():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
