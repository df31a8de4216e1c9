"""A release laid out as a repository on this machine, to lint it or to serve it."""

from collections.abc import Mapping
from pathlib import Path

from tritongen import pbtxt
from tritongen.publishing.destination.change import Change
from tritongen.publishing.destination.history import StoredRelease, serving, shared_files, version_in
from tritongen.publishing.destination.reading import Published


def download(model: Published, release: StoredRelease, repository: Path) -> None:
    """Copy a release into a local repository.

    Links would change the files' times, and a polling Triton would reload them.
    """
    keys = [key for version in release.versions for key in model.version_keys(version)]
    for key in keys + [key for key in shared_files(release.files) if key in model.sizes]:
        model.fetch(key, repository / model.name / key)
    _write_config_and_record(Change(model, release), release.parsed, repository)


def stage_for_lint(change: Change, sources: Mapping[str, Path], repository: Path) -> None:
    """Lay a candidate out as it would be at the destination, with links in place of its versions' files."""
    for key, path in sources.items():
        target = repository / change.model.name / key
        target.parent.mkdir(parents=True, exist_ok=True)
        if version_in(key) is None:
            target.write_bytes(path.read_bytes())  # Triton refuses a label file that leads out of the folder.
        else:
            target.symlink_to(path.resolve())
    _write_config_and_record(change, change.release.as_served, repository)


def _write_config_and_record(change: Change, config: pbtxt.Config, repository: Path) -> None:
    for key, content in change.switch(serving(config, change.release.versions)).items():
        (repository / change.model.name / key).write_bytes(content)
