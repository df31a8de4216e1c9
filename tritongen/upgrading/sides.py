"""What `--from` and `--to` may name: a release, an image, a Python environment or a running server."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from tritongen.errors import BadInput
from tritongen.files.urls import redact
from tritongen.options import Options
from tritongen.runners.probes import as_probed, probe_python
from tritongen.targets.backends import BACKENDS
from tritongen.targets.releases import TritonRelease, parse_release, release


@dataclass(frozen=True)
class UpgradeSide:
    label: str
    options: Options
    release: TritonRelease
    """The side's Triton release and its parts, as far as they are known."""


def side_of(option: str, text: str, options: Options, *, builds_plans: bool = False) -> UpgradeSide:
    """Parse the value of `--from` or `--to`.

    With `builds_plans`, a Python that has only one of classic TensorRT and TensorRT-RTX builds with that one.
    """
    with suppress(ValueError):
        name = parse_release(text)
        return UpgradeSide(name, {"triton": name}, release(name))
    if "://" in text:
        # Only the reference and the samples are needed here, and an ONNX repository has both.
        return UpgradeSide(
            urlsplit(redact(text)).netloc, {"server": text, "backend": "onnxruntime"}, TritonRelease(redact(text))
        )
    path = Path(os.path.expanduser(text))
    if python := shutil.which(path / "bin/python") or shutil.which(str(path)):
        python = str(Path(python).absolute())
        label = Path(python).parent.parent.name if "/" in text or path.is_dir() else text
        tensorrt, runtime = (probe_python(python, key).get("version") for key in ("tensorrt", "onnxruntime"))
        side_options: Options = {"builder": {**(options.get("builder") or {}), "python": python}}
        libraries = [traits.name for traits in BACKENDS if traits.serves == "plans" and builds_plans]
        if len(present := [name for name in libraries if "version" in probe_python(python, name)]) == 1:
            side_options["backend"] = present[0]
        return UpgradeSide(label, side_options, TritonRelease(label, tensorrt=tensorrt, onnxruntime=runtime))
    if re.fullmatch(r"\w[\w./:-]*[:@][\w.:-]+", text):
        tag = text.rpartition(":")[2]
        listed = TritonRelease(text)
        with suppress(ValueError):
            listed = release(parse_release(tag))
        return UpgradeSide(text.rpartition("/")[2], {"image": text}, as_probed(listed, text))
    remedy = "Give a release such as 25.06, an image with its tag, a Python or its environment, or a server's URL."
    raise BadInput("option-invalid", option, f"'{text}' is not a release, an image, a Python or a URL.", remedy)
