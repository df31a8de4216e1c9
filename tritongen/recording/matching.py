"""Finds a served model's entry in a recording, and checks that the recorded requests still fit the model."""

from tritongen.comparison.changes import broken_interface
from tritongen.errors import BadInput
from tritongen.findings import Finding
from tritongen.inference.loaded import LoadedModel
from tritongen.recording.folder import OpenRecording
from tritongen.records.recording import RecordedModel
from tritongen.records.results import ServedModel


def recorded_version(recording: OpenRecording, loaded: LoadedModel, *, is_default: bool) -> RecordedModel | None:
    """Return the recording of the loaded version.

    A default version that is newer than all those recorded gets the latest recording, since that is what clients got
    then.
    """
    versions = recording.versions_of(loaded.subject.name)
    if is_default and versions and loaded.version > max(versions):
        return versions[max(versions)]
    return versions.get(loaded.version)


def check_interface(recording: OpenRecording, recorded: RecordedModel, loaded: LoadedModel) -> list[Finding]:
    """Raise unless the requests can be carried over. Return a warning if that changes their types."""
    old, new, title = recorded.interface, loaded.wire.interface, loaded.subject.title
    if recording.index.is_traced:
        # A trace shows single requests, with the states and controls that Triton adds, and not what the model allows.
        inputs = {tensor.name for tensor in new.inputs}
        old = old.updated(inputs=tuple(tensor for tensor in old.inputs if tensor.name in inputs))
        old, new = _with_tensors(old, shape=()), _with_tensors(new, shape=())
    faults = list(broken_interface(old, new)) if any(broken_interface(_as_int64(old), _as_int64(new))) else []
    if recorded.takes_sequences != bool(loaded.open_sequences):
        faults.append("it took sequences" if recorded.takes_sequences else "it took no sequences")
    if faults:
        message = f"Its recording is of another interface: {'; '.join(faults)}."
        raise BadInput("recording-mismatch", title, message, "Give a recording of this model, or restore its config.")
    if changes := list(broken_interface(old, new)):
        message = f"The requests were carried over to its new types: {'; '.join(changes)}."
        return [Finding("interface-changed", "warning", title, message, "Its clients must use the new types too.")]
    return []


def _as_int64(model: ServedModel) -> ServedModel:
    """Declare INT32 tensors as INT64. TensorRT 8 binds an INT64 tensor as INT32, and TensorRT 10 as INT64."""
    inputs, outputs = (
        tuple(tensor.updated(datatype="INT64") if tensor.datatype == "INT32" else tensor for tensor in tensors)
        for tensors in (model.inputs, model.outputs)
    )
    return model.updated(inputs=inputs, outputs=outputs)


def _with_tensors(model: ServedModel, **fields: object) -> ServedModel:
    inputs, outputs = (
        tuple(tensor.updated(**fields) for tensor in tensors) for tensors in (model.inputs, model.outputs)
    )
    return model.updated(inputs=inputs, outputs=outputs)
