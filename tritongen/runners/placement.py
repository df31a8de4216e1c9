"""Decides whether models are served on this machine, or beside their GPUs in a cluster or on a remote Docker host."""

from tritongen import containers
from tritongen.spec.schema import RepositorySettings


def runs_on_nodes(repo_settings: RepositorySettings) -> bool:
    if repo_settings.server_kind == "url":
        return False
    return repo_settings.runner == "kubernetes" or (bool(repo_settings.tools_image) and containers.is_remote())
