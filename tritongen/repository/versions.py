"""Which of a model's version folders Triton serves."""

import re
from collections.abc import Iterable
from pathlib import Path

from tritongen import pbtxt


def version_of(name: str) -> int | None:
    """Return a folder's version as Triton reads it: the name's leading digits, unless they start with a zero."""
    number = re.match(r"[0-9]{1,18}", name)
    return int(number[0]) if number and not (name[0] == "0" and len(name) > 1) else None


def versions_in(folder: Path) -> set[int]:
    versions = (version_of(path.name) for path in folder.iterdir() if path.is_dir())
    return {version for version in versions if version is not None}


def chosen_versions(config: pbtxt.Config, existing: Iterable[int]) -> list[int]:
    """Return the versions that the config's `version_policy` serves, the highest first."""
    policy, ordered = config.version_policy, sorted(existing, reverse=True)
    if policy.HasField("specific"):
        return [version for version in ordered if version in policy.specific.versions]
    if policy.HasField("latest"):
        return ordered[: policy.latest.num_versions]
    if not config.HasField("version_policy"):
        return ordered[:1]
    return ordered
