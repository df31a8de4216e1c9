"""The benchmark's cache on disk. Deleting any of it loses only time."""

import hashlib
import json
import os
import pickle
import shutil
from pathlib import Path

import platformdirs
from filelock import FileLock


def cache_root():
    return Path(os.environ.get("TRITONGEN_FAULTS_CACHE") or platformdirs.user_cache_dir("tritongen-faults"))


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def filled(folder, fill):
    """Returns `folder`, after calling `fill(folder)` unless an earlier call ran to its end."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            (folder / ".complete").touch()
    return folder


def stored(path, compute):
    """Returns the JSON value in `path`, which `compute()` gives the first time."""
    if not path.exists():
        write(path, json.dumps(compute()).encode())
    return json.loads(path.read_bytes())


def remembered(answer, folder):
    """Wraps `answer` so that each distinct request is computed once, and then read from `folder`."""

    def recall(feed):
        request = hashlib.sha256()
        for name, array in sorted(feed.items()):
            request.update(repr((name, array.shape, array.dtype.str)).encode() + array.tobytes())
        path = folder / request.hexdigest()[:24]
        if not path.exists():
            write(path, pickle.dumps(answer(feed)))
        return pickle.loads(path.read_bytes())

    return recall


def write(path, content):
    """Writes the file whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}")
    partial.write_bytes(content)
    partial.replace(path)
