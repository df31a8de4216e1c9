"""A pod's first process: fetches a job, verifies it, runs its worker, and sends back what that wrote.

It is passed on the command line, so that the image needs only Python. A place is a path or a signed URL.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
import urllib.request
from pathlib import Path
from typing import IO, Any

PART = 4 << 30  # S3 takes 5 GB in one request.


def retried(what: str, action: Any) -> Any:
    for attempt in range(4):
        try:
            return action()
        except Exception as error:  # The URL is a credential, so only the reason is shown.
            reason = getattr(error, "reason", None) or getattr(error, "strerror", None) or error
            time.sleep(attempt)
    sys.exit(f"{what} failed: {reason}")


def fetch(place: str, digest: str, target: Path) -> None:
    found = hashlib.sha256()
    target.parent.mkdir(parents=True, exist_ok=True)
    with urllib.request.urlopen(place, timeout=120) if "://" in place else open(place, "rb") as source:  # noqa: SIM117
        with target.open("wb") as file:
            for chunk in iter(lambda: source.read(1 << 20), b""):
                found.update(chunk)
                file.write(chunk)
    if found.hexdigest() != digest:
        raise ValueError("it does not have its digest")


def send(path: Path, place: str) -> None:
    if "://" not in place:
        shutil.copyfile(path, place + ".partial")
        os.replace(place + ".partial", place)
        return
    with path.open("rb") as file:
        headers = {"Content-Length": str(path.stat().st_size), "Content-Type": "application/octet-stream"}
        urllib.request.urlopen(urllib.request.Request(place, file, headers, method="PUT"), timeout=600).close()


def send_parts(archive: IO[bytes], places: list[str]) -> list[str]:
    digests = []
    for place in places:
        found, part = hashlib.sha256(), Path("part")
        with part.open("wb") as file:
            for chunk in iter(lambda: archive.read(min(1 << 20, PART - file.tell())), b""):
                found.update(chunk)
                file.write(chunk)
        if not part.stat().st_size:
            break
        retried("Sending the results", lambda: send(part, place))  # noqa: B023
        digests.append(found.hexdigest())
    return digests


def main(place: str, digest: str) -> None:
    retried("Fetching the job", lambda: fetch(place, digest, Path("order.json")))
    order, job = json.loads(Path("order.json").read_text()), Path("job")
    for name, source in order["files"].items():
        retried(f"Fetching {name}", lambda: fetch(source["place"], source["sha256"], job / name))  # noqa: B023
    with (job / "build.log").open("wb") as log:
        worker = [sys.executable, str(job / "worker.py"), "--enter"]
        status = subprocess.call(worker, stdout=log, stderr=subprocess.STDOUT)
    with tarfile.open("out.tar", "w") as archive:
        for path in job.iterdir():
            if path.is_file() and (path.name not in order["files"] or path.name == "timing.cache"):
                archive.add(str(path), path.name)
                path.unlink()
    with open("out.tar", "rb") as packed:
        Path("receipt").write_text(
            json.dumps({"schema": 1, "status": status, "parts": send_parts(packed, order["parts"])})
        )
    retried("Sending the results", lambda: send(Path("receipt"), order["receipt"]))
    if status == -9:  # As the kernel does when memory runs out; the kubelet names that only if the pod fails.
        sys.exit(137)


if __name__ == "__main__":
    main(*sys.argv[1:])
