"""Models to release, and a Triton that polls a destination while a client keeps asking."""

import json
import os
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import zoo
from support import wait_for

import tritongen
from tritongen.files.cache import cache_entry
from tritongen.server.binary import binary_server
from tritongen.server.client import Client
from tritongen.server.embedded import Runtimes, prepare
from tritongen.server.launch import Launch

CLASSES = ["ant", "bee", "cat", "dog"]
ONES = {"x": np.ones((1, 4), np.float32)}


def linear(path, weights, names=("x", "y")):
    weights = np.asarray(weights, np.float32)
    ends = [[zoo.io(name, ["N", size])] for name, size in zip(names, weights.shape, strict=True)]
    onnx.save(zoo.model([zoo.op("MatMul", [names[0], "w"], [names[1]])], *ends, {"w": weights}), path)
    return path


def scaling(folder, factor, **options):
    """A repository whose model `m` multiplies by a factor."""
    source, repository = linear(folder / f"times{factor}.onnx", factor * np.eye(4)), folder / f"r{factor}"
    assert tritongen.build(source, repository, name="m", backend="onnxruntime", **options).passed
    return repository


def from_spec(folder, name, **spec):
    (folder / f"{name}.yaml").write_text(json.dumps({"backend": "onnxruntime", **spec}, default=str))
    results = tritongen.build(folder / f"{name}.yaml", folder / name)
    assert results.passed, results.findings
    return folder / name


def pipeline(folder, first, second):
    """An ensemble `both`, of two steps that each multiply by a factor."""
    steps = {"first": (first, ("x", "h")), "second": (second, ("h", "y"))}
    models = {
        name: {"source": linear(folder / f"{name}{factor}.onnx", factor * np.eye(4), names), "instances": 1}
        for name, (factor, names) in steps.items()
    }
    ensembles = {"both": {"steps": [{"model": name} for name in steps]}}
    return from_spec(folder, f"p{first}-{second}", models=models, ensembles=ensembles)


def trained(folder, name, weights, classes=CLASSES):
    """A validated classifier `m`. With the identity for its weights, it is right on every sample."""
    labels = np.arange(200) % 4
    x = 3 * np.eye(4)[labels] + np.random.default_rng(0).uniform(0, 1, (200, 4))
    np.savez(folder / "samples.npz", x=x.astype(np.float32), labels=labels)
    (folder / f"{name}.txt").write_text("\n".join(classes))
    model = {"source": linear(folder / f"{name}.onnx", weights), "labels": f"{name}.txt", "data": "samples.npz"}
    repository = from_spec(folder, name, models={"m": model | {"instances": 1}})
    assert tritongen.validate(repository).passed
    return repository


def served(destination):
    return {live.model: list(live.versions) for live in tritongen.status(destination).live}


@contextmanager
def polled(destination, model):
    """Yields the first values of the answers so far. It fails if any request does."""
    # Triton takes the address of a store that is not Amazon's from the path.
    place = str(destination).replace("s3://", f"s3://{os.environ.get('AWS_ENDPOINT_URL')}/")

    class Polling(Launch):
        def arguments(self, _, *given):
            flags = [flag.replace("=explicit", "=poll") for flag in super().arguments(place, *given)]
            return [*flags, "--repository-poll-secs=1"]

    command, variables, _ = prepare(Runtimes())
    seen, failures, done, launch = [], [], threading.Event(), Polling(Path())
    with binary_server(command, launch, os.environ | variables) as endpoint, Client(endpoint) as client:

        def ask():
            while not done.wait(0.01):
                try:
                    seen.append(round(float(client.infer(model, "", ONES)["y"][0, 0]), 3))
                except tritongen.TritongenError as error:
                    failures.append(error)

        wait_for(lambda: client.is_ready(model))
        asking = threading.Thread(target=ask)
        asking.start()
        try:
            yield seen
        finally:
            done.set()
            asking.join()
            # pytest shows this if the test fails. The log goes with the server.
            print(failures[:3], cache_entry("servers", f"{launch.server_id}.log").read_text(errors="replace"))
    assert not failures, failures[:3]
