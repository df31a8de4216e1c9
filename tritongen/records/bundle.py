"""What `bundle` decided and wrote."""

from tritongen.records.base import RecordModel


class Bundle(RecordModel):
    folder: str
    files: tuple[str, ...]
    name: str
    """Of the Kubernetes objects and the Compose project."""
    base_image: str
    tag: str
    """The name under which the files expect the image."""
    models: tuple[str, ...]
    needs_gpu: bool
    archs: tuple[str, ...] = ()
    """The architectures that it is kept to. None are listed where any will do."""
    flags: tuple[str, ...] = ()
    """Those of `tritonserver`."""
    requirements: tuple[str, ...] = ()
    destination: str | None = None
    """What its Triton polls. None if the image holds the models."""
