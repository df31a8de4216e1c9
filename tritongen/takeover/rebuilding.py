"""A version of an existing model that is built from an ONNX source, to be served with the model's own config."""

import dataclasses
from contextlib import suppress
from pathlib import Path
from typing import Any

from tritongen.errors import BadInput, suggest
from tritongen.graph.source import MODEL_FILE, open_source
from tritongen.preparing.models import PreparedModel, prepare_model
from tritongen.records.interface import GraphEdits
from tritongen.records.model import TakenOverOnnxRecord
from tritongen.records.sequencing import Sequencing
from tritongen.repository.contents import Contents
from tritongen.repository.listing import StoredModel
from tritongen.repository.probing import fixed_shapes
from tritongen.repository.recorded_settings import settings_of, with_settings
from tritongen.repository.sequence_batching import sequencing_of_config
from tritongen.spec.matrix import Variant, layered
from tritongen.spec.schema import Builder, ExistingVersion, RepositorySettings, Settings
from tritongen.takeover.copying import recorded_inputs
from tritongen.targets.arch import parse_arch
from tritongen.targets.backends import ONNXRUNTIME, backend


def settings_to_rebuild(model: StoredModel, stated: Settings, like: StoredModel) -> Settings:
    """Return the build settings.

    What the spec leaves open follows from the config, and from how the version `like` was built.
    """
    config, record = model.config, like.onnx_record
    values: dict[str, Any] = {"backend": like.backend if like.traits.serves == "plans" else ONNXRUNTIME.name}
    values["shapes"] = fixed_shapes(config)
    with suppress(ValueError):
        values["arch"] = tuple(parse_arch(key) for key in sorted(config.cc_model_filenames))
    if record and like.traits.serves in ("onnx", "plans"):
        interface = record.interface
        values["precision"] = (record.precision if record.is_converted else "fp32",)
        values["fix_graph"] = interface.edits.updated(adapters=()) != GraphEdits()
        values["fix_graph"] |= bool(interface.plugins and not record.plans)
        values["outputs"] = record.outputs
        if types := interface.client_types:
            # The type of a shape tensor follows the release, and not the spec.
            asked = {name: kind for name, kind in types.datatypes.items() if name not in interface.shape_tensors}
            values["tensor_types"] = {name: datatype.lower() for name, datatype in asked.items()}
            values["preprocess"] = record.preprocess
    if record and record.plans:
        interface = record.interface
        values["arch_precision"] = {p.arch: p.precision for p in record.plans if p.precision != record.precision}
        values["shape_values"] = {name: sizes for name, sizes in interface.shape_tensors.items() if sizes}
        if interface.max_batch_size == config.max_batch_size:
            sent = [tensor.name for tensor in interface.client_inputs]
            values["profiles"] = tuple({name: profile[name] for name in sent} for profile in interface.profiles)
        plugins = tuple(like.folder / name for name in record.files if name.startswith(f"{like.version}/plugin."))
        options = {key: value for key, value in record.plans[0].options.items() if key in Builder.model_fields}
        values["builder"] = Builder.model_validate(options | {"plugins": plugins})
        if "precision" in stated.model_fields_set:
            del values["arch_precision"]
    settings = layered(Settings, Settings.model_construct(**values), stated)
    # With no tensors in its config, Triton reads the batching from the model, so that has to be probed.
    size = max(config.max_batch_size, 0) if config.input or config.max_batch_size else None
    return settings.updated(max_batch_size=size, version=model.version, warmup=False)


def prepare_rebuilt(
    model: StoredModel,
    declared: ExistingVersion,
    settings: Settings,
    versions: tuple[int, ...],
    repo_settings: RepositorySettings,
    target: Path,
) -> PreparedModel:
    assert declared.source
    name, config = target.name, model.config
    if (precision := settings.precision[0]) == "auto":
        message = "`precision: auto` is not implemented for a model that is taken over."
        raise BadInput("spec-invalid", name, message, "Name its precision, or list its source under `models`.")
    variant = Variant(name, name, declared.source, declared.sha256, precision, settings, versions)
    variant = dataclasses.replace(variant, folding=model.onnx_record.folding if model.onnx_record else None)
    prepared = prepare_model(variant, repo_settings, target.parent, _sequencing(model))
    interface = prepared.record.interface
    if interface.max_batch_size < config.max_batch_size:
        message = f"Its config batches up to {config.max_batch_size} rows, but {interface.batching}."
        remedy = f"Set max_batch_size to {interface.max_batch_size} under `config`, with `dims` to match."
        raise BadInput("batching-impossible", f"{name} version {model.version}", message, remedy)
    for role, tensors in (("input", interface.inputs), ("output", interface.outputs)):
        known = [prepared.record.renamed.get(tensor.name, tensor.name) for tensor in tensors]
        for entry in getattr(config, role):
            if entry.name not in known:
                message = (
                    f"Its config has the {role} '{entry.name}', which the source of version {model.version} lacks."
                )
                raise BadInput("spec-invalid", name, message, suggest(entry.name, known))
    record = TakenOverOnnxRecord(**dict(prepared.record))
    if model.record:  # It is still validated as before, except where the spec says otherwise.
        inputs = {key: reference for key, reference in recorded_inputs(model, target).items() if key != "source"}
        record = record.updated(**inputs).updated(data_function=model.record.data_function)
        stated = {key: getattr(settings, key) for key in settings.model_fields_set}
        record = with_settings(record, settings_of(model.record).updated(**stated), target)
    contents = prepared.contents
    if record.backend == model.backend and config.default_model_filename and not prepared.plan_builds:
        usual, configured = (f"{model.version}/{file}" for file in (MODEL_FILE, config.default_model_filename))
        contents = {configured + path.removeprefix(usual): content for path, content in contents.items()}
    return dataclasses.replace(prepared, record=record, contents=contents)


def _sequencing(model: StoredModel) -> Sequencing | None:
    """Return the model's sequence settings.

    A config that tritongen wrote fits an adapted copy of the source, which must then be made again.
    """
    interface = model.onnx_record.interface if model.onnx_record else None
    if not (interface and interface.sequencing and interface.edits.adapters):
        return sequencing_of_config(model.config, model.folder)
    in_source = {adapter.served_name: adapter.name for adapter in interface.edits.adapters}
    states = [s.updated(output=in_source.get(s.output, s.output)) for s in interface.sequencing.states]
    return interface.sequencing.updated(states=tuple(states))


def files_beside_model(model: StoredModel, files: Contents) -> Contents:
    """Return the files of a version that rebuilding it does not replace."""
    config, prefix = model.config, f"{model.version}/"
    names = {config.default_model_filename, *config.cc_model_filenames.values(), ".keep"}
    names |= {file for _, file in backend(model.backend).forms}
    if model.onnx_record and not model.onnx_record.is_taken_over:
        names |= {name.removeprefix(prefix) for name in model.onnx_record.files}
    elif model.record:
        names |= {name.removeprefix(prefix) for plan in model.plans for name in model.record.plan_files(plan)}
    if model.traits.serves == "onnx":
        with suppress(BadInput):
            names |= set(open_source(str(model.onnx_file)).external)
    replaced = tuple(f"{prefix}{name}/" for name in names if name)
    return {name: content for name, content in files.items() if not f"{name}/".startswith(replaced)}
