"""Triton's repository agents, which act on a model's folder before it is loaded."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tritongen import pbtxt

CHECKSUM = "checksum"


class ChecksumFault(NamedTuple):
    agent: int
    """The agent's index in the config."""
    key: str
    file: Path | None
    """The file that the key names, if any."""
    message: str
    remedy: str


def checksum_faults(folder: Path, config: pbtxt.Config) -> list[str]:
    """Return a sentence for each reason why the `checksum` agent would refuse the model in `folder`."""
    return [fault.message for fault in locate_checksum_faults(folder, config)]


def locate_checksum_faults(folder: Path, config: pbtxt.Config) -> Iterator[ChecksumFault]:
    for index, agent in enumerate(config.model_repository_agents.agents):
        if agent.name != CHECKSUM:
            return  # Another agent may hand a changed folder to the agents after it, for example a decrypted one.
        for key, expected in sorted(agent.parameters.items()):
            algorithm, colon, name = key.partition(":")
            if not colon or algorithm.lower() != "md5":
                message = f"The checksum agent cannot read the key '{key}': it takes only MD5:FILE."
                yield ChecksumFault(index, key, None, message, "Write it like MD5:1/model.onnx.")
                continue
            file = folder / name.lstrip("/")  # The agent takes even an absolute path from the model's folder.
            if not file.is_file():
                message = f"The checksum agent would read {name}, which is not in the model's folder."
                yield ChecksumFault(index, key, file, message, "Put the file there, or remove its checksum.")
            elif (actual := _md5(file)) != expected:
                message = f"The checksum agent expects the MD5 digest '{expected}' for {name}, but it is '{actual}'."
                remedy = "Restore the file, or update the digest if the file was meant to change."
                if actual == expected.strip().lower():
                    remedy = "Write the digest in lower case, with no spaces."
                yield ChecksumFault(index, key, file, message, remedy)


def _md5(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
