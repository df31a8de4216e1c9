"""A bundle whose Triton polls a destination, so that `publish` and `rollback` reach it without a new image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from tritongen.bundling.image import MODELS
from tritongen.errors import BadInput
from tritongen.files.stores import FileStore
from tritongen.findings import Finding
from tritongen.repository.server_flags import PLUGINS
from tritongen.server.stores import polling_flags, store_address

POLL_SECONDS = 15


@dataclass(frozen=True)
class Polled:
    address: str
    """The destination, as Triton's --model-repository takes it."""
    folder: str | None
    """The folder on this machine that is mounted there. None for an object store."""

    @classmethod
    def of(cls, place: FileStore) -> "Polled":
        return cls(MODELS, place.root) if place.is_local else cls(store_address(place.shown), None)

    def flags(self, of_image: Sequence[str]) -> list[str]:
        """Return the flags for an image that holds the models, changed to poll the destination."""
        if any(flag.startswith(PLUGINS) for flag in of_image):
            message = "Triton loads plugins once, when it starts, so a release there could not bring its own."
            raise BadInput("bundle-conflict", "TensorRT", message, "Bundle the repository that was published instead.")
        others = [flag for flag in of_image if not flag.startswith("--model-repository=")]
        return [f"--model-repository={self.address}", *polling_flags(POLL_SECONDS), *others]

    def notes(self, name: str) -> Iterator[Finding]:
        """Say what the manifests refer to and do not hold. `name` is that of the Kubernetes objects."""
        if self.folder:
            message = f"The pods mount the claim {name}-models, and Compose mounts {self.folder}."
            remedy = "Create that claim for the volume that holds the destination."
        else:
            message = f"Triton takes its AWS_* variables from the Secret {name}-storage, or in Compose from your shell."
            remedy = "Create that Secret, with keys that can only read."
        yield Finding("destination-polled", "info", name, message, remedy)
        if urlsplit(self.address.removeprefix("s3://")).hostname in ("localhost", "127.0.0.1"):
            message = f"In a container, {self.address} is the container itself."
            remedy = "Bundle again with AWS_ENDPOINT_URL set to an address that the containers reach."
            yield Finding("store-address-local", "warning", name, message, remedy)
