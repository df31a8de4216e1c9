"""A config against its ONNX file, by the rules of Triton's ONNX Runtime backend."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx

from tritongen import pbtxt
from tritongen.datatypes import FROM_ONNX, to_config
from tritongen.errors import BadInput, suggest
from tritongen.files.digests import file_digest
from tritongen.graph.declared import declared_inputs, declared_outputs
from tritongen.graph.onnx_file import check_external_files, external_files, opset_of
from tritongen.graph.skeleton import load_skeleton
from tritongen.graph.weightless import reachable_nodes
from tritongen.linting.model import LintedModel, listed
from tritongen.linting.onnx_graph import Inferred, batching_signs, beyond_fp16, infer
from tritongen.linting.onnx_operators import check_loading, check_release_and_locale
from tritongen.linting.onnx_trial import try_loading
from tritongen.linting.outline import FieldPath
from tritongen.linting.plugins import check_plugins
from tritongen.linting.supplied import check_ragged, check_supplied, supplied_inputs
from tritongen.linting.tensors import check_type, entries, model_dims
from tritongen.records.base import Shape
from tritongen.records.interface import Tensor
from tritongen.records.model import OnnxRecord
from tritongen.targets.releases import oldest_loading

_CODES = {
    "non-tensor-io": "non-tensor-io",
    "unsupported-type": "type-unsupported",
    "git-lfs-pointer": "git-lfs-pointer",
}
_AUTOCOMPLETED_BATCH_SIZE = 4


@dataclass(frozen=True)
class _Graph:
    inputs: dict[str, Tensor]
    overridable: dict[str, Tensor]
    outputs: dict[str, Tensor]
    is_certain: bool
    """Whether the outputs' shapes are surely those that ONNX Runtime reports."""
    doubtful: set[str]
    """Outputs with sizes that the file does not declare, and that the release's ONNX Runtime may not infer."""


def check_onnx(model: LintedModel, path: Path) -> None:
    try:
        proto = load_skeleton(path)
        _require_text_names(proto, path)
        inputs, outputs = declared_inputs(proto, model.name), declared_outputs(proto, model.name)
    except BadInput as error:
        model.tensors_known = False
        _report_error(model, _CODES.get(error.finding.code, "onnx-invalid"), error, path)
        return
    try:
        check_external_files(path, external_files(proto, path))
    except BadInput as error:
        _report_error(model, _CODES.get(error.finding.code, "external-data"), error, path)
    # What tritongen saw ONNX Runtime do with this very file is better than any inference.
    record = model.record
    name = path.relative_to(model.folder).as_posix()
    probed = (
        record.interface
        if isinstance(record, OnnxRecord) and name in record.files and record.files[name] == file_digest(path)
        else None
    )
    needs_inference = not probed or model.config.max_batch_size > probed.max_batch_size
    inferred = infer(proto) if needs_inference else Inferred({}, True)
    # The record shows what one ONNX Runtime did, so a release that the command names is asked all the same.
    is_asked = model.target.release is not None and not model.target.is_from_record
    trial = try_loading(model, proto, path) if is_asked or not probed else None
    reported = trial.release_shapes if trial else {}
    if probed:
        output_tensors = _with_shapes(map(probed.as_served, probed.outputs), reported)
    else:
        output_tensors = _with_shapes((declared.tensor for declared in outputs), inferred.shapes | reported)
    doubtful = set[str]()
    if trial and model.target.release and not reported:
        doubtful = {declared.name for declared in outputs if declared.tensor not in output_tensors}
    listed_inputs = {value.name for value in proto.graph.input}
    weights = [t for t in proto.graph.initializer if t.name in listed_inputs and t.data_type in FROM_ONNX]
    graph = _Graph(
        {declared.name: declared.tensor for declared in inputs},
        {t.name: Tensor(name=t.name, datatype=FROM_ONNX[t.data_type], shape=tuple(t.dims)) for t in weights},
        {tensor.name: tensor for tensor in output_tensors},
        bool(probed or reported) or inferred.is_complete,
        doubtful,
    )
    _check_release(model, proto, graph, path)
    check_release_and_locale(model, proto, path)
    check_plugins(model, reachable_nodes(proto), path)
    if trial and not check_loading(model, trial, path) and inferred.type_error:
        message = f"The graph's types conflict: {inferred.type_error}"
        model.report("onnx-invalid", message, "Add a Cast there.", file=path)
    written = {role: len(getattr(model.config, role)) for role in ("input", "output")}
    _autocomplete(model, graph)
    if model.config.max_batch_size > max(1, probed.max_batch_size if probed else 0):
        _check_batching(model, proto, graph, inferred)
    _check_tensors(model, graph, written)
    unranked = {t.name for t in [*inputs, *outputs] if t.dims is None and t.name not in inferred.shapes}
    check_supplied(model, graph.inputs, graph.outputs, unranked)
    _check_batch_outputs(model)
    _check_fp16_overflow(model, proto)


def _check_fp16_overflow(model: LintedModel, proto: onnx.ModelProto) -> None:
    accelerators = model.config.optimization.execution_accelerators.gpu_execution_accelerator
    if any(accelerator.parameters.get("precision_mode") == "FP16" for accelerator in accelerators) and (
        names := beyond_fp16(proto)
    ):
        message = f"The accelerator runs in FP16, where these constants overflow: {', '.join(names[:5])}."
        model.report("fp16-overflow", message, "Convert with `tritongen build --precision fp16`.", ("optimization",))


def _with_shapes(tensors: Iterable[Tensor], shapes: Mapping[str, Shape]) -> list[Tensor]:
    return [tensor.updated(shape=shapes.get(tensor.name, tensor.shape)) for tensor in tensors]


def _require_text_names(proto: onnx.ModelProto, path: Path) -> None:
    """Refuse a file with a damaged name. Protobuf gives bytes for a name that is not UTF-8."""
    names = [value.name for value in [*proto.graph.input, *proto.graph.output]]
    if not all(isinstance(name, str) for name in [*names, *(node.op_type for node in reachable_nodes(proto))]):
        message = "The ONNX file is damaged: the name of a tensor or an operator is not UTF-8."
        raise BadInput("onnx-invalid", path, message, "Download or export it again.")


def _report_error(model: LintedModel, code: str, error: BadInput, path: Path) -> None:
    model.report(code, error.finding.message, error.finding.remedy, file=path)


def _check_release(model: LintedModel, proto: onnx.ModelProto, graph: _Graph, path: Path) -> None:
    triton_release = model.target.release
    if triton_release is None:
        return
    model.release_value("onnxruntime", "IR version, opsets and operators")
    later = oldest_loading(proto.ir_version, opset_of(proto))
    remedy = "Export it for that limit."
    if later:
        remedy = f"Export it for that limit, or use Triton {later.name} or later."
    for what, version, limit in (
        ("IR version", proto.ir_version, triton_release.max_ir_version),
        ("opset", opset_of(proto), triton_release.max_opset),
    ):
        if limit and version > limit:
            message = f"The model has {what} {version}, but Triton {triton_release.name} loads up to {limit}."
            model.report("onnx-too-new", message, remedy, file=path, about=model.file_place(path))
    for tensor in [*graph.inputs.values(), *graph.outputs.values()]:
        for applies, what, since in (
            (not tensor.shape and graph.is_certain, "a scalar", "23.10"),
            (tensor.datatype == "BF16", "BF16", "26.03"),
        ):
            if applies and triton_release.name < since:
                message = (
                    f"'{tensor.name}' is {what}, which ONNX Runtime in Triton {triton_release.name} does not serve."
                )
                model.report("type-unsupported", message, f"Use Triton {since} or later.", file=path)


def _autocomplete(model: LintedModel, graph: _Graph) -> None:
    """Fill in the inputs or the outputs if their list is empty, as the backend does. Listed entries stay."""
    config = model.config
    if not model.target.autocomplete or ((config.input or config.batch_input) and config.output):
        return
    fixed = [t for t in [*graph.inputs.values(), *graph.outputs.values()] if t.shape[:1] != (-1,)]
    if not fixed:
        config.max_batch_size = config.max_batch_size or _AUTOCOMPLETED_BATCH_SIZE
        if config.max_batch_size > 1 and not config.WhichOneof("scheduling_choice"):
            config.dynamic_batching.SetInParent()
    elif config.max_batch_size > 0:
        _report_no_batch_axis(model, fixed[0], graph)
    batching = config.max_batch_size > 0
    inputs = {} if config.batch_input else graph.inputs  # A batch input counts as a listed input.
    for tensors, listed_entries in ((inputs, config.input), (graph.outputs, config.output)):
        if not listed_entries:
            for tensor in tensors.values():
                entry = listed_entries.add(
                    name=tensor.name, data_type=to_config(tensor.datatype), dims=tensor.shape[batching:] or [1]
                )
                if batching and len(tensor.shape) == 1:
                    entry.reshape.SetInParent()


def _check_tensors(model: LintedModel, graph: _Graph, written: dict[str, int]) -> None:
    config = model.config
    supplied = {name for name, _ in supplied_inputs(config)}
    required = [entry.name for entry in config.input if not entry.optional]
    missing = [name for name in graph.inputs if name not in required and name not in supplied]
    scattered = {name for batch_output in config.batch_output for name in batch_output.target_name}
    for role, at, entry in entries(config):
        if int(at[1]) >= written[role]:  # Autocomplete added this entry.
            continue
        provided = graph.inputs | graph.overridable if role == "input" else graph.outputs
        tensor = provided.get(entry.name)
        if tensor is None:
            names = ", ".join(graph.inputs if role == "input" else graph.outputs)
            message = f"The model has no {role} '{entry.name}'; it has {names}."
            model.report("tensor-unknown", message, suggest(entry.name, provided), (*at, "name"))
            continue
        if isinstance(entry, pbtxt.schema.ModelInput):
            _check_optional(model, at, entry, graph, required)
        check_type(model, at, entry, tensor)
        if (
            entry.dims
            and entry.name not in scattered
            and min(model_dims(entry), default=1) >= -1
            and 0 not in entry.dims
        ):
            _check_dims(model, role, at, entry, tensor, graph)
    if missing and not model.has_error("tensor-unknown"):
        message = f"The model has {len(graph.inputs)} inputs, and the config does not require {missing}."
        model.report("tensor-missing", message, "List every input.", ("input",), about=model.unlisted("input"))


def _check_optional(
    model: LintedModel, at: FieldPath, entry: pbtxt.schema.ModelInput, graph: _Graph, required: list[str]
) -> None:
    """Report an input that is optional and may not be, or is required and may not be."""
    batches = model.config.max_batch_size
    if entry.optional and (batches or entry.allow_ragged_batch):
        conflict = "the model batches" if batches else "it allows ragged batches"
        model.report("optional-input", f"'{entry.name}' is optional, but {conflict}.", "Remove one.", (*at, "optional"))
    if not entry.optional and (entry.name in graph.overridable or required.count(entry.name) > 1):
        message = f"'{entry.name}' is a weight or is listed twice, so Triton counts more inputs than the model has."
        model.report("tensor-unknown", message, "Remove it; a weight may also be `optional`.", at)


def _check_batch_outputs(model: LintedModel) -> None:
    """Check the variable sizes of each batch output.

    Each -1 of a batch output is filled in from the same axis of its source input, which Triton does not check.
    """
    config = model.config
    ranks = {entry.name: len(model_dims(entry)) for entry in config.input}
    for index, scatter in enumerate(config.batch_output):
        source_ranks = [ranks[name] for name in scatter.source_input if name in ranks]
        for rank in source_ranks:
            for entry in config.output:
                if entry.name in scatter.target_name and -1 in model_dims(entry)[rank:]:
                    message = f"'{entry.name}' has a -1 on an axis that its source input lacks, which can crash Triton."
                    at = ("batch_output", index)
                    model.report("batch-output", message, "Give that axis a fixed size.", at, certain=False)


def _check_dims(
    model: LintedModel, role: str, at: FieldPath, entry: pbtxt.Tensor, tensor: Tensor, graph: _Graph
) -> None:
    shape = list(tensor.shape)
    dims = model_dims(entry)
    batching = model.config.max_batch_size > 0
    full = [-1, *dims] if batching else dims
    certain = role == "input" or graph.is_certain
    if getattr(entry, "allow_ragged_batch", False):
        check_ragged(model, at, tensor)
        return
    if not shape:  # A scalar, or a tensor of unknown rank, which the backend takes for one.
        fits, right_dims = set(dims) <= {1}, [1]
    elif batching and shape[0] != -1:
        _report_no_batch_axis(model, tensor, graph)
        return
    else:
        pairs = list(zip(shape, full, strict=False))
        fits = len(shape) == len(full) and all(a == b or (a == -1 and role == "input") for a, b in pairs)
        right_dims = shape[batching:]
        # Further inference can only turn a dynamic size into a fixed one.
        certain = certain or len(shape) != len(full) or any(a not in (b, -1) for a, b in pairs)
    if fits:
        return
    if role == "output" and entry.name in graph.doubtful and len(shape) == len(full):
        # Another version may leave open a size that this one infers, but it cannot find a different size.
        certain = certain and any(a != b and -1 not in (a, b) for a, b in zip(shape, full, strict=True))
    message = f"The model has the shape {shape} for '{entry.name}', but the config gives {full}"
    message += " (the batch axis, then dims)." if batching else "."
    remedy = "Leave the batch axis out of dims." if batching and len(dims) == len(shape) else "Use the model's sizes."
    if right_dims == []:
        remedy = "Write dims: [ 1 ] and reshape: { shape: [ ] }."
    place = (*at, "reshape", "shape") if entry.HasField("reshape") else (*at, "dims")
    value = listed(right_dims) if right_dims else None
    safe = certain and bool(shape) and not entry.HasField("reshape")
    about = model.place(*at, "dims")
    relies_on = [model.whether_it_batches]
    if entry.HasField("reshape"):
        about, relies_on = model.place(*at, "reshape"), [*relies_on, about]
    model.report(
        "dims-mismatch",
        message,
        remedy,
        place,
        value=value,
        safe=safe,
        certain=certain,
        about=about,
        relies_on=relies_on,
    )


def _report_no_batch_axis(model: LintedModel, tensor: Tensor, graph: _Graph) -> None:
    message = (
        f"The model does not support batching: '{tensor.name}' has the shape {list(tensor.shape)}, not a first "
        "axis of -1."
    )
    remedy = "Export it again with a dynamic first axis, which `reshape` cannot replace, or use 0 and full dims."
    about = model.whether_it_batches
    if tensor.name in graph.outputs and all(graph_input.shape[:1] == (-1,) for graph_input in graph.inputs.values()):
        remedy = "If only the declaration is wrong, `tritongen build --fix-graph` serves a corrected copy."
        about = model.place("max_batch_size")  # So that `batching-unsafe`, which names the node, stands for it.
    model.report("batching-unsupported", message, remedy, ("max_batch_size",), value="0", about=about)


def _check_batching(model: LintedModel, proto: onnx.ModelProto, graph: _Graph, inferred: Inferred) -> None:
    ragged = {entry.name for entry in model.config.input if entry.allow_ragged_batch}
    ragged |= {name for entry in model.config.batch_input for name in entry.target_name}
    for sign in batching_signs(proto, [name for name in graph.inputs if name not in ragged], inferred.shapes)[:3]:
        # Without a batcher, the rows of a batch all come from one client, who may mean them to meet.
        certain = sign.is_certain and (sign.fails or model.config.HasField("dynamic_batching"))
        remedy = "Set max_batch_size to 0, or let `tritongen build` test the model."
        message = f"The {sign.node} {sign.effect}."
        relies_on = [model.whether_it_batches]
        model.report("batching-unsafe", message, remedy, ("max_batch_size",), certain=certain, relies_on=relies_on)
