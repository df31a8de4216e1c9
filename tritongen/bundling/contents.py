"""The files that go into the image."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tritongen.errors import BadInput
from tritongen.repository.contents import Contents
from tritongen.repository.listing import StoredModel
from tritongen.repository.shipping import Shipment, stays_behind
from tritongen.server import backends
from tritongen.targets.backends import TENSORRT_RTX

_BUILD_LOG = re.compile(r".+\.(log|layers\.json)")


def image_contents(models: Sequence[StoredModel], requirements: Sequence[str], with_rtx: bool) -> Contents:
    """Return the image's files, keyed by their paths in the bundle's image folder."""
    contents: Contents = {}
    for model in models:
        shipment = Shipment.of(dict(_files(model, model.folder, "", ())))
        shipment.check_complete(model.name, model.config)
        contents |= {f"models/{model.name}/{name}": content for name, content in shipment.files.items()}
    if requirements:
        contents["requirements.txt"] = "".join(f"{line}\n" for line in requirements).encode()
    for index, name in enumerate((TENSORRT_RTX.embedded_files or ()) if with_rtx else ()):
        contents[f"{TENSORRT_RTX.name}/{name if index else 'model.py'}"] = Path(backends.__file__).with_name(name)
    return contents


def _files(model: StoredModel, folder: Path, prefix: str, above: Sequence[Path]) -> Iterator[tuple[str, Path | bytes]]:
    """Yield a folder's files. Links are followed, as Triton does, since their targets will not be in the image."""
    if folder.resolve() in above:
        raise BadInput("path-unusable", folder, "This link leads to a folder that holds it.", "Remove the link.")
    paths = [path for path in sorted(folder.iterdir()) if not _is_build_log(model, path)]
    if not paths:  # An ensemble needs its empty version folder, which Git would drop.
        yield f"{prefix}.keep", b""
    for path in paths:
        if stays_behind(path.name) or path.is_file():
            yield prefix + path.name, path
        elif path.is_dir():
            yield from _files(model, path, f"{prefix}{path.name}/", (*above, folder.resolve()))
        else:
            message = "This is a broken link, or neither a file nor a folder."
            raise BadInput("path-unusable", path, message, "Restore it, or remove it.")


def _is_build_log(model: StoredModel, path: Path) -> bool:
    """Return whether the file is a build log. Python code may read any file beside it, so Python models have none."""
    is_log = model.traits.serves in ("plans", "onnx") and _BUILD_LOG.fullmatch(path.name) and path.is_file()
    is_labels = any(path.name == output.label_filename for output in model.config.output)
    return bool(is_log) and not is_labels
