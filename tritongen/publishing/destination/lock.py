"""One writer at a time for a prefix in an object store, which has no lock of its own.

A writer puts a file with a name of its own at the top, where Triton looks only at folders. It holds the lock if a
listing then shows no other writer's file. Of two that try at once, at least one sees the other, and steps back.
"""

import json
import os
import platform
import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tritongen import progress
from tritongen.errors import Failed, TritongenError
from tritongen.files.stores import FileStore

_PREFIX = "tritongen.lock."
_HEARTBEAT_SECONDS, _ABANDONED_SECONDS = 5.0, 60.0


class Lease:
    def __init__(self, place: FileStore) -> None:
        self._place, self._key = place, _PREFIX + uuid.uuid4().hex
        self._seen: dict[str, tuple[bytes, float]] = {}
        self._is_lost = False

    def acquire(self) -> None:
        while True:
            if not self._rivals():
                self._write()
                if not self._rivals():
                    return
                self.release()
            with progress.step(f"Waiting for another writer to finish with {self._place.shown}"):
                while self._rivals():
                    time.sleep(random.uniform(0.2, 1))
            time.sleep(random.uniform(0, 0.5))

    def renew(self) -> None:
        """Refresh the lock file. Raise if another writer removed it as abandoned, and so may have written since."""
        self._is_lost = self._is_lost or self._place.size(self._key) is None
        if self._is_lost:
            message = "This process was silent for too long, and another writer took its place."
            raise Failed("lock-lost", self._place.shown, message, "Look at `tritongen status`, and run it again.")
        self._write()

    def release(self) -> None:
        self._place.remove(self._key)

    def _write(self) -> None:
        holder = {"host": platform.node(), "processes": _process_table(), "pid": os.getpid(), "time": time.time()}
        self._place.put(self._key, json.dumps(holder).encode())

    def _rivals(self) -> list[str]:
        """Return the lock files of other writers, and remove abandoned ones. Only this machine's clock times them."""
        rivals = []
        for key in self._place.names(""):
            if not key.startswith(_PREFIX) or key == self._key:
                continue
            if (content := self._place.read(key)) is None:
                continue
            if self._seen.get(key, (None,))[0] != content:
                self._seen[key] = content, time.monotonic()
            if _has_died(content) or time.monotonic() - self._seen[key][1] > _ABANDONED_SECONDS:
                self._place.remove(key)
            else:
                rivals.append(key)
        return rivals


@contextmanager
def leased(place: FileStore) -> Iterator[Lease]:
    lease = Lease(place)
    stopped = threading.Event()

    def beat() -> None:
        while not stopped.wait(_HEARTBEAT_SECONDS):
            with suppress(TritongenError):  # The writer meets the same error before it changes what is served.
                lease.renew()

    heartbeat = threading.Thread(target=beat, daemon=True)
    try:
        lease.acquire()
        heartbeat.start()
        yield lease
    finally:
        stopped.set()
        if heartbeat.is_alive():
            heartbeat.join()
        with suppress(TritongenError):
            lease.release()


def _process_table() -> str:
    """Identify this boot and PID namespace. Two processes with the same value see the same process ids."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")


def _has_died(content: bytes) -> bool:
    with suppress(ValueError, KeyError, TypeError):
        holder = json.loads(content)
        return bool(holder["processes"] == _process_table() and not Path(f"/proc/{int(holder['pid'])}").exists())
    return False
