"""One digest for all that Triton loads of a model: graph, weights, plan, code, config, labels, steps and callees.

It leaves out what cannot change the answers on one architecture: the other architectures' plans, the build's logs, and
the version's number. So evidence from one host still counts after `merge`, and after `publish` renumbers a version.
"""

from collections.abc import Iterator
from pathlib import Path

from tritongen import pbtxt
from tritongen.files.digests import digest_of, file_digest
from tritongen.records.model import MODEL_RECORD, plans_of, requirements_of
from tritongen.repository.listing import StoredModel
from tritongen.repository.store import CONFIG
from tritongen.repository.versions import version_of
from tritongen.targets.arch import config_key


def model_digest(model: StoredModel, arch: str | None, *, as_recorded: bool = False) -> str:
    """Hash all that Triton loads. `as_recorded` limits it to the files that tritongen wrote and `publish` copies."""
    return _digest(model, arch, as_recorded, with_config=True)


def weights_digest(model: StoredModel, arch: str | None, *, as_recorded: bool = False) -> str:
    """Hash the files of the model's version and of its steps' versions, without the config and the labels."""
    return _digest(model, arch, as_recorded, with_config=False)


def _digest(model: StoredModel, arch: str | None, as_recorded: bool, *, with_config: bool) -> str:
    members = {member.name: member for member in model.members}

    def digest(current: StoredModel, within: tuple[str, ...]) -> str:
        used = [(step.model_name, step.model_version) for step in current.config.ensemble_scheduling.step]
        used += [(name, -1) for name in current.declared_calls]
        steps = [
            digest(members[name].for_step(version), (*within, current.name))
            for name, version in used
            if name in members and name not in within
        ]
        prefix = f"{current.version}/"
        files = {
            f"version/{name.removeprefix(prefix)}" if name.startswith(prefix) else name: _content(current.folder / name)
            for name in _loaded_files(current, arch, as_recorded)
            if with_config or name.startswith(prefix)
        }
        config = _config(current, arch) if with_config else None
        requirements = requirements_of(current.record) if current.record else None
        return digest_of([config, files, requirements, steps])

    return digest(model, ())


def _config(model: StoredModel, arch: str | None) -> object:
    fields = pbtxt.to_mapping(model.config)
    if not fields:  # It is absent, or does not parse.
        return _content(model.folder / CONFIG)
    fields.pop("version_policy", None)
    fields["cc_model_filenames"] = fields.get("cc_model_filenames", {}).get(config_key(arch) if arch else "")
    return fields


def _loaded_files(model: StoredModel, arch: str | None, as_recorded: bool) -> set[str]:
    record = model.record if model.is_recorded else None
    names = set(record.files if record else ())
    if not as_recorded:
        # Python code can open any file beside it.
        names |= set(_all_files(model) if record is None or model.traits.serves == "code" else _named_files(model))
    for plan in plans_of(record):
        assert record
        unloaded = set(record.plan_files(plan))
        if plan.arch == arch:
            unloaded.discard(f"{record.version}/{plan.file}")
        names -= unloaded
    return names - {CONFIG}


def _named_files(model: StoredModel) -> Iterator[str]:
    config = model.config
    names = [entry.label_filename for entry in config.output]
    names += [f"warmup/{tensor.input_data_file}" for sample in config.model_warmup for tensor in sample.inputs.values()]
    states = config.sequence_batching.state
    names += [f"initial_state/{initial.data_file}" for state in states for initial in state.initial_state]
    names += [
        f"{model.version}/{name}" for name in (config.default_model_filename, *config.cc_model_filenames.values())
    ]
    return (Path(name).as_posix() for name in names if (model.folder / name).is_file())


def _all_files(model: StoredModel) -> Iterator[str]:
    for path in (path.relative_to(model.folder) for path in model.folder.rglob("*") if path.is_file()):
        is_ours = path.name == MODEL_RECORD or path.name.startswith(CONFIG) or ".edited-" in path.name
        is_hidden = any(part.startswith((".", "__pycache__")) for part in path.parts)
        is_other_version = len(path.parts) > 1 and version_of(path.parts[0]) not in (None, model.version)
        if not (is_ours or is_hidden or is_other_version):
            yield path.as_posix()


def _content(path: Path) -> str | None:
    return file_digest(path) if path.is_file() else None
