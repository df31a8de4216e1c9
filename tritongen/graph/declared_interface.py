"""The interface of a graph that ONNX Runtime cannot run: as the file declares it, or as its reference shows it."""

from collections.abc import Sequence
from itertools import islice

from tritongen.data.dataset import Dataset
from tritongen.errors import BadInput
from tritongen.findings import Finding
from tritongen.graph.analysis import analyse
from tritongen.graph.axes import Axes, Span, Spans
from tritongen.graph.axis_sums import sum_places
from tritongen.graph.batch_sizes import batch_spans, batching_off, wanted_batch_size
from tritongen.graph.corrections import corrections
from tritongen.graph.declared import Declared, declared_inputs, declared_outputs, precision_of
from tritongen.graph.hints import Hints
from tritongen.graph.load_errors import loading_a_reference
from tritongen.graph.onnx_file import load_model, opset_of
from tritongen.graph.probe_request import DEFAULT_BATCH_SIZE, ProbeRequest
from tritongen.graph.shape_tensors import shape_tensors
from tritongen.graph.source import Source, edited, open_source
from tritongen.graph.sparsity import weighted_layers
from tritongen.graph.training import training_mode
from tritongen.records.interface import Interface, Values

_SAMPLES_READ = 64
_GUESSED = Span(1, 32, 64)
"""The span of an axis with no range. It is only an example, since no plan is built until the range is given."""


def declared_interface(source: Source, request: ProbeRequest, obstacle: str) -> Interface:
    """Return the interface without running the model. `obstacle` is a sentence that says why it cannot be run."""
    name, model = request.name, load_model(source.path)
    if request.sequencing:
        message = f"The state of a model is sized by running it. {obstacle}"
        raise BadInput("state-invalid", name, message, "Leave `state` and `controls` out, and let clients send them.")
    edits, findings = corrections(model, declared_inputs(model, name), declared_outputs(model, name), request)
    path = edited(source, edits).path
    model = load_model(path)
    inputs, outputs = declared_inputs(model, name), declared_outputs(model, name)
    training = training_mode(model, name)
    findings = [*findings, *filter(None, [training])]
    facts = {
        "precision": precision_of(model),
        "ir_version": model.ir_version,
        "opset": opset_of(model),
        "pruned_layers": sum(layer.pruned for layer in weighted_layers(model, path.parent)),
        "shape_tensors": shape_tensors(model, inputs, request.shape_values, name),
        "edits": edits,
        "training_mode": training,
        "obstacle": obstacle,
    }
    if request.reference:
        shown = _of_reference(open_source(request.reference), request, inputs, outputs)
        return shown.updated(**facts | {"findings": (*findings, *shown.findings)})
    if shapeless := [tensor.name for tensor in outputs if tensor.dims is None]:
        message = f"Output '{shapeless[0]}' declares no shape, and no run can show it. {obstacle}"
        raise BadInput("shape-needed", name, message, "Declare its shape at export, or give --reference MODEL.onnx.")
    axes = Axes(name, inputs)
    hints = Hints(model, {key: Values(kind="sizes", sizes=sizes) for key, sizes in request.shape_values.items()})
    stated = [axes.stated(profile) for profile in request.profiles] or [{}]
    size, reason, notes = _batching(axes, outputs, stated, request)
    known = _known_spans(axes, hints, request)
    open_axes = [n for n in axes.names if n not in {*axes.leading, *known} and any(n not in s for s in stated)]
    spans = [dict.fromkeys(open_axes, _GUESSED) | known | given | _rows(axes, given, stated, size) for given in stated]
    axis_names = {tensor.name: tensor.dims or () for tensor in inputs}
    return Interface.model_validate(
        facts
        | {
            "inputs": [tensor.tensor for tensor in inputs],
            "outputs": [tensor.tensor for tensor in outputs],
            "max_batch_size": size,
            "batching": reason,
            "profiles": [axes.profile(profile_spans) for profile_spans in spans],
            "unstated": axes.inputs_with(open_axes),
            "values": hints.value_rules(inputs)[0],
            "axis_names": axis_names if sum_places(axis_names) else {},
            "findings": (*findings, *notes),
        }
    )


def _of_reference(
    reference: Source, request: ProbeRequest, inputs: Sequence[Declared], outputs: Sequence[Declared]
) -> Interface:
    """Probe the reference in the model's place. The two must take the same sizes."""
    ours, theirs = _listed(inputs), _listed(declared_inputs(load_model(reference.path), request.name))
    if ours != theirs:
        message = f"It takes {theirs}, but the model takes {ours}."
        raise BadInput("reference-mismatch", reference.location, message, "Export both with the same inputs.")
    with loading_a_reference():
        shown = analyse(reference, request)
    reference_outputs = {tensor.name: tensor for tensor in shown.outputs}
    if missing := [tensor.name for tensor in outputs if tensor.name not in reference_outputs]:
        message = f"It has no output '{missing[0]}', which the model has."
        raise BadInput("reference-mismatch", reference.location, message, "Export both with the same outputs.")
    served = tuple(
        reference_outputs[t.name].updated(datatype=t.datatype) if t.dims is None else t.tensor for t in outputs
    )
    if shown.max_batch_size and any(tensor.shape[:1] != (-1,) for tensor in served):
        message = f"It batches, but the model's outputs are {_listed(outputs)}, without a dynamic first axis."
        remedy = "Declare that axis as dynamic, or pass --max-batch-size 0."
        raise BadInput("reference-mismatch", reference.location, message, remedy)
    return shown.updated(outputs=served)


def _listed(tensors: Sequence[Declared]) -> str:
    return ", ".join(sorted(f"'{t.name}' {t.datatype} {list(t.tensor.shape)}" for t in tensors))


def _batching(
    axes: Axes, outputs: Sequence[Declared], stated: Sequence[Spans], request: ProbeRequest
) -> tuple[int, str, list[Finding]]:
    """Batch only if that is asked for, since nothing can show here that rows keep their own answers."""
    asked, name = request.max_batch_size, request.name
    if asked == 0:
        return 0, "turned off on request", []
    fixed = [tensor.name for tensor in axes.inputs if not tensor.dims or tensor.dims[0] not in axes.leading]
    fixed += [tensor.name for tensor in outputs if tensor.tensor.shape[:1] != (-1,)]
    if fixed:
        reason, remedy = f"'{fixed[0]}' has no dynamic first axis of its own", "Export it with one on every tensor."
        return 0, reason, [batching_off(request, reason, remedy)]
    reason = "no trial can show that each row keeps its own answer, since ONNX Runtime cannot run the model"
    if not asked:
        remedy = "Give --reference to have it tried, or set --max-batch-size if you know that it does."
        return 0, reason, [Finding("batching-unproven", "warning", name, f"Batching is off: {reason}.", remedy)]
    message, remedy = f"It batches on request: {reason}.", "Validation compares each row with that row sent alone."
    return (
        wanted_batch_size(request, axes, stated),
        "turned on by request, and not tried",
        [Finding("batching-unproven", "warning", name, message, remedy)],
    )


def _known_spans(axes: Axes, hints: Hints, request: ProbeRequest) -> Spans:
    """Return the spans of the inner axes whose size a weight dictates, or that the samples show."""
    spans = {
        dim: Span(size, size, size)
        for tensor in axes.inputs
        for axis, size in hints.axis_sizes(tensor).items()
        if isinstance(dim := (tensor.dims or ())[axis], str)
    }
    if request.data:
        dataset = Dataset(request.data, [tensor.tensor for tensor in axes.inputs])
        spans |= axes.observed(list(islice(dataset, _SAMPLES_READ)))
    return {name: span for name, span in spans.items() if name not in axes.leading}


def _rows(axes: Axes, given: Spans, stated: Sequence[Spans], batch_size: int) -> Spans:
    stated_rows = next((given[name] for name in axes.leading if name in given), None)
    if not batch_size:
        return {name: given.get(name) or stated_rows or Span(1, 1, DEFAULT_BATCH_SIZE) for name in axes.leading}
    return batch_spans(axes, stated_rows, stated, batch_size)
