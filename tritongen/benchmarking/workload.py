"""The requests of a benchmark, serialized once, and the check of replies that were given under load."""

import importlib
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any
from urllib.parse import quote, urlsplit

from tritonclient.utils import np_to_triton_dtype

from tritongen import progress
from tritongen.accuracy.judge import Judge, describe
from tritongen.accuracy.reference_stats import ReferenceStats
from tritongen.benchmarking.load.connection import Address
from tritongen.benchmarking.load.grpc_calls import framed, messages_in
from tritongen.benchmarking.load.http_calls import request_bytes
from tritongen.benchmarking.load.sequences import STAND_IN_ID, SequenceForm
from tritongen.benchmarking.shared_memory import Region, shared_region
from tritongen.data.arrays import Feed, join, to_bytes
from tritongen.errors import BadInput
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.sequences import one_sequence, play
from tritongen.records.checks import Bench
from tritongen.records.sequencing import Mark
from tritongen.server.client import new_sequence_id, outputs_of
from tritongen.targets.backends import backend

_MOST_REQUESTS, _MOST_BYTES = 64, 64 << 20
_LEAST_REQUESTS, _MOST_SECONDS = 4, 3
"""A slow model gets fewer distinct requests, since each is first sent alone."""
_LARGE_ROW = 32 << 10
"""From this many bytes in a row and its reply, moving the bytes costs more than handling the request."""


@dataclass(frozen=True)
class Workload:
    loaded: LoadedModel
    settings: Bench
    address: Address
    feeds: Sequence[Feed]
    requests: Sequence[bytes]
    answers: Sequence[Feed]
    """What the server answered to each request when it had no other load."""
    is_repeatable: bool
    """Do equal requests get equal answers? It is stored, since the requests that find out must not be measured."""
    region: Region | None
    sequences: SequenceForm | None = None

    @cached_property
    def bytes_per_request(self) -> int:
        """Return the size of the tensors in the first request and its reply."""
        return sum(len(to_bytes(array)) for array in (*self.feeds[0].values(), *self.answers[0].values()))

    @property
    def is_large(self) -> bool:
        return self.bytes_per_request >= _LARGE_ROW * self.settings.batch_size

    def meet_batch_sizes(self, concurrency: int) -> None:
        """Send each instance a batch of every size that this load can form. An open loop can form any size.

        TensorRT-RTX may stall for seconds at the first batch of a size, and a warm-up may never form a rare size.
        """
        loaded, rows, config = self.loaded, self.settings.batch_size, self.loaded.wire.config
        if not backend(config.backend).compiles_when_serving or not config.HasField("dynamic_batching"):
            return
        most_requests = min(loaded.request_inputs.usual_rows // rows, concurrency or config.max_batch_size)
        instances = sum(group.count * (len(group.gpus) or 1) for group in config.instance_group)
        shapes = {
            count: (count * rows, *(array.shape[1:] for array in self.feeds[0].values()))
            for count in range(2, most_requests + 1)
        }
        if not (new_counts := [count for count, shape in shapes.items() if shape not in loaded.met_shapes]):
            return
        with progress.step(f"Warming {loaded.subject.name} up for each batch size"):
            for requests in new_counts:
                feed = join([self.feeds[0]] * requests)
                for _ in range(instances):
                    loaded.send([feed])
        loaded.met_shapes.update(shapes.values())

    def check(self, replies: Sequence[tuple[int, bytes, Mapping[bytes, bytes]]]) -> tuple[int, str | None]:
        """Compare replies with the answers without load. Return how many were checked, and a fault if there is one."""
        if not self.is_repeatable or not replies:
            return 0, None
        outputs = replace(self.loaded.outputs, names=list(self.answers[0]))
        reference_stats = ReferenceStats(outputs, list(zip(self.feeds, self.answers, strict=True)))
        judge = Judge(outputs, self.loaded.limits, reference_stats)
        for index, body, headers in replies:
            reply = self.region.read(index) if self.region else self._decoded(body, headers)
            feed, answer = self.feeds[index], self.answers[index]
            judge.add(feed, reply, answer, partial(self.loaded.simulated_around, self.loaded.wire.inner(feed), answer))
        return len(replies), next((describe(score) for score in judge.scores() if not score.passed), None)

    def _decoded(self, body: bytes, headers: Mapping[bytes, bytes]) -> Feed:
        api = importlib.import_module(f"tritonclient.{self.address.protocol}")
        if self.address.is_streaming:
            messages = map(api.service_pb2.ModelStreamInferResponse.FromString, messages_in(body))
            responses = [outputs_of(api.InferResult(message.infer_response)) for message in messages]
            return self.loaded.wire.joined(responses)
        if self.address.protocol == "grpc":
            return outputs_of(api.InferResult(api.service_pb2.ModelInferResponse.FromString(body[5:])))
        size = headers.get(b"inference-header-content-length")
        return outputs_of(api.InferenceServerClient.parse_response_body(body, header_length=size and int(size)))


@contextmanager
def prepare(loaded: LoadedModel, settings: Bench, seconds: float = _MOST_SECONDS) -> Iterator[Workload]:
    """Yield the workload for a model. After `seconds`, it makes only the fewest distinct requests that will do."""
    subject = loaded.subject
    protocol = settings.protocol or loaded.client.protocol
    _check_settings(loaded, settings, protocol)
    length = settings.sequence_length if loaded.open_sequences else 1
    feeds, answers = _requests_and_answers(loaded, protocol, settings.batch_size, length, seconds)
    address = _address(loaded, protocol)
    client = loaded.clients[protocol]
    with ExitStack() as stack:
        region = None
        if settings.shared_memory != "none":
            region = stack.enter_context(shared_region(client, settings.shared_memory, feeds, answers))
        serialize = _grpc_request if protocol == "grpc" else _http_request
        requests = []
        for index, feed in enumerate(feeds):
            mark = Mark(STAND_IN_ID, start=index % length == 0, end=(index + 1) % length == 0)
            places = region.places(index) if region else None
            requests.append(serialize(loaded, address, feed, places, client.sequence_options(subject.name, mark)))
        is_varint = protocol == "grpc" and client.sequence_id_types.get(subject.name) is int
        sequences = SequenceForm(length, is_varint) if loaded.open_sequences else None
        yield Workload(loaded, settings, address, feeds, requests, answers, loaded.is_repeatable, region, sequences)


def _check_settings(loaded: LoadedModel, settings: Bench, protocol: str) -> None:
    name = loaded.subject.name
    if loaded.wire.is_decoupled and (protocol != "grpc" or settings.shared_memory != "none"):
        message = "It is decoupled, and such a model is measured only over gRPC, without shared memory."
        raise BadInput("option-invalid", name, message, "Leave --protocol and --shared-memory out.")
    if protocol not in loaded.clients:
        message = f"The server's URL is not for {protocol}."
        raise BadInput("option-invalid", "--protocol", message, "Give its other URL.")
    if settings.batch_size > (most_rows := loaded.request_inputs.usual_rows):
        message = f"A request of {settings.batch_size} rows is asked for, but it takes at most {most_rows}."
        raise BadInput("option-invalid", name, message, "Lower --batch-size.")
    if settings.shared_memory == "cuda" and any(entry.is_shape_tensor for entry in loaded.wire.config.input):
        message = "It takes a shape tensor, which Triton reads only from host memory."
        raise BadInput("option-invalid", name, message, "Use --shared-memory system.")


def _requests_and_answers(
    loaded: LoadedModel, protocol: str, rows: int, length: int, seconds: float
) -> tuple[list[Feed], list[Feed]]:
    """Return requests as they are sent, in whole sequences of `length`, and the idle server's answers to them."""
    feeds, answers = list[Feed](), list[Feed]()
    deadline = time.monotonic() + seconds
    for first_seed in range(0, min(_MOST_REQUESTS, len(loaded.request_inputs.pool) or max(16, 3 * length)), length):
        sequence = [loaded.request_inputs.make(rows, seed) for seed in range(first_seed, first_seed + length)]
        answers += play(loaded, one_sequence(sequence, new_sequence_id()), protocol)
        feeds += map(loaded.wire.request, sequence)
        is_large = len(feeds) * sum(array.nbytes for array in feeds[0].values()) >= _MOST_BYTES
        if is_large or (len(feeds) >= _LEAST_REQUESTS and time.monotonic() > deadline):
            break
    return feeds, answers


Places = Mapping[str, Mapping[str, Mapping[str, Any]]]
_PARAMETER_FIELDS = {str: "string_param", int: "int64_param", bool: "bool_param"}


def _address(loaded: LoadedModel, protocol: str) -> Address:
    endpoint, subject = loaded.endpoint, loaded.subject
    parts = urlsplit(f"//{getattr(endpoint, protocol)}")
    version = f"/versions/{subject.version}" if subject.version else ""
    path = f"{parts.path}/v2/models/{quote(subject.name)}{version}/infer"
    if protocol == "grpc":
        path = f"/inference.GRPCInferenceService/{'ModelStreamInfer' if loaded.wire.is_decoupled else 'ModelInfer'}"
    ca_cert = str(endpoint.ca_cert) if endpoint.ca_cert else None
    host, port, headers = parts.hostname or "", parts.port or 0, dict(endpoint.headers)
    return Address(protocol, host, port, path, headers, endpoint.tls, ca_cert, loaded.wire.is_decoupled)


def _grpc_request(
    loaded: LoadedModel, address: Address, feed: Feed, places: Places | None, sequence: Mapping[str, Any]
) -> bytes:
    from tritonclient.grpc import service_pb2

    request = service_pb2.ModelInferRequest(model_name=loaded.subject.name, model_version=loaded.subject.version)
    for key, value in sequence.items():
        setattr(request.parameters[key], _PARAMETER_FIELDS[type(value)], value)
    for name, array in feed.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        if not places:
            request.raw_input_contents.append(to_bytes(array))
    for role, tensors in (places or {}).items():
        for index, (name, parameters) in enumerate(tensors.items()):
            tensor = request.inputs[index] if role == "inputs" else request.outputs.add(name=name)
            for key, value in parameters.items():
                setattr(tensor.parameters[key], _PARAMETER_FIELDS[type(value)], value)
    return framed(request.SerializeToString())


def _http_request(
    loaded: LoadedModel, address: Address, feed: Feed, places: Places | None, sequence: Mapping[str, Any]
) -> bytes:
    from tritonclient import http

    inputs = [http.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)) for name, array in feed.items()]
    outputs = [http.InferRequestedOutput(name) for name in places["outputs"]] if places else None
    if places and outputs:
        all_places = [*places["inputs"].values(), *places["outputs"].values()]
        for tensor, place in zip([*inputs, *outputs], all_places, strict=True):
            tensor.set_shared_memory(*place.values())
    else:
        for tensor, array in zip(inputs, feed.values(), strict=True):
            tensor.set_data_from_numpy(array)
    body, json_size = http.InferenceServerClient.generate_request_body(inputs, outputs, **sequence)
    return request_bytes(address, body, json_size)
