"""Serves models that name Triton's `checksum` repository agent on the embedded server, which has no agents.

That agent changes no file, so tritongen verifies the checksums itself, and Triton reads a config without it.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tritongen import pbtxt
from tritongen.files.cache import scratch_folder
from tritongen.repository.listing import StoredModel
from tritongen.repository.store import CONFIG


def agents_of(model: StoredModel) -> list[str]:
    return [agent.name for agent in model.config.model_repository_agents.agents]


@contextmanager
def without_agents(repository: Path, models: Sequence[StoredModel]) -> Iterator[Path]:
    """Yield the repository, or a folder of links to its files in which these models' configs name no agent."""
    with_agents = {part.name: part for model in models for part in (model, *model.members) if agents_of(part)}
    if not with_agents:
        yield repository
        return
    with scratch_folder() as links:
        for path in repository.absolute().iterdir():
            if path.name in with_agents:
                _link_with_own_config(with_agents[path.name], links / path.name)
            else:
                (links / path.name).symlink_to(path)
        yield links


def _link_with_own_config(model: StoredModel, folder: Path) -> None:
    folder.mkdir()
    for path in model.folder.absolute().iterdir():
        if path.name != CONFIG:
            (folder / path.name).symlink_to(path)
    config = copy.deepcopy(model.config)
    config.ClearField("model_repository_agents")
    (folder / CONFIG).write_text(pbtxt.to_text(config), encoding="utf-8")
