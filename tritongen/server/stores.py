"""How a Triton is told to read and to poll an object store."""

import os
from urllib.parse import urlsplit

from tritongen.errors import BadInput

CREDENTIAL_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_DEFAULT_REGION")
"""The AWS variables that Triton reads."""


def store_address(location: str) -> str:
    """Return an S3 URL as `--model-repository` takes it. A host other than Amazon's goes in the path, with its port."""
    if not location.startswith("s3://"):
        message = "Of the object stores, tritongen can have a Triton read only S3."
        raise BadInput("option-invalid", location, message, "Give a folder, or s3://BUCKET/PREFIX.")
    path = location.removeprefix("s3://").rstrip("/")
    endpoint = urlsplit(os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or "")
    if not endpoint.hostname:
        return f"s3://{path}"
    port = endpoint.port or (443 if endpoint.scheme == "https" else 80)
    return f"s3://{endpoint.scheme}://{endpoint.hostname}:{port}/{path}"


def polling_flags(seconds: int) -> list[str]:
    """Return the flags that make Triton poll its repository.

    With strict readiness, the whole server would read unready for as long as a new model loads.
    """
    return ["--model-control-mode=poll", f"--repository-poll-secs={seconds}", "--strict-readiness=false"]
