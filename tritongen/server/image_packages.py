"""Gives a Triton image the packages of the Python models, in a derived image that Docker keeps."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from tritongen import containers, progress
from tritongen.errors import Unavailable
from tritongen.files.digests import digest_of
from tritongen.files.urls import without_credentials
from tritongen.records.model import ModelRecord, requirements_of
from tritongen.runners.docker import DockerRunner
from tritongen.runtimes.installer import WHEELS_VARIABLE

DERIVED_IMAGES = "tritongen_packages"
_WHEELS = "/mnt/wheels"
_PIP_VARIABLES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST")
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy")


def install_steps(arguments: Sequence[str]) -> list[str]:
    """Return the shell commands that install packages in a Triton image, here and in a bundle's Dockerfile.

    NumPy keeps its major version: under another one, Triton's Python models load and give empty outputs.
    """
    pin_numpy = "import numpy; print('numpy==' + numpy.__version__.split('.')[0] + '.*')"
    return [
        f'python3 -c "{pin_numpy}" > /tmp/constraints.txt',
        f"python3 -m pip install --no-cache-dir --constraint /tmp/constraints.txt {shlex.join(arguments)}",
        "rm /tmp/constraints.txt",
    ]


def with_packages(image: str, records: Sequence[ModelRecord]) -> str:
    """Return `image` if it has what the models require, and otherwise the name of a derived image that has it."""
    requirements = sorted({requirement for record in records for requirement in requirements_of(record)})
    if not requirements:
        return image
    client = containers.connect()
    steps = install_steps(["--", *requirements])
    derived = f"{DERIVED_IMAGES}:{digest_of([containers.ensure_image(client, image).id, steps])[:16]}"
    if containers.local_image(client, derived):
        return derived
    installed = (DockerRunner(image).probe({"action": "packages"}, pull=False) or {}).get("packages", {})
    if all(_is_met(requirement, installed) for requirement in requirements):
        return image
    with progress.step(f"Adding {', '.join(requirements)} to {image}, once"):
        failure = _derive(image, derived, steps)
    if failure:
        names = ", ".join(dict.fromkeys(record.name for record in records if requirements_of(record)))
        message = f"{', '.join(requirements)} cannot be installed in {image}: {failure}"
        remedy = (
            "Correct `requirements`, or name an --image that has them. "
            f"Offline, set {WHEELS_VARIABLE} to a folder of wheels for the image's Python."
        )
        raise Unavailable("requirements-unmet", names, message, remedy)
    return derived


def _is_met(text: str, installed: Mapping[str, str]) -> bool:
    """Return whether a requirement is surely installed. Only pip can tell whether a package's extras are."""
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        return False
    versions = {canonicalize_name(name): version for name, version in installed.items()}
    version = versions.get(canonicalize_name(requirement.name))
    return version is not None and not requirement.extras and requirement.specifier.contains(version, prereleases=True)


def _derive(image: str, derived: str, steps: Sequence[str]) -> str | None:
    """Commit an image `derived` in which the steps have run. Return the reason if that fails.

    The steps run by `exec`, whose variables are not committed. A build would keep an index's password in its history.
    """
    from docker.types import Mount

    client = containers.connect()
    client.api.timeout = None  # Committing a large package takes minutes.
    variables = {name: os.environ[name] for name in (*_PIP_VARIABLES, *_PROXY_VARIABLES) if name in os.environ}
    if index := os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL"):
        variables["PIP_INDEX_URL"] = index
    mounts = []
    if wheels := os.environ.get(WHEELS_VARIABLE):
        mounts.append(Mount(_WHEELS, str(Path(wheels).resolve()), type="bind", read_only=True))
        variables = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": _WHEELS}
    # On the host's network, pip reaches the same index and proxy as tritongen. Remapped users may not join it.
    network = "bridge" if containers.user_mapping(client) == "remapped" else "host"
    waiting = ["python3", "-c", "import signal; signal.pause()"]
    with containers.created(client, image, waiting, mounts=mounts, network_mode=network) as container:
        container.start()
        status, output = container.exec_run(["sh", "-c", " && ".join(steps)], user="0", environment=variables)
        if status:
            lines = without_credentials(output.decode(errors="replace")).strip().splitlines()
            errors = [line.removeprefix("ERROR: ") for line in lines if line.startswith("ERROR: ")]
            return " ".join(errors or lines[-1:])[-600:] or f"pip exited with status {status}"
        container.commit(*derived.split(":"))
    return None
