"""The file of one recorded model: its requests, each followed by its responses, as messages of Triton's gRPC protocol.

It is written and read as a stream, so its size does not decide how much memory that takes.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from google.protobuf import proto
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2
from tritonclient.utils import deserialize_bytes_tensor, np_to_triton_dtype

from tritongen.data.arrays import Feed, is_identical, numpy_type, to_bytes
from tritongen.errors import BadInput

Responses = Sequence[Feed]
"""The responses to one request. Only a decoupled model gives more or fewer than one."""


class Exchange(NamedTuple):
    request: Feed
    responses: Responses
    repeated: Responses | None = None
    """The responses to the same request, if it was sent a second time."""
    is_sample: bool = True
    """False for a request that only tries a size, and so says nothing about the loss on real inputs."""

    @property
    def differs_from_itself(self) -> bool:
        return self.repeated is not None and not are_identical(self.responses, self.repeated)


Conversation = Sequence[Exchange]
"""The steps of one sequence. For a model that takes no sequences, one exchange."""


def are_identical(first: Responses, second: Responses) -> bool:
    return len(first) == len(second) and all(map(is_identical, first, second))


def write_conversation(file: IO[bytes], conversation: Conversation) -> None:
    for index, exchange in enumerate(conversation):
        request = service_pb2.ModelInferRequest()
        _fill(request.inputs, request.raw_input_contents, exchange.request)
        request.parameters["sample"].bool_param = exchange.is_sample
        request.parameters["sequence_end"].bool_param = index == len(conversation) - 1
        request.parameters["responses"].int64_param = len(exchange.responses)
        if exchange.repeated is not None:
            request.parameters["repeated_responses"].int64_param = len(exchange.repeated)
        proto.serialize_length_prefixed(request, file)  # type: ignore[arg-type]
        for outputs in (*exchange.responses, *(exchange.repeated or ())):
            response = service_pb2.ModelInferResponse()
            _fill(response.outputs, response.raw_output_contents, outputs)
            proto.serialize_length_prefixed(response, file)  # type: ignore[arg-type]


def read_conversations(path: Path) -> Iterator[Conversation]:
    conversation: list[Exchange] = []
    with path.open("rb") as file:
        while entry := _read_exchange(file, path):
            exchange, is_end = entry
            conversation.append(exchange)
            if is_end:
                yield conversation
                conversation = []


def _read_exchange(file: Any, path: Path) -> tuple[Exchange, bool] | None:
    """Return the next exchange, and whether it ends its conversation. None at the end of the file."""

    def responses(count: int) -> Responses:
        messages = [proto.parse_length_prefixed(service_pb2.ModelInferResponse, file) for _ in range(count)]
        feeds = [_arrays(message.outputs, message.raw_output_contents) for message in messages if message is not None]
        if len(feeds) < count:
            raise ValueError("it ends before a request's responses")
        return feeds

    try:
        request = proto.parse_length_prefixed(service_pb2.ModelInferRequest, file)
        if request is None:
            return None
        parameters = request.parameters
        first = responses(parameters["responses"].int64_param)
        second = responses(parameters["repeated_responses"].int64_param) if "repeated_responses" in parameters else None
        feed = _arrays(request.inputs, request.raw_input_contents)
        return Exchange(feed, first, second, parameters["sample"].bool_param), parameters["sequence_end"].bool_param
    except (DecodeError, ValueError, KeyError) as error:
        message = f"This is not a file of requests and responses: {error}."
        raise BadInput("recording-invalid", path, message, "Restore it, or record again.") from error


def _fill(tensors: Any, contents: Any, arrays: Feed) -> None:
    for name, array in arrays.items():
        tensors.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        contents.append(to_bytes(array))


def _arrays(tensors: Any, contents: Sequence[bytes]) -> Feed:
    arrays = {}
    for tensor, content in zip(tensors, contents, strict=True):
        if tensor.datatype == "BYTES":
            values = deserialize_bytes_tensor(content)
        else:
            values = np.frombuffer(content, numpy_type(tensor.datatype))
        arrays[tensor.name] = values.reshape(tensor.shape)
    return arrays
