"""The `tritonserver` flags that a repository's plans need."""

from collections.abc import Iterable

from tritongen.records.model import ModelRecord, plans_of

VERSION_COMPATIBLE = "--backend-config=tensorrt,version-compatible=true"
PLUGINS = "--backend-config=tensorrt,plugins="


def server_flags(records: Iterable[ModelRecord], root: object) -> list[str]:
    """Return the flags, one for each setting, since Triton splits none.

    `root` is the server's path to the repository.
    """
    plugins: dict[str, str] = {}
    flags = []
    for record in records:
        if any(plan.options.get("version_compatible") for plan in plans_of(record)):
            flags = [VERSION_COMPATIBLE]
        for name, digest in record.files.items():
            if name.startswith(f"{record.version}/plugin."):
                plugins.setdefault(digest, f"{root}/{record.name}/{name}")  # A plugin may register only once.
    if plugins:
        flags.append(PLUGINS + ";".join(plugins.values()))
    return flags
