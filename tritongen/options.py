"""Every option that commands share, each declared once.

A key of `Options` is the keyword that the Python functions take, and for most it is the spec's key too. Its `Flag` says
how the command line spells it, and which commands have it. This module imports nothing heavy, since `--help` reads it.
"""

import os
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypedDict

from tritongen.precisions import PRECISIONS

StrPath: TypeAlias = str | os.PathLike[str]
Sources: TypeAlias = StrPath | Sequence[StrPath]


class Topic(StrEnum):
    """The groups of `--help`, in their order."""

    FIRST = "Start here"
    MODEL = "The model"
    ACCURACY = "Accuracy"
    PRECISION = "Lower precision"
    PLANS = "Building plans"
    FLEET = "Other machines"
    SERVER = "The server"
    SPEED = "Speed"
    OUTPUT = "Output"


@dataclass(frozen=True)
class Flag:
    usage: str
    """The flag and its value, as in `--shape NAME=SHAPE`. A flag without a value is a switch."""
    help: str
    topic: Topic
    commands: str
    """The names of the commands that have the flag, with spaces between."""
    type: Any = str
    key: str | None = None
    """For a keyword that holds a group, the key inside it: `--seconds` is `bench: {max_seconds: ...}`."""

    @property
    def name(self) -> str:
        return self.usage.partition(" ")[0]


@dataclass(frozen=True)
class AlsoInPython:
    """Names the commands whose Python function takes a keyword, although the command has no flag for it."""

    commands: str


_PRECISIONS = ", ".join(PRECISIONS)
_BUILD = "run build upgrade"
_TEST = "validate bench tune"
_MEASURE = "run bench tune upgrade"
_CONNECT = f"run {_TEST} upgrade"
_ONE_MODEL = f"serve {_TEST} explain publish"
_VERIFY = "publish rollback status"
_WITH_RELEASE = f"run build serve {_TEST} doctor"


# fmt: off
class Options(TypedDict, total=False):
    """The shared keywords. One that is None or left out keeps what the spec or the repository's record says."""

    backend: Annotated[str | None,
        Flag("--backend NAME", "onnxruntime, tensorrt or tensorrt_rtx.", Topic.FIRST, f"{_BUILD} init"),
        AlsoInPython("matrix")]
    precision: Annotated[str | Sequence[str] | None,
        Flag("--precision LIST", f"{_PRECISIONS} or auto.", Topic.FIRST, "run build", list[str]),
        Flag("--precision LIST", f"{_PRECISIONS}.", Topic.FIRST, "upgrade", list[str]),
        Flag("--precision TYPE", "That of a plan which tritongen did not build.", Topic.ACCURACY, "validate"),
        AlsoInPython("matrix")]
    data: Annotated[StrPath | None,
        Flag("--data FILE", "Samples: an array for each input.", Topic.FIRST, f"{_BUILD} init {_TEST}", Path)]
    triton: Annotated[str | None,
        Flag("--triton YY.MM", "The Triton release that serves.", Topic.FIRST, f"{_WITH_RELEASE} init lint matrix"),
        AlsoInPython("upgrade")]
    arch: Annotated[str | Sequence[str] | None,
        Flag("--arch LIST", "GPUs: sm89, 8.9 or L4.", Topic.FIRST, f"{_BUILD} init explain matrix", list[str]),
        Flag("--arch LIST", "The fleet's GPUs; each must have a plan.", Topic.FIRST, "lint", list[str])]

    name: Annotated[str | None,
        Flag("--name NAME", "The model's name. Default: the file's.", Topic.MODEL, "init"),
        Flag("--name NAME", "Only this model and what it needs; with one source, its name.", Topic.MODEL, _BUILD),
        Flag("--name NAME", "Only this model of the repository.", Topic.FIRST, _ONE_MODEL),
        AlsoInPython("matrix")]
    shapes: Annotated[Mapping[str, str | Sequence[int]] | None,
        Flag("--shape NAME=SHAPE", "1x1:8x64:32x256 (min:opt:max) or one shape, with the batch axis.", Topic.MODEL,
             f"{_BUILD} init {_TEST}", list[str])]
    shape_values: Annotated[Mapping[str, str | Sequence[int]] | None,
        Flag("--shape-values NAME=RANGE", "For an input whose values are sizes: 32x32:64x64:256x256.", Topic.MODEL,
             _BUILD, list[str])]
    max_batch_size: Annotated[int | None,
        Flag("--max-batch-size N", "The largest batch; 0 for none. Default: 8.", Topic.MODEL, f"{_BUILD} init", int)]
    tensor_types: Annotated[Mapping[str, str] | None,
        Flag("--tensor-type NAME=TYPE", "What clients use for it: uint8, fp16 or int32.", Topic.MODEL, _BUILD,
             list[str])]
    outputs: Annotated[str | Sequence[str] | None,
        Flag("--only-outputs LIST", "The outputs to serve. Default: all.", Topic.MODEL, _BUILD, list[str])]
    labels: Annotated[StrPath | None,
        Flag("--labels FILE", "Class names, one a line.", Topic.MODEL, _BUILD, Path)]
    fix_graph: Annotated[bool | None,
        Flag("--fix-graph", "Correct declarations and nodes, in a copy.", Topic.MODEL, f"{_BUILD} init", bool)]

    targets: Annotated[StrPath | None,
        Flag("--targets FILE", "The samples' labels: text, CSV or COCO.", Topic.ACCURACY, f"{_BUILD} validate", Path),
        AlsoInPython("bench tune")]
    expected: Annotated[StrPath | None,
        Flag("--expected FILE", "The outputs that the samples should get.", Topic.ACCURACY, "run build validate", Path),
        AlsoInPython("upgrade bench tune")]
    max_drop: Annotated[float | None,
        Flag("--max-drop SHARE", "The budget; half a point is 0.005.", Topic.ACCURACY, f"{_BUILD} validate", float),
        AlsoInPython("bench tune")]
    time_budget: Annotated[float | None,
        Flag("--time-budget SECONDS", "For one model. Default: no limit.", Topic.ACCURACY, f"{_BUILD} validate", float),
        AlsoInPython("tune")]
    reference: Annotated[StrPath | None,
        Flag("--reference MODEL", "The ONNX model to compare with.", Topic.ACCURACY, "run build validate tune"),
        AlsoInPython("upgrade bench")]
    replay: Annotated[StrPath | None,
        Flag("--replay FILE", "Only send the request that a failed check saved.", Topic.ACCURACY, "validate", Path)]
    keep_samples: Annotated[StrPath | None,
        Flag("--keep-samples DIR", "Save failed requests whole, and the source's answers to your samples.",
             Topic.ACCURACY, "run validate", Path),
        AlsoInPython("upgrade tune")]
    record: Annotated[StrPath | None,
        Flag("--record DIR", "Also save each model's requests and answers.", Topic.ACCURACY, "validate", Path),
        Flag("--record DIR", "Keep the old side's requests and answers.", Topic.ACCURACY, "upgrade", Path)]
    against: Annotated[StrPath | None,
        Flag("--against DIR", "Judge by a recording, or by Triton's traces.", Topic.ACCURACY, "validate", Path)]
    preprocess: Annotated[Mapping[str, Any] | None, AlsoInPython(f"{_BUILD} init {_TEST}")]
    metrics: Annotated[Sequence[Mapping[str, Any]] | None, AlsoInPython(f"{_BUILD} {_TEST}")]
    tolerance: Annotated[Mapping[str, float] | None, AlsoInPython(f"{_BUILD} {_TEST}")]
    output_kinds: Annotated[Mapping[str, str | Mapping[str, Any]] | None, AlsoInPython(f"{_BUILD} {_TEST}")]

    calibration: Annotated[StrPath | None,
        Flag("--calibration FILE", "Samples to calibrate INT8 or FP8 with.", Topic.PRECISION, _BUILD, Path)]
    arch_precision: Annotated[Mapping[str, str] | None,
        Flag("--arch-precision ARCH=TYPE", "An exception, as in sm75=fp16.", Topic.PRECISION, _BUILD, list[str])]
    quantization: Annotated[Mapping[str, Any] | None,
        Flag("--method NAME", "Calibrate by max, percentile or entropy.", Topic.PRECISION, "run build", key="method"),
        Flag("--repair", "Keep nodes in higher precision to meet the budget.", Topic.PRECISION, "run build", bool,
             key="repair"),
        AlsoInPython("upgrade")]

    builder: Annotated[Mapping[str, Any] | None,
        Flag("--builder KIND", "api or trtexec.", Topic.PLANS, _BUILD, key="kind"),
        Flag("--builder-python PATH", "The Python that has TensorRT.", Topic.PLANS, f"{_WITH_RELEASE} explain",
             key="python"),
        Flag("--trtexec PATH", "A trtexec on this host.", Topic.PLANS, "run build explain", key="trtexec"),
        Flag("--sparsity", "Allow sparse kernels for 2:4 weights.", Topic.PLANS, _BUILD, bool, key="sparsity"),
        Flag("--build-timeout SECONDS", "For each plan. Default: 3600.", Topic.PLANS, _BUILD, float, key="timeout")]
    locate: Annotated[bool | None,
        Flag("--locate/--no-locate", "Search for the node at which a failed plan goes wrong.", Topic.PLANS,
             "run upgrade", bool)]
    locate_timeout: Annotated[float | None,
        Flag("--locate-timeout SECONDS", "For each such search. Default: 600.", Topic.PLANS, "run upgrade", float)]
    onnx: Annotated[Mapping[str, StrPath] | Sequence[str] | None,
        Flag("--onnx NAME=FILE", "The ONNX source of a repository's model, or of NAME/VERSION.", Topic.PLANS, "upgrade",
             list[str])]
    expect: Annotated[Mapping[str, Any] | None, AlsoInPython(_BUILD)]

    runner: Annotated[str | None,
        Flag("--runner KIND", "Where plans are built: local, docker or kubernetes.", Topic.FLEET, _BUILD)]
    kubernetes: Annotated[Mapping[str, Any] | None,
        Flag("--namespace NAME", "For Kubernetes Jobs. Default: the context's.", Topic.FLEET, _BUILD, key="namespace"),
        Flag("--storage PLACE", "Shared with the pods: s3://BUCKET/PREFIX, or a folder.", Topic.FLEET, _BUILD,
             key="storage"),
        Flag("--volume-claim NAME", "The claim that holds that folder.", Topic.FLEET, _BUILD, key="volume_claim")]
    tools_image: Annotated[str | None,
        Flag("--tools-image IMAGE", "Triton and tritongen, to validate on nodes.", Topic.FLEET, "run upgrade"),
        AlsoInPython("build")]
    only_arch: Annotated[str | Sequence[str] | None,
        Flag("--only-arch LIST", "Only these of the spec's architectures.", Topic.FLEET, _BUILD, list[str]),
        Flag("--only-arch LIST", "Only the plans for these architectures.", Topic.FLEET, _TEST, list[str])]

    server: Annotated[str | None,
        Flag("--server KIND", "embedded, docker, a tritonserver's path, or a URL.", Topic.SERVER, f"{_CONNECT} serve"),
        AlsoInPython("build")]
    image: Annotated[str | None,
        Flag("--image IMAGE", "A Triton image other than the release's own.", Topic.SERVER, _WITH_RELEASE),
        AlsoInPython("upgrade")]
    headers: Annotated[Sequence[str] | None,
        Flag("--header 'NAME: VALUE'", "Sent to a server given by URL.", Topic.SERVER, f"{_CONNECT} {_VERIFY}",
             list[str])]
    ca_cert: Annotated[StrPath | None,
        Flag("--ca-cert FILE", "The CA of a grpcs:// or https:// server.", Topic.SERVER, f"{_CONNECT} {_VERIFY}", Path)]
    load: Annotated[bool | None,
        Flag("--load", "Allow loading models on a server given by URL.", Topic.SERVER, f"run {_TEST} {_VERIFY}", bool),
        AlsoInPython("upgrade")]

    concurrency: Annotated[int | str | Sequence[int] | None,
        Flag("--concurrency LIST", "Requests in flight. Default: 1,8.", Topic.SPEED, _MEASURE, list[str]),
        AlsoInPython("build")]
    bench: Annotated[Mapping[str, Any] | None,
        Flag("--batch-size N", "Rows in each request. Default: 1.", Topic.SPEED, _MEASURE, int, key="batch_size"),
        Flag("--seconds N", "The longest to measure each load.", Topic.SPEED, _MEASURE, float, key="max_seconds"),
        Flag("--rate N", "Requests a second, in an open loop. Repeatable.", Topic.SPEED, "run bench", list[float],
             key="rates"),
        Flag("--arrival KIND", "With --rate: poisson or constant.", Topic.SPEED, "run bench", key="arrival"),
        Flag("--capacity/--no-capacity", "Search for the most that it serves.", Topic.SPEED, "run bench", bool,
             key="capacity"),
        Flag("--target-rate N", "Count the replicas for this many requests a second.", Topic.SPEED, "run bench", float,
             key="target_rate"),
        Flag("--protocol NAME", "grpc or http.", Topic.SPEED, "run bench tune", key="protocol"),
        Flag("--shared-memory KIND", "none, system or cuda.", Topic.SPEED, f"{_MEASURE} serve", key="shared_memory"),
        Flag("--max-p99 MS", "The highest p99 latency allowed.", Topic.SPEED, "run bench tune", float,
             key="max_p99_ms"),
        Flag("--max-memory MB", "The memory budget.", Topic.SPEED, "tune", float, key="max_memory_mb"),
        Flag("--min-throughput N", "Gate: samples a second.", Topic.SPEED, "run bench", float, key="min_throughput"),
        Flag("--baseline NAME", "Another model to compare with, in turns.", Topic.SPEED, "run bench", key="baseline"),
        Flag("--min-speedup RATIO", "Gate, against --baseline. Default: 0.95.", Topic.SPEED, "run bench", float,
             key="min_speedup"),
        AlsoInPython("build")]

    results: Annotated[StrPath | None,
        Flag("--results DIR", "Where records go. Default: REPO-results.", Topic.OUTPUT, f"{_BUILD} {_TEST}", Path)]
    dry_run: Annotated[bool | None,
        Flag("--dry-run", "Show what would be built, and write nothing.", Topic.OUTPUT, _BUILD, bool),
        Flag("--dry-run", "Only check that it may be published.", Topic.OUTPUT, "publish", bool)]
    strict: Annotated[bool | None,
        Flag("--strict/--no-strict", "Exit 4 if anything did not run, or is inconclusive. Default: strict.",
             Topic.OUTPUT, f"{_BUILD} {_TEST} explain compare", bool),
        Flag("--strict/--no-strict", "Exit 3 unless every model can be served.", Topic.OUTPUT, "serve", bool),
        Flag("--strict", "Fail on warnings too.", Topic.OUTPUT, "lint", bool),
        Flag("--strict", "Exit 3 if anything is missing.", Topic.OUTPUT, "doctor", bool)]
# fmt: on


def flags() -> Iterator[tuple[str, Flag]]:
    """Yield each flag, with its keyword."""
    for keyword, annotation in Options.__annotations__.items():
        yield from ((keyword, flag) for flag in typing.get_args(annotation) if isinstance(flag, Flag))


def keywords_of(command: str) -> set[str]:
    """Return the keywords that have an effect on the command."""
    return {
        keyword
        for keyword, annotation in Options.__annotations__.items()
        for use in typing.get_args(annotation)
        if isinstance(use, Flag | AlsoInPython) and command in use.commands.split()
    }


def spelling(keys: Sequence[str | int]) -> str:
    """Return the flag that sets this path of keys, or the path itself if only the spec or Python can set it."""
    for keyword, flag in flags():
        if keys[:1] == (keyword,) and (flag.key is None or keys[1:2] == (flag.key,)):
            return flag.name
    if keys == ("output",):
        return "--output"
    return ".".join(key for key in keys if isinstance(key, str)) or "options"


def source_list(sources: Sources) -> list[str]:
    return [os.fspath(source) for source in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
