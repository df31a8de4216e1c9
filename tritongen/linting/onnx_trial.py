"""Asks ONNX Runtime whether it would load a graph, and its outputs' shapes. It gets no weights, and no request."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import onnx

from tritongen.errors import BadInput
from tritongen.graph.load_errors import NO_KERNEL
from tritongen.graph.onnx_file import external_tensors, load_model
from tritongen.graph.weightless import lacks_attribute_data, weightless
from tritongen.linting.model import LintedModel
from tritongen.linting.root_causes import Report
from tritongen.records.base import Shape
from tritongen.runtimes.release_runtime import LoadResult, OnnxRuntime, onnxruntime_of
from tritongen.runtimes.substitutes import substitution_finding

_NO_OPTIMIZATION = 2
_MAX_AXES = 64


@dataclass(frozen=True)
class Trial:
    runtime: OnnxRuntime
    graph: onnx.ModelProto
    """The skeleton, or the whole model where its nodes' settings are large."""
    result: LoadResult | None
    """The outcome, or None if the graph cannot be loaded without its weights."""

    @property
    def release_shapes(self) -> dict[str, Shape]:
        """The shapes that the release reports for the outputs. Empty if the trial could not show them."""
        if self.result is None or not self.runtime.matches_release or _lacks_sizes(self.graph):
            return {}
        return self.result.outputs


def _lacks_sizes(model: onnx.ModelProto) -> bool:
    """Return whether an external file, which the trial does not read, may hold a shape or a list of axes."""
    return any(t.data_type in (t.INT32, t.INT64) and math.prod(t.dims) <= _MAX_AXES for t in external_tensors(model))


def try_loading(model: LintedModel, proto: onnx.ModelProto, path: Path) -> Trial:
    triton_release = model.target.release
    runtime = onnxruntime_of(triton_release)
    # An unknown version is reported as not run instead.
    if runtime.substitution and triton_release and triton_release.onnxruntime:
        # It names no model, so that the models of a repository share one finding.
        model.reports.append(Report(substitution_finding("Triton", runtime.substitution), None, ()))
    with suppress(BadInput):
        if lacks_attribute_data(proto):
            proto = load_model(path)
    copy = weightless(proto)
    optimizes = model.config.optimization.graph.level != _NO_OPTIMIZATION
    return Trial(runtime, proto, _load(runtime, copy.SerializeToString(), optimizes=optimizes) if copy else None)


def _load(runtime: OnnxRuntime, content: bytes, *, optimizes: bool) -> LoadResult:
    """Load the graph. Optimising is slow, so it is done only for exact shapes, or to remove a node with no kernel."""
    if optimizes and runtime.matches_release:
        return runtime.load(content, "ORT_ENABLE_BASIC")
    result = runtime.load(content, "ORT_DISABLE_ALL")
    if optimizes and result.error and NO_KERNEL.search(result.error):
        return runtime.load(content, "ORT_ENABLE_BASIC")
    return result
