"""The options of `--verify`, checked before a command changes anything."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tritongen.errors import BadInput
from tritongen.files.stores import FileStore
from tritongen.options import StrPath

if TYPE_CHECKING:
    from tritongen.publishing.verify.verifier import Verifier
    from tritongen.server.endpoint import Endpoint

DEFAULT_VERIFY_SECONDS = 300.0


@dataclass(frozen=True)
class ServerToVerify:
    endpoint: "Endpoint"
    seconds: float

    def verifier(self, place: FileStore) -> "Verifier":
        """Return a verifier for the releases that are live at `place` now."""
        from tritongen.publishing.verify.verifier import Verifier

        return Verifier(self.endpoint, self.seconds, place)


def server_to_verify(
    url: str | None,
    timeout: float | None,
    headers: Sequence[str] | None,
    ca_cert: StrPath | None,
    load: bool,
    *,
    dry_run: bool = False,
) -> ServerToVerify | None:
    """Check the options and contact the server, so that a wrong address stops a release before it is made."""
    if url is None:
        flags = {"--verify-timeout": timeout is not None, "--header": headers, "--ca-cert": ca_cert, "--load": load}
        if flag := next((flag for flag, value in flags.items() if value), None):
            raise BadInput("option-invalid", flag, "It is for the server that --verify names.", "Add --verify URL.")
        return None
    if dry_run:
        message = "A dry run changes nothing, so no server can follow it."
        raise BadInput("option-invalid", "--verify", message, "Give only one of --verify and --dry-run.")
    if timeout is not None and not 0 <= timeout < math.inf:
        raise BadInput("option-invalid", "--verify-timeout", f"{timeout:g} is no number of seconds.", "Correct it.")
    from tritongen.server.remote import remote_server  # A command without --verify needs no client.

    with remote_server(url, headers or (), Path(ca_cert) if ca_cert else None, load, option="--verify") as endpoint:
        return ServerToVerify(endpoint, DEFAULT_VERIFY_SECONDS if timeout is None else timeout)
