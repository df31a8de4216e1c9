"""tritonclient over gRPC or HTTP behind one interface, with errors that say when the server has died."""

import importlib
import itertools
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tritongen import pbtxt
from tritongen.data.arrays import Feed
from tritongen.errors import Failed, ServerDown
from tritongen.records.sequencing import Mark
from tritongen.server.endpoint import Endpoint
from tritongen.server.logs import plain_error

REQUEST_TIMEOUT_S = 120.0
LOAD_TIMEOUT_S = 1800.0


_sequence_ids = itertools.count(random.SystemRandom().randrange(1, 1 << 23))


def new_sequence_id() -> int:
    """Return a new sequence id.

    Ids start at random, since others may use the same server, and are small enough that a model can take them as FP32.
    """
    return next(_sequence_ids)


class RequestFailed(Failed):
    """The server is alive, but refused this request or did not answer it."""


class Client:
    def __init__(self, endpoint: Endpoint, protocol: str | None = None) -> None:
        self.endpoint = endpoint
        self.protocol = protocol or endpoint.protocols[0]
        self.sequence_id_types: dict[str, type] = {}
        """The type of sequence id, `int` or `str`, of each model that takes sequences."""
        self.decoupled: set[str] = set()
        """The models that give any number of responses to a request, which only gRPC's streaming API carries."""
        self._api: Any = importlib.import_module(f"tritonclient.{self.protocol}")
        self._options: dict[str, Any] = {"headers": dict(endpoint.headers)}
        ca_cert = str(endpoint.ca_cert) if endpoint.ca_cert else None
        if self.protocol == "grpc":
            self._options["client_timeout"] = REQUEST_TIMEOUT_S
            # A proxy from the environment is never the way to a server that tritongen started.
            direct = [("grpc.enable_http_proxy", 0)] if endpoint.info.kind != "url" else []
            sizes = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]
            self._client = self._api.InferenceServerClient(
                endpoint.grpc, ssl=endpoint.tls, root_certificates=ca_cert, channel_args=sizes + direct
            )
        else:
            import gevent.ssl

            self._client = self._api.InferenceServerClient(
                endpoint.http,
                connection_timeout=10,
                network_timeout=REQUEST_TIMEOUT_S,
                ssl=endpoint.tls,
                ssl_context_factory=(lambda **_: gevent.ssl.create_default_context(cafile=ca_cert)),
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def metadata(self) -> dict[str, Any]:
        with self._translating_errors("Triton"):
            return self._json(self._client.get_server_metadata)

    def is_ready(self, model: str, version: str = "") -> bool:
        with suppress(RequestFailed), self._translating_errors(model):
            return bool(self._client.is_model_ready(model, version, **self._options))
        return False

    def config(self, model: str, version: str = "") -> pbtxt.Config:
        """Return the model's config, as the server completed it."""
        with self._translating_errors(model):
            fields = self._json(self._client.get_model_config, model, version)
        return pbtxt.from_mapping(fields.get("config", fields), allow_unknown=True)

    def statistics(self, model: str, version: str = "") -> dict[str, Any]:
        with self._translating_errors(model):
            return dict(self._json(self._client.get_inference_statistics, model, version)["model_stats"][-1])

    def request_counts(self) -> Counter[str]:
        """Return how many requests each loaded model has answered or refused, from clients and from other models."""
        counts = Counter[str]()
        with self._translating_errors("Triton"):
            for model in self._json(self._client.get_inference_statistics).get("model_stats", ()):
                for outcome in ("success", "fail"):
                    counts[model["name"]] += int(model.get("inference_stats", {}).get(outcome, {}).get("count", 0))
        return counts

    def load(self, model: str, config: str | None = None) -> float:
        """Load a model, and return the seconds that it took. `config` is JSON that overrides the model's own."""
        started = time.monotonic()
        options = self._options | ({"client_timeout": LOAD_TIMEOUT_S} if self.protocol == "grpc" else {})
        with self._translating_errors(model):
            self._client.load_model(model, config=config, **options)
        return time.monotonic() - started

    def unload(self, model: str, *, members: bool = True) -> None:
        with self._translating_errors(model):
            self._client.unload_model(model, unload_dependents=members, **self._options)

    def is_unloading(self, model: str) -> bool:
        with self._translating_errors(model):
            if self.protocol == "grpc":
                index = self._json(self._client.get_model_repository_index).get("models", ())
            else:
                index = self._client.get_model_repository_index(**self._options)
        return any(entry["name"] == model and entry.get("state") == "UNLOADING" for entry in index)

    def share(self, kind: str, name: str, handle: object, size: int) -> None:
        """Register a region of `system` or `cuda` shared memory."""
        with self._translating_errors(name):
            arguments = (name, handle, size) if kind == "system" else (name, handle, 0, size)
            getattr(self._client, f"register_{kind}_shared_memory")(*arguments, **self._options)

    def unshare(self, kind: str, name: str) -> None:
        with self._translating_errors(name):
            getattr(self._client, f"unregister_{kind}_shared_memory")(name, **self._options)

    def infer(self, model: str, version: str, feed: Feed, mark: Mark | None = None) -> Feed:
        """Send one request to a model that is not decoupled.

        If the model takes sequences, a request without a mark is a whole sequence.
        """
        with self._translating_errors(model):
            return outputs_of(self._client.infer(model, self._inputs(feed), version, **self._options_for(model, mark)))

    def responses(
        self, model: str, version: str, feeds: Sequence[Feed], marks: Sequence[Mark] = (), output: str | None = None
    ) -> list[list[Feed]]:
        """Return the responses to each request. All are in flight together, so that the server can batch them.

        With `output`, only that one is asked for.
        """
        wanted = [self._api.InferRequestedOutput(output)] if output else None
        marks_or_none: Sequence[Mark | None] = marks or [None] * len(feeds)
        requests = [
            {"model_name": model, "model_version": version, "inputs": self._inputs(feed), "outputs": wanted}
            | self.sequence_options(model, mark)
            for feed, mark in zip(feeds, marks_or_none, strict=True)
        ]
        with self._translating_errors(model):
            if model in self.decoupled:
                return self._over_a_stream(requests)
            if len(requests) == 1:
                return [[outputs_of(self._client.infer(**requests[0], **self._options))]]
            if self.protocol == "http":
                with ThreadPoolExecutor(len(requests)) as pool:
                    return [[reply] for reply in pool.map(self._infer_on_new_client, requests)]
            replies: list[Future[Any]] = [Future() for _ in requests]
            for request, reply in zip(requests, replies, strict=True):
                self._client.async_infer(callback=partial(_settle, reply), **request, **self._options)
            wait(replies)  # So that after one has failed, no other is still in flight.
            return [[outputs_of(reply.result())] for reply in replies]

    def class_names(self, model: str, version: str, feed: Feed, output: str, count: int) -> dict[int, str]:
        """Return each class's name, from Triton's classification extension, which answers `score:class:name`."""
        wanted = [self._api.InferRequestedOutput(output, class_count=count)]
        with self._translating_errors(model):
            reply = self._client.infer(model, self._inputs(feed), version, outputs=wanted, **self._options_for(model))
        parts = (item.decode(errors="replace").split(":", 2) for item in reply.as_numpy(output).flat)
        return {int(index): "".join(name).strip() for _, index, *name in parts}

    def ready_versions(self, model: str) -> list[int]:
        with self._translating_errors(model):
            return [int(version) for version in self._json(self._client.get_model_metadata, model).get("versions", ())]

    def _over_a_stream(self, requests: Sequence[dict[str, Any]]) -> list[list[Feed]]:
        responses: list[list[Feed]] = [[] for _ in requests]
        errors: list[Exception] = []

        def receive(result: Any, error: Exception | None) -> None:
            if error:
                errors.append(error)
            elif outputs := outputs_of(result):
                responses[int(result.get_response().id)].append(outputs)

        self._client.start_stream(receive, REQUEST_TIMEOUT_S, self._options["headers"])
        try:
            for index, request in enumerate(requests):
                self._client.async_stream_infer(**request, request_id=str(index))
        except BaseException:
            self._client.stop_stream(cancel_requests=True)
            raise
        self._client.stop_stream()  # Triton closes its side once every request has had its last response.
        if errors:
            raise errors[0]
        return responses

    def _infer_on_new_client(self, request: dict[str, Any]) -> Feed:
        import gevent

        try:
            with Client(self.endpoint, self.protocol) as client:  # The HTTP client belongs to one thread.
                return outputs_of(client._client.infer(**request, **self._options))
        finally:
            gevent.get_hub().destroy(destroy_loop=True)  # Or each thread would leave its event loop open.

    def sequence_options(self, model: str, mark: Mark | None) -> dict[str, Any]:
        """Return a request's sequence flags as tritonclient's keywords, which are also the request's parameters."""
        if model not in self.sequence_id_types:
            return {}
        number, start, end = mark or Mark(new_sequence_id(), start=True, end=True)
        return {"sequence_id": self.sequence_id_types[model](number), "sequence_start": start, "sequence_end": end}

    def _options_for(self, model: str, mark: Mark | None = None) -> dict[str, Any]:
        return self._options | self.sequence_options(model, mark)

    def _inputs(self, feed: Feed) -> list[Any]:
        inputs = []
        for name, array in feed.items():
            inputs.append(self._api.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
            inputs[-1].set_data_from_numpy(array)
        return inputs

    def _json(self, method: Any, *arguments: str) -> dict[str, Any]:
        return dict(method(*arguments, **self._options, **({"as_json": True} if self.protocol == "grpc" else {})))

    @contextmanager
    def _translating_errors(self, subject: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, InferenceServerException | OSError) and "http" not in type(error).__module__:
                raise
            answered = isinstance(error, InferenceServerException) and "UNAVAILABLE" not in str(error.status())
            if not answered:
                time.sleep(0.2)  # The connection breaks a moment before the process can be seen to have ended.
            if ending := self.endpoint.ending():
                raise ServerDown(
                    "server-died", subject, f"Triton {ending}", "Check its memory and the model."
                ) from error
            text = error.message() if isinstance(error, InferenceServerException) else str(error)
            if "Deadline Exceeded" in text or isinstance(error, TimeoutError):
                message = f"Triton gave no answer within {REQUEST_TIMEOUT_S:g} s."
                raise ServerDown("server-hung", subject, message, "Check its log, and the model's speed.") from error
            raise RequestFailed("request-failed", subject, plain_error(text or type(error).__name__)) from error


def outputs_of(result: Any) -> Feed:
    response = result.get_response()
    if isinstance(response, dict):
        names = [output["name"] for output in response["outputs"]]
    else:
        names = [output.name for output in response.outputs]
    return {name: result.as_numpy(name) for name in names}


def _settle(reply: "Future[Any]", result: Any, error: Exception | None) -> None:
    if error:
        reply.set_exception(error)
    else:
        reply.set_result(result)
