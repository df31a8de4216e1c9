"""Turns Triton's tensor traces into a recording. Each model gets the requests that were traced under its name."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from tritonclient.utils import np_to_triton_dtype

from tritongen.data.arrays import Feed
from tritongen.data.trace_format import TracedRequest, traced_requests
from tritongen.data.traces import WITH_NAMES
from tritongen.errors import BadInput
from tritongen.progress import log
from tritongen.recording.exchanges import Exchange
from tritongen.recording.folder import UNKNOWN_DIGEST, OpenRecording, RecordingWriter
from tritongen.records.interface import Tensor
from tritongen.records.recording import RecordedModel
from tritongen.records.results import ServedModel
from tritongen.repository.listing import StoredModel

_Key = tuple[str, int]
"""A model's name and version."""


def recording_of_traces(
    path: Path, files: Sequence[Path], models: Sequence[StoredModel], folder: Path
) -> OpenRecording:
    """Write the traces as a recording.

    A model that takes sequences is left out, since a trace does not say which requests belong to a sequence.
    """
    parts = [part for model in models for part in (model, *model.members)]
    names = {part.name for part in parts if not _takes_sequences(part)}
    seen: dict[_Key, Counter[frozenset[str]]] = defaultdict(Counter)
    for key, request in _answered(files, names):
        seen[key][_outputs_with_values(request)] += 1
    # Clients can ask for different outputs. The requests with the set that has most values are used.
    wanted = {key: max(counts, key=lambda names: len(names) * counts[names]) for key, counts in seen.items()}
    writer = RecordingWriter(folder, is_traced=True)
    for key, request in _answered(files, names):
        if _outputs_with_values(request) >= wanted[key]:
            exchange = _exchange(path, request, wanted[key])
            writer.add(writer.models.get(key) or _described(key, exchange), [exchange])
    if not writer.models:
        message = "It holds no request with inputs and outputs to a model of this repository."
        raise BadInput("recording-invalid", path, message, f"{WITH_NAMES}.")
    for key, model in writer.models.items():
        log.info("%s: using %d of the %d requests to '%s'.", path, model.requests, seen[key].total(), model.name)
    return writer.close()


def _takes_sequences(model: StoredModel) -> bool:
    return any(part.config.HasField("sequence_batching") for part in (model, *model.steps))


def _answered(files: Sequence[Path], names: set[str]) -> Iterator[tuple[_Key, TracedRequest]]:
    for file in files:
        for request in traced_requests(file):
            is_whole = not request.is_cut and request.has_input_values and _outputs_with_values(request)
            if request.model in names and request.model and is_whole:
                yield (request.model, request.version), request


def _outputs_with_values(request: TracedRequest) -> frozenset[str]:
    return frozenset(name for response in request.responses for name, tensor in response.items() if tensor.has_values)


def _exchange(path: Path, request: TracedRequest, outputs: frozenset[str]) -> Exchange:
    try:
        responses = [
            {name: response[name].array() for name in response if name in outputs} for response in request.responses
        ]
        return Exchange({name: tensor.array() for name, tensor in request.inputs.items()}, responses)
    except ValueError as error:
        message = f"A tensor of request {request.id} cannot be read: {error}."
        raise BadInput("data-invalid", path, message, "Record the server with `validate --record`.") from error


def _described(key: _Key, exchange: Exchange) -> RecordedModel:
    outputs = {name: array for response in exchange.responses for name, array in response.items()}
    interface = ServedModel(
        name=key[0], max_batch_size=0, batching="unknown", inputs=_tensors(exchange.request), outputs=_tensors(outputs)
    )
    # The trace does not say where the model ran. A GPU's rounding also covers that of the six digits.
    return RecordedModel(
        name=key[0],
        version=key[1],
        file="unwritten",
        digest=UNKNOWN_DIGEST,
        interface=interface,
        arithmetic="tf32",
        requests=0,
        sample_origin="real",
    )


def _tensors(arrays: Feed) -> tuple[Tensor, ...]:
    return tuple(Tensor(name=name, datatype=np_to_triton_dtype(a.dtype), shape=a.shape) for name, a in arrays.items())
