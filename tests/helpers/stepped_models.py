"""Small models that carry something from one step to the next, and Silero VAD."""

import subprocess
import sys
import zipfile

import numpy as np
import pytest
from filelock import FileLock
from onnx import TensorProto as T
from onnx import helper
from support import DOWNLOADS
from zoo import ints, io, model, op, rand

SILERO_VERSION = "6.3"


def lstm(seed=0):
    """As PyTorch exports it: the states have their batch on axis 1."""
    rng = np.random.default_rng(seed)
    nodes = [
        op("Transpose", "x", "by_time", perm=[1, 0, 2]),
        op("LSTM", ["by_time", "w", "r", "", "", "h0", "c0"], "all hn cn", hidden_size=6),
        op("Squeeze", "hn zero", "last"),
        op("MatMul", "last head", "y"),
    ]
    states = [1, "batch", 6]
    inputs = [io("x", ["batch", "frames", 4]), io("h0", states), io("c0", states)]
    outputs = [io("y", ["batch", 3]), io("hn", states), io("cn", states)]
    weights = {"w": 2 * rand(rng, 1, 24, 4), "r": 2 * rand(rng, 1, 24, 6), "head": rand(rng, 6, 3), "zero": ints(0)}
    return model(nodes, inputs, outputs, weights)


def running_mean():
    """Triton would swap its states, whose outputs sort otherwise than their inputs. One has only a batch axis."""
    nodes = [
        op("Add", "mem x", "mem_next"),
        op("Add", "mem_len one", "mem_len_next"),
        op("Cast", "mem_len_next", "count", to=T.FLOAT),
        op("Unsqueeze", "count one", "counts"),
        op("Div", "mem_next counts", "y"),
    ]
    inputs = [io("x", ["n", 4]), io("mem", ["n", 4]), io("mem_len", ["n"], T.INT64)]
    outputs = [io("y", ["n", 4]), io("mem_next", ["n", 4]), io("mem_len_next", ["n"], T.INT64)]
    return model(nodes, inputs, outputs, {"one": ints(1)})


def running_sum(scale=1.0):
    nodes = [op("Mul", "mem scale", "kept"), op("Add", "kept x", "mem_next"), op("Identity", "mem_next", "y")]
    ends = [[io(name, ["n", 4]) for name in names] for names in (("x", "mem"), ("y", "mem_next"))]
    return model(nodes, *ends, {"scale": np.float32(scale)})


def cell():
    """Its state is its only output."""
    return model([op("Add", "mem x", "mem_next")], [io("x", ["n", 4]), io("mem", ["n", 4])], [io("mem_next", ["n", 4])])


def controlled():
    """A sum that gains 100 at the start and 1,000 at the end. Triton cannot give `first` as it is."""
    nodes = [
        op("Cast", "first", "first_f", to=T.FLOAT),
        op("Unsqueeze", "first_f one", "first_2"),
        op("Mul", "first_2 hundred", "bonus"),
        op("Add", "mem x", "sum"),
        op("Add", "sum bonus", "mem_next"),
        op("Where", "last thousand nothing", "more"),
        op("Add", "mem_next more", "y"),
    ]
    inputs = [io("x", ["n", 4]), io("mem", ["n", 4]), io("first", ["n"], T.INT64), io("last", ["n", 1], T.BOOL)]
    weights = {"hundred": np.float32(100), "thousand": np.float32(1000), "nothing": np.float32(0), "one": ints(1)}
    return model(nodes, inputs, [io("y", ["n", 4]), io("mem_next", ["n", 4])], weights)


def decoder(mask_axis="past_sequence_length + sequence_length", seed=0):
    """One attention head with a cache of keys."""
    rng = np.random.default_rng(seed)
    nodes = [
        op("Gather", "table input_ids", "e"),
        op("Unsqueeze", "e one", "q"),
        op("Concat", "past_key_values.0.key q", "present.0.key", axis=2),
        op("Transpose", "present.0.key", "kt", perm=[0, 1, 3, 2]),
        op("MatMul", "q kt", "s"),
        op("Cast", "attention_mask", "mf", to=T.FLOAT),
        op("Sub", "mf f1", "m0"),
        op("Mul", "m0 big", "m1"),
        op("Unsqueeze", "m1 onetwo", "m2"),
        op("Add", "s m2", "sm"),
        op("Softmax", "sm", "p"),
        op("MatMul", "p present.0.key", "ctx"),
        op("Squeeze", "ctx one", "c3"),
        op("MatMul", "c3 head", "logits"),
    ]
    inputs = [
        io("input_ids", ["batch_size", "sequence_length"], T.INT64),
        io("attention_mask", ["batch_size", mask_axis], T.INT64),
        io("past_key_values.0.key", ["batch_size", 1, "past_sequence_length", 8]),
    ]
    outputs = [io("logits", ["batch_size", "sequence_length", 50]), io("present.0.key", ["batch_size", 1, "all", 8])]
    weights = {"table": 4 * rand(rng, 50, 8), "head": rand(rng, 8, 50), "one": ints(1), "onetwo": ints(1, 2)}
    return model(nodes, inputs, outputs, weights | {"f1": np.float32(1), "big": np.float32(1e4)})


def with_stacked_cache(source):
    """A decoder whose cache has the batch on its second axis, as in GPT-2's `[2, batch, heads, past, size]`."""
    graph = source.graph
    graph.node.insert(0, op("Squeeze", "past_0 zero", "past_key_values.0.key"))
    graph.node.append(op("Unsqueeze", "present.0.key zero", "present_0"))
    graph.initializer.append(helper.make_tensor("zero", T.INT64, [1], [0]))
    graph.input[-1].CopyFrom(io("past_0", [1, "batch_size", 1, "past_sequence_length", 8]))
    graph.output[-1].CopyFrom(io("present_0", [1, "batch_size", 1, "all", 8]))
    return source


def with_reset(source, state):
    """The same model, but with zeros for this state whatever it is given."""
    wrong = type(source)()
    wrong.CopyFrom(source)

    def rename(graph):
        for node in graph.node:
            node.input[:] = ["forgotten" if name == state else name for name in node.input]
            for attribute in (attribute for attribute in node.attribute if attribute.HasField("g")):
                rename(attribute.g)

    rename(wrong.graph)
    wrong.graph.node.insert(0, helper.make_node("Sub", [state, state], ["forgotten"]))
    return wrong


def silero():
    """From its wheel, which is not installed, since it needs torch."""
    path = DOWNLOADS / f"silero_vad-{SILERO_VERSION}.onnx"
    with FileLock(f"{path}.lock"):
        if not path.exists():
            download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", DOWNLOADS]
            if subprocess.run([*download, f"silero-vad=={SILERO_VERSION}"]).returncode:
                pytest.skip("silero-vad cannot be downloaded")
            with zipfile.ZipFile(next(DOWNLOADS.glob(f"silero_vad-{SILERO_VERSION}-*.whl"))) as wheel:
                path.write_bytes(wheel.read("silero_vad/data/silero_vad.onnx"))
    return path


def voice(chunks, seed=0):
    """Synthetic vowels between pauses at 16 kHz, in Silero's chunks: 512 new samples after the last 64."""
    rng, time = np.random.default_rng(seed), np.arange(64 + 512 * chunks) / 16000
    pitch = rng.uniform(100, 180) * (1 + 0.15 * np.sin(2 * np.pi * rng.uniform(1, 3) * time))
    phase, glide = 2 * np.pi * np.cumsum(pitch) / 16000, np.sin(2 * np.pi * rng.uniform(2, 4) * time)
    formants = [550 + 200 * glide, 1500 - 400 * glide, 2500]
    sound = sum(
        np.sin(n * phase) / n * sum(1 / (1 + ((n * pitch - formant) / 90) ** 2) for formant in formants)
        for n in range(1, 30)
    )
    speaks = np.sin(2 * np.pi * 0.7 * time + rng.uniform(0, 6)) > -0.2
    audio = sound * speaks * (0.6 + 0.4 * glide) + 0.003 * rng.standard_normal(time.size)
    return np.stack([audio[start : start + 576] for start in range(0, 512 * chunks, 512)]).astype(np.float32)
