"""Seeded sequences of releases, under a polling Triton with clients, and with a new replica after each step.

Release N multiplies by N in its first step and by 1000 N in its second, so an answer shows which releases it met.
"""

import os
import random
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
from releases import ONES, from_spec, linear
from support import wait_for

import tritongen
from tritongen.files.stores import FileStore, Pending
from tritongen.repository.store import Store
from tritongen.server.binary import binary_server
from tritongen.server.client import Client
from tritongen.server.embedded import Runtimes, prepare
from tritongen.server.launch import Launch

KINDS = ("plain", "slow", "nested")
SLOW_STEP = """import time
import triton_python_backend_utils as pb

class TritonPythonModel:
    def initialize(self, args):
        time.sleep({seconds})

    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("h", {number} * one.inputs()[0].as_numpy())]) for one in requests]
"""


@cache
def built(folder, kind, number, load_seconds=3):
    """A repository whose model `top` answers 1000 * number ** 2."""
    folder = folder / f"{kind}{number}"
    folder.mkdir(parents=True)

    def scaling(name, factor, tensors):
        return {name: {"source": linear(folder / f"{name}.onnx", factor * np.eye(4), tensors), "instances": 1}}

    if kind == "plain":
        return from_spec(folder, "r", models=scaling("top", 1000 * number**2, ("x", "y")))
    second = scaling("second", 1000 * number, ("h", "y"))
    if kind == "nested":
        ensembles = {
            "inner": {"steps": [{"model": "first"}]},
            "top": {"steps": [{"model": "inner"}, {"model": "second"}]},
        }
        return from_spec(folder, "r", models=scaling("first", number, ("x", "h")) | second, ensembles=ensembles)
    (folder / "first.py").write_text(SLOW_STEP.format(seconds=load_seconds, number=number))
    config = {
        role: {"name": name, "data_type": "TYPE_FP32", "dims": [4]} for role, name in (("input", "x"), ("output", "h"))
    }
    first = {"first": {"source": "first.py", "config": {"max_batch_size": 8, **config}}}
    ensembles = {"top": {"steps": [{"model": "first"}, {"model": "second"}]}}
    return from_spec(folder, "r", models=second, python_models=first, ensembles=ensembles)


@contextmanager
def mounted(folder):
    """Makes a folder a mount point, as a volume is."""
    folder.mkdir(parents=True)
    subprocess.run(["mount", "--bind", folder, folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def triton_on(destination, mode):
    """Triton exits as it starts unless every model of the destination loads."""
    # Triton takes the address of a store that is not Amazon's from the path.
    place = str(destination).replace("s3://", f"s3://{os.environ.get('AWS_ENDPOINT_URL')}/")

    class Reading(Launch):
        def arguments(self, _, *given):
            flags = [flag.replace("=explicit", f"={mode}") for flag in super().arguments(place, *given)]
            return [*flags, *["--repository-poll-secs=1"] * (mode == "poll")]

    command, variables, _ = prepare(Runtimes())
    with binary_server(command, Reading(Path()), os.environ | variables) as endpoint, Client(endpoint) as client:
        yield client


def release_in(client):
    """The number of the release that answers. It is not a whole one if the request met two."""
    return round(float(client.infer("top", "", ONES)["y"][0, 0] / 1000) ** 0.5, 3)


@dataclass
class Load:
    seen: list = field(default_factory=list)
    failures: list = field(default_factory=list)

    @property
    def mixed(self):
        return [number for number in self.seen if number != int(number)]


@contextmanager
def under_load(destination, interval=0.02):
    load, done = Load(), threading.Event()
    with triton_on(destination, "poll") as client:

        def ask():
            while not done.wait(interval):
                try:
                    load.seen.append(release_in(client))
                except tritongen.TritongenError as error:
                    load.failures.append(str(error))

        asking = threading.Thread(target=ask)
        asking.start()
        try:
            yield load
        finally:
            done.set()
            asking.join()


def with_fault(fault, write, command, *arguments):
    """Runs a command in this process, of which the given write is refused, or is where the process is killed."""
    left = [write]

    def counted(function):
        def wrapper(*given):
            left[0] -= 1
            if left[0] == -1 and fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if left[0] == -1:
                raise OSError("The write was refused.")
            return function(*given)

        return wrapper

    def send(place, key, content, send=FileStore.send):
        pending = send(place, key, content)
        return Pending(counted(pending.commit), pending.discard)

    FileStore.send, Store.swap = send, counted(Store.swap)
    FileStore.put, FileStore.copy, FileStore.remove = map(counted, (FileStore.put, FileStore.copy, FileStore.remove))
    run(command, *arguments)


def run(command, *arguments):
    if command == "publish":
        results = tritongen.publish(*arguments, unvalidated=True)
    else:
        results = tritongen.rollback(*arguments, name="top")
    assert results.passed, results.findings


def live_release(destination):
    (top,) = tritongen.status(destination, name="top").live
    return top.history[0].number


def play(seed, kind, destination, folder, load, numbers, steps=2):
    """Plays one sequence on a destination that serves the last of `numbers`. Returns the number of replicas started."""
    pick, replicas = random.Random(seed), 0
    for _ in range(steps):
        is_rollback = len(numbers) > 1 and pick.random() < 0.4
        after = numbers[:-1] if is_rollback else [*numbers, live_release(destination) + 1]
        command = ["rollback", destination] if is_rollback else ["publish", built(folder, kind, after[-1]), destination]
        fault, before = pick.choice([None, "kill", "refuse"]), live_release(destination)
        if fault:
            write = pick.randrange(3 if Path(destination).is_dir() and not os.path.ismount(destination) else 14)
            subprocess.run([sys.executable, __file__, fault, str(write), *map(str, command)], capture_output=True)
            with triton_on(destination, "none") as client:
                assert release_in(client) in (numbers[-1], after[-1])
            replicas += 1
        if not is_rollback or live_release(destination) == before or _is_unfinished(destination):
            run(*command)
        numbers[:] = after
        wait_for(lambda: load.seen[-1:] == numbers[-1:], 120)
    with triton_on(destination, "none") as client:
        assert release_in(client) == numbers[-1]
    return replicas + 1


def _is_unfinished(destination):
    return bool(tritongen.status(destination).findings)


if __name__ == "__main__":
    with_fault(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])
