"""HTTP downloads with time-outs and retries. A file appears only once it is complete."""

import time
from pathlib import Path

import requests

from tritongen import progress
from tritongen.errors import BadInput, Unavailable
from tritongen.files.urls import redact

ATTEMPTS = 4
TIMEOUT_S = (15.0, 60.0)
FIRST_PAUSE_S = 0.5
_TRANSIENT_STATUSES = {408, 425, 429, 500, 502, 503, 504}


def download(url: str, target: Path, etag: str | None = None) -> str | None:
    """Fetch `url` into `target`, unless the server still has `etag`. Returns the file's ETag."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.partial")
    reason = ""
    for attempt in range(1 if etag else ATTEMPTS):
        if attempt:
            time.sleep(FIRST_PAUSE_S * 2 ** (attempt - 1))
        try:
            headers = {"If-None-Match": etag} if etag else {}
            with requests.get(url, stream=True, timeout=TIMEOUT_S, headers=headers) as response:
                served_etag = response.headers.get("ETag")
                if etag and (response.status_code == 304 or served_etag == etag):
                    return etag
                reason = f"HTTP {response.status_code} {response.reason}"
                if response.status_code in _TRANSIENT_STATUSES:
                    continue
                if response.status_code != 200:
                    remedy = "Check the address. Credentials go in ~/.netrc or in the URL."
                    raise BadInput("download-refused", redact(url), f"The server answered {reason}.", remedy)
                _save(response, partial, redact(url))
            partial.replace(target)
            return served_etag
        except (requests.exceptions.InvalidURL, requests.exceptions.InvalidSchema):
            raise BadInput("download-refused", redact(url), "This is not a valid URL.", "Correct it.") from None
        except requests.RequestException as error:
            reason = type(error).__name__  # Its text repeats the URL, token included.
        finally:
            partial.unlink(missing_ok=True)
    raise Unavailable(
        "download-failed",
        redact(url),
        f"The download failed {ATTEMPTS} times, last with {reason}.",
        "Check the network and try again, or download the file and give its path.",
    )


def _save(response: requests.Response, path: Path, shown: str) -> None:
    length = response.headers.get("Content-Length", "")
    total = int(length) if length.isdigit() else None
    with progress.step(f"Downloading {shown}") as update, path.open("wb") as file:
        for chunk in response.iter_content(1 << 20):
            file.write(chunk)
            update(response.raw.tell(), total)
