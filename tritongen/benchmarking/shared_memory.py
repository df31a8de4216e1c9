"""One region of system or CUDA shared memory with every request's inputs, and room for its outputs."""

import base64
import ctypes
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritongen.data.arrays import Feed, to_bytes
from tritongen.errors import BadInput, Failed, Unavailable
from tritongen.processes import guard
from tritongen.server.client import Client, RequestFailed
from tritongen.server.launch import ALLOW_SHARED_MEMORY

_ALIGNMENT = 256


@dataclass(frozen=True)
class Region:
    name: str
    layout: Sequence[dict[str, dict[str, tuple[int, int]]]]
    """For each request, role and tensor: the size and the offset."""
    answers: Sequence[Feed]
    content: Callable[[int, int], bytes]

    def places(self, index: int) -> dict[str, dict[str, dict[str, Any]]]:
        """Return Triton's shared memory parameters for each input and each output of a request."""
        keys = ("shared_memory_region", "shared_memory_byte_size", "shared_memory_offset")
        return {
            role: {name: dict(zip(keys, (self.name, *span), strict=True)) for name, span in tensors.items()}
            for role, tensors in self.layout[index].items()
        }

    def read(self, index: int) -> Feed:
        """Return the outputs that the server last wrote for a request."""
        spans = self.layout[index]["outputs"]
        return {
            name: np.frombuffer(self.content(*spans[name]), expected.dtype).reshape(expected.shape)
            for name, expected in self.answers[index].items()
        }


@contextmanager
def shared_region(client: Client, kind: str, feeds: Sequence[Feed], answers: Sequence[Feed]) -> Iterator[Region]:
    if any(array.dtype == object for array in answers[0].values()):
        raise BadInput("option-invalid", "--shared-memory", "String outputs have no fixed size.", "Leave it out.")
    name = f"tritongen_{uuid.uuid4().hex[:12]}"
    content, layout = bytearray(), []
    for feed, answer in zip(feeds, answers, strict=True):
        layout.append({"inputs": dict[str, tuple[int, int]](), "outputs": {}})
        for role, arrays in (("inputs", feed), ("outputs", answer)):
            for tensor, array in arrays.items():
                raw = to_bytes(array) if role == "inputs" else bytes(array.nbytes)
                layout[-1][role][tensor] = len(raw), len(content)
                content += raw + bytes(-len(raw) % _ALIGNMENT)
    with ExitStack() as stack:
        allocate = _allocate_system if kind == "system" else _allocate_cuda
        read, handle = allocate(stack, name, content)
        try:
            client.share(kind, name, handle, len(content))
        except RequestFailed as error:
            message = f"Triton cannot use {kind} shared memory: {error.finding.message}"
            remedy = "The server must be on this machine and share its IPC namespace, and its GPU for CUDA."
            if ALLOW_SHARED_MEMORY in message:
                remedy = f"Have it started with {ALLOW_SHARED_MEMORY}, or measure with --shared-memory none."
            raise Unavailable("shared-memory-unavailable", "Triton", message, remedy) from error
        try:
            yield Region(name, layout, answers, read)
        finally:
            with suppress(Failed):
                client.unshare(kind, name)


def _allocate_system(stack: ExitStack, name: str, content: bytearray) -> tuple[Callable[[int, int], bytes], object]:
    stack.enter_context(guard(remove=[f"/dev/shm/{name}"]))
    file = stack.enter_context(open(f"/dev/shm/{name}", "x+b", opener=lambda path, flags: os.open(path, flags, 0o600)))  # noqa: SIM115
    file.write(content)
    file.flush()
    return lambda size, offset: os.pread(file.fileno(), size, offset), f"/{name}"


def _allocate_cuda(stack: ExitStack, name: str, content: bytearray) -> tuple[Callable[[int, int], bytes], object]:
    try:
        from cuda.bindings import driver

        from tritongen.server.backends.cuda_memory import call, open_device

        open_device(0)
        pointer = int(call(driver.cuMemAlloc, len(content)))
    except (ImportError, RuntimeError) as error:
        message = f"CUDA shared memory cannot be made here: {error}"
        remedy = "It needs a GPU, and `pip install cuda-bindings`."
        raise Unavailable("shared-memory-unavailable", "CUDA", message, remedy) from error
    stack.callback(driver.cuMemFree, pointer)
    call(driver.cuMemcpyHtoD, pointer, content, len(content))

    def read(size: int, offset: int) -> bytes:
        buffer = bytearray(size)
        call(driver.cuMemcpyDtoH, buffer, pointer + offset, size)
        return bytes(buffer)

    handle = call(driver.cuIpcGetMemHandle, pointer)
    return read, base64.b64encode(ctypes.string_at(handle.getPtr(), 64))
