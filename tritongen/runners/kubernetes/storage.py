"""How a job gets to its pod and back: a volume that both mount, or an object store and signed URLs.

blobs/DIGEST holds each input once, however many jobs read it; jobs/NAME/ holds one job's order and results.
"""

import hashlib
import json
import os
import shutil
import tarfile
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from tritongen.errors import BadInput, Failed, TritongenError
from tritongen.files.stores import FileStore
from tritongen.runners.jobs import unpack
from tritongen.runners.kubernetes.manifests import STORE
from tritongen.spec.schema import Kubernetes

_PARTS = 8
_SIGNED_S = 2 * 86400
_UPLOADS: dict[tuple[str, str], threading.Lock] = defaultdict(threading.Lock)


class Storage:
    def __init__(self, settings: Kubernetes) -> None:
        if not settings.storage or not (settings.is_remote or settings.volume_claim):
            remedy = (
                "Give --storage s3://BUCKET/PREFIX, or --storage FOLDER with the --volume-claim that is mounted there."
            )
            raise BadInput(
                "option-invalid", "--storage", "Pods need a place to fetch models from and leave plans.", remedy
            )
        self._store = FileStore(settings.storage)
        self._is_remote = settings.is_remote
        if not self._is_remote and not Path(settings.storage).is_dir():
            message = f"There is no folder {settings.storage}."
            raise BadInput("option-invalid", "--storage", message, "Mount the volume there first.")

    def send(self, name: str, files: Mapping[str, Path], digests: Mapping[str, str]) -> tuple[str, str]:
        """Upload the job's files and its order, which lists them.

        Return the order's location for the pod, and its digest.
        """
        for inside, path in files.items():
            blob = f"blobs/{digests[inside]}"
            with _UPLOADS.setdefault((self._store.shown, blob), threading.Lock()):
                if self._store.size(blob) != path.stat().st_size:
                    self._store.put(blob, path)
        order = {
            "schema": 1,
            "files": {inside: {"place": self._for_pod(f"blobs/{d}"), "sha256": d} for inside, d in digests.items()},
            "parts": [self._for_pod(f"jobs/{name}/part{index}", upload=True) for index in range(_PARTS)],
            "receipt": self._for_pod(f"jobs/{name}/receipt", upload=True),
        }
        content = json.dumps(order).encode()
        digest = hashlib.sha256(content).hexdigest()
        self._store.put(f"jobs/{name}/order-{digest[:16]}", content)
        if not self._is_remote:
            with suppress(PermissionError):
                os.chmod(f"{self._store.root}/jobs/{name}", 0o777)  # The pod runs as another user.
        return self._for_pod(f"jobs/{name}/order-{digest[:16]}"), digest

    def receive(self, name: str, folder: Path) -> int:
        """Unpack the job's results into `folder`, and return the worker's exit status."""
        remedy = "Check that the pods and this machine see the same storage, and run again."
        try:
            receipt = json.loads(self._store.read(f"jobs/{name}/receipt") or b"")
            with tempfile.TemporaryFile(dir=folder) as archive:
                for index, digest in enumerate(receipt["parts"]):
                    start = archive.tell()
                    with self._store.open(f"jobs/{name}/part{index}") as part:
                        shutil.copyfileobj(part, archive, 1 << 20)
                    archive.seek(start)
                    if hashlib.file_digest(archive, "sha256").hexdigest() != digest:
                        raise Failed("digest-mismatch", name, "Its results were damaged on the way.", remedy)
                archive.seek(0)
                unpack(archive, folder)
            return int(receipt["status"])
        except (ValueError, KeyError, tarfile.TarError, FileNotFoundError) as error:
            raise Failed(
                "results-lost", name, "Its pod finished, but its results are not in the storage.", remedy
            ) from error

    def discard(self, name: str) -> None:
        self._store.remove(f"jobs/{name}")

    def remove_damaged(self, digests: Iterable[str]) -> None:
        """Remove the inputs that no longer have their digests, so that the next run sends them again."""
        for digest in set(digests):
            with suppress(TritongenError, OSError):  # The pod's own failure is the one to report.
                checksum = hashlib.sha256()
                with self._store.open(f"blobs/{digest}") as blob:
                    while chunk := blob.read(1 << 20):
                        checksum.update(chunk)
                if checksum.hexdigest() != digest:
                    self._store.remove(f"blobs/{digest}")

    def _for_pod(self, key: str, *, upload: bool = False) -> str:
        return self._store.sign(key, _SIGNED_S, upload=upload) if self._is_remote else f"{STORE}/{key}"
