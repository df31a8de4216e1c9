"""A Squeeze without axes drops every axis of size 1, so a single row loses its batch axis.

The axes that it was meant to drop are shapes_by_feed by running the model where its outputs have their declared shapes.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import onnx
from onnx import TensorProto, helper

from tritongen.data.arrays import Feed, join, shapes_of
from tritongen.errors import BadInput
from tritongen.files.cache import scratch_folder
from tritongen.findings import Finding
from tritongen.graph.axes import Sizes, Spans
from tritongen.graph.corrections import FIX_GRAPH, fixed
from tritongen.graph.equality import check_equal
from tritongen.graph.nodes import first_output, inferred, known_shape, label, nodes_of
from tritongen.graph.onnx_file import editing, load_model
from tritongen.graph.probe_request import ProbeRequest
from tritongen.graph.rewrites import give_axes, is_bare_squeeze
from tritongen.graph.search import ProbeRun, Search
from tritongen.graph.session import RunError, Session
from tritongen.graph.source import MODEL_FILE, Source
from tritongen.records.base import Shape
from tritongen.records.interface import SqueezeHarm

SqueezeAxes = dict[str, tuple[int, ...]]
_SAMPLES_TRIED = 4


@dataclass(frozen=True)
class _SizedRun:
    feed: Feed
    run: ProbeRun
    axes_of_one: Sequence[str]
    """The dynamic axes that this trial sets to 1."""
    is_right: bool
    """Did the outputs have the ranks that they are meant to have?"""


def bare_squeezes(
    source: Source, model: onnx.ModelProto, search: Search, base: Sizes, stated: Sequence[Spans], request: ProbeRequest
) -> tuple[SqueezeAxes, Finding | None, SqueezeHarm | None]:
    """Return the axes to give each Squeeze that has none, or without `fix_graph`, the harm that such nodes do."""
    nodes = {first_output(node): label(node) for node in nodes_of(model.graph) if is_bare_squeeze(node)}
    if not nodes or not search.axes.names:
        return {}, None, None
    trials = _trials(search, base)
    right = sorted((trial for trial in trials if trial.is_right), key=lambda trial: -_elements(trial.feed))
    # In a plan, a single row is harmed even where the nodes after the Squeeze restore its axis.
    harmed = [trial for trial in trials if trial.axes_of_one and not trial.is_right]
    harmed += [trial for trial in right if trial.axes_of_one and trial.axes_of_one == search.axes.leading][:1]
    shapes = _input_shapes(source, list(nodes), [trial.feed for trial in right]) if right else [{}]
    axes = {name: _always_one([by_node[name] for by_node in shapes if name in by_node]) for name in shapes[0]}
    if not axes:
        return {}, None, None
    with scratch_folder() as folder:
        source.copy_to(folder)
        with editing(folder / MODEL_FILE) as copy:
            give_axes(copy, axes)
        if request.fix_graph:
            rewrite = f"give {', '.join(f'{nodes[name]} the axes {list(axes[name])}' for name in axes)}"
            check_equal(source.path, folder / MODEL_FILE, [trial.feed for trial in right], request.name, rewrite)
            return axes, fixed(request.name, [f"{nodes[name]} has the axes {list(axes[name])}" for name in axes]), None
        session = Session(folder / MODEL_FILE, request.name)
    for trial in harmed:
        if not _is_mended(session, trial.feed, right[0].run):
            continue
        for name in axes:  # One at a time, since the nodes after the first that drops too much may fail.
            if _ones(_input_shapes(source, [name], [trial.feed])[0].get(name, ())) not in ((), axes[name]):
                return {}, *_harm(nodes[name], axes[name], trial, right[0].run, search, stated)
    return {}, None, None


def _trials(search: Search, base: Sizes) -> list[_SizedRun]:
    """Run the model with several rows, with one, and with each other dynamic axis at 1 and at twice its usual size."""
    leading = search.axes.leading
    feeds: list[tuple[Feed, Sequence[str]]] = []
    if search.values:
        usual = base | {name: max(2, base[name]) for name in leading}
        feeds += [(search.feed(usual), ()), (search.feed(usual | dict.fromkeys(leading, 1), 1), leading)]
        feeds += [(search.feed(base, 2), ())]
        for name in search.axes.names:
            if name in leading or name in search.dictated:
                continue
            feeds += [(search.feed(usual | {name: 1}, 3), [name]), (search.feed(base | {name: 2 * base[name]}, 4), ())]
    for sample in search.samples[:_SAMPLES_TRIED]:
        is_row = leading and all(array.shape[:1] == (1,) for array in sample.values())
        feeds += [(join([sample, sample]), ()), (sample, leading)] if is_row else [(sample, ())]
    known = {name: set(axes) for name, axes in search.misdeclared.items()}
    runs = [search.run(feed) for feed, _ in feeds]
    search.misdeclared = known  # These trials are at sizes that may never be served.
    # A model that was traced with one row declares its outputs without the batch axis, or with no shape at all.
    several, single = runs[0], runs[min(1, len(runs) - 1)]
    is_traced = bool(several.misdeclared and single.outputs) and all(
        several.outputs[name].shape in ((2, *single.outputs[name].shape), (2, *single.outputs[name].shape[1:]))
        for name in several.misdeclared
    )
    is_traced = is_traced or not any(run.ok for run in runs)
    return [
        _SizedRun(
            feed,
            run,
            axes_of_one,
            not run.error and _ranks(run.outputs) == _ranks(several.outputs) if is_traced else run.ok,
        )
        for (feed, axes_of_one), run in zip(feeds, runs, strict=True)
    ]


def _input_shapes(source: Source, squeezes: Sequence[str], feeds: Sequence[Feed]) -> list[dict[str, Shape]]:
    """Return, for each feed, the shape that each of these nodes is given. Inside a body, only inference can tell."""
    model = load_model(source.path)
    inputs = {first_output(node): node.input[0] for node in nodes_of(model.graph) if first_output(node) in squeezes}
    places = {first_output(node): index for index, node in enumerate(model.graph.node) if first_output(node) in inputs}
    shapes_by_feed: list[dict[str, Shape | None]] = []
    for feed in feeds:
        types = inferred(source.path, shapes_of(feed)) if len(places) < len(inputs) else {}
        shapes_by_feed.append({name: known_shape(types.get(tensor)) for name, tensor in inputs.items()})
    if places:
        del model.graph.node[max(places.values()) :], model.graph.output[:]
        for name in places:
            model.graph.node.append(helper.make_node("Shape", [inputs[name]], [f"{name}__shape"]))
            model.graph.output.append(helper.make_tensor_value_info(f"{name}__shape", TensorProto.INT64, None))
        with scratch_folder() as folder:
            source.copy_to(folder)
            (folder / MODEL_FILE).write_bytes(model.SerializeToString())
            session = Session(folder / MODEL_FILE, source.location)
        for feed, shapes in zip(feeds, shapes_by_feed, strict=True):
            with suppress(RunError):
                outputs = session.run(feed)
                shapes |= {name: tuple(outputs[f"{name}__shape"].tolist()) for name in places}
    return [{name: shape for name, shape in shapes.items() if shape is not None} for shapes in shapes_by_feed]


def _always_one(shapes: Sequence[Shape]) -> tuple[int, ...]:
    """Return the axes that are always 1. The largest trial is first; an earlier Squeeze may change the others' rank."""
    alike = [shape for shape in shapes if len(shape) == len(shapes[0])]
    return tuple(axis for axis in _ones(shapes[0]) if all(shape[axis] == 1 for shape in alike))


def _ones(shape: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape) if size == 1)


def _elements(feed: Feed) -> int:
    return sum(map(math.prod, shapes_of(feed).values()))


def _ranks(outputs: Feed) -> dict[str, int]:
    return {name: array.ndim for name, array in outputs.items()}


def _is_mended(session: Session, feed: Feed, right: ProbeRun) -> bool:
    """Do the axes make this feed work? Only then is the Squeeze the cause."""
    try:
        return _ranks(session.run(feed)) == _ranks(right.outputs)
    except RunError:
        return False


def _harm(
    node: str, axes: Sequence[int], trial: _SizedRun, right: ProbeRun, search: Search, stated: Sequence[Spans]
) -> tuple[Finding | None, SqueezeHarm | None]:
    subject, is_batch = search.axes.subject, trial.axes_of_one[0] in search.axes.leading
    lost = "a single row loses its batch axis" if is_batch else f"'{trial.axes_of_one[0]}' is lost when its size is 1"
    cause = f"{node} has no axes, so it drops every axis of size 1, and {lost}"
    remedy = f"{FIX_GRAPH} in which it has the axes {list(axes)}, or export it with them."
    least = [spans[name].min for spans in stated for name in trial.axes_of_one if name in spans]
    if trial.is_right:
        message = f"{cause}. Later nodes restore it, but a TensorRT plan cannot change a tensor's rank."
        if min(least or [1]) != 1:
            return None, None
        return Finding("squeeze-unfit-for-plans", "info", subject, message, remedy), "plans"
    message = f"{cause}: the model then fails in {trial.run.error}"
    for name, array in trial.run.outputs.items():
        if array.shape != (usual := right.outputs[name].shape) and (
            array.ndim != len(usual) or name in trial.run.misdeclared
        ):
            message = (
                f"{cause}: output '{name}' then has the shape {list(array.shape)}, against {list(usual)} otherwise."
            )
    # Where the outputs are declared without the axis, the model is served one row at a time, as it is declared.
    if 1 in least and right.ok:
        raise BadInput("squeeze-without-axes", subject, message, remedy)
    if is_batch and right.ok and not trial.run.error and not least:
        return Finding("batch-axis-squeezed", "warning", subject, message, remedy), "answers"
    return Finding("squeeze-without-axes", "warning", subject, message, remedy), "sizes"
