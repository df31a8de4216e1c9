"""What `bundle` decided and wrote."""

from tritongen.records.base import RecordModel


class Bundle(RecordModel):
    folder: str
    files: tuple[str, ...]
    name: str
    """The name of the Kubernetes objects and the Compose project."""
    base_image: str
    tag: str
    """The name under which the files expect the image."""
    models: tuple[str, ...]
    needs_gpu: bool
    archs: tuple[str, ...] = ()
    """The architectures that the deployment is limited to. Empty if any will do."""
    flags: tuple[str, ...] = ()
    """The flags of `tritonserver`."""
    requirements: tuple[str, ...] = ()
    destination: str | None = None
    """The destination that the bundle's Triton polls. None if the image holds the models."""
