"""A Triton that someone else runs, reached by URL."""

import base64
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tritongen.errors import BadInput, Unavailable
from tritongen.files.text import require_file
from tritongen.files.urls import redact
from tritongen.records.results import ServerInfo
from tritongen.server.client import Client, RequestFailed
from tritongen.server.endpoint import Endpoint

HEADER_VARIABLE = "TRITONGEN_HEADER"
_DEFAULT_PORTS = {"grpc": 8001, "grpcs": 443, "http": 80, "https": 443}


@contextmanager
def remote_server(
    url: str, headers: Sequence[str], ca_cert: Path | None, may_load: bool, *, option: str = "--server"
) -> Iterator[Endpoint]:
    try:
        parts = urlsplit(url)
        port = parts.port or _DEFAULT_PORTS[parts.scheme]
        host = f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname
    except (KeyError, ValueError):
        host = None
    if not host:
        remedy = "Write grpc://, grpcs://, http:// or https://, then HOST:PORT."
        raise BadInput("option-invalid", option, "This is not a server's URL.", remedy)
    fields = dict(map(_header, [*os.environ.get(HEADER_VARIABLE, "").splitlines(), *headers]))
    if parts.username:
        credentials = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
        fields.setdefault("authorization", f"Basic {base64.b64encode(credentials).decode()}")
    if ca_cert:
        require_file(ca_cert, "a CA certificate")
    is_grpc = parts.scheme.startswith("grpc")
    endpoint = Endpoint(
        ServerInfo(kind="url", version="", detail=redact(url)),
        grpc=f"{host}:{port}" if is_grpc else None,
        http=None if is_grpc else f"{host}:{port}{parts.path.rstrip('/')}",
        tls=parts.scheme.endswith("s"),
        ca_cert=ca_cert,
        headers=fields,
        may_load=may_load,
        gpus=None,
    )
    try:
        with Client(endpoint) as client:
            version = client.metadata()["version"]
    except (RequestFailed, ValueError, KeyError) as error:
        reason = error.finding.message if isinstance(error, RequestFailed) else "the reply is not Triton's"
        remedy = "Check the address and the protocol; give credentials with --header, and a CA with --ca-cert."
        raise Unavailable("server-unreachable", redact(url), f"No Triton answers there: {reason}", remedy) from error
    yield dataclasses.replace(endpoint, info=endpoint.info.updated(version=version))


def _header(text: str) -> tuple[str, str]:
    match = re.fullmatch(r"\s*([\w-]+)\s*:\s*([ -~]*?)\s*", text, re.ASCII)
    if not match:  # Not repeated in the message, since it may be a token.
        raise BadInput("option-invalid", "--header", "This is not a header.", "Write 'NAME: VALUE'.")
    return match[1].lower(), match[2]
