"""Which CUDA graphs a config has to ask for, and when the native TensorRT backend replays none.

That backend captures graphs only while it loads a model: for each batch size in `graph_spec`, at the `opt` shape of
each profile. It replays one only for a batch of exactly that shape. Without a `graph_spec`, a dynamic batcher gets
graphs for one row, its preferred sizes and a full batch. tritongen's own backend captures each shape as it arrives.
"""

from collections.abc import Iterable
from typing import Any

from tritongen.findings import Finding
from tritongen.records.model import ModelRecord, OnnxRecord
from tritongen.targets.backends import BackendTraits, backend

_EVERY_SIZE_UP_TO = 16
"""A graph saves a fixed time for each batch, so the small batches gain most."""


def captures_at_load(traits: BackendTraits) -> bool:
    return traits.serves == "plans" and traits.is_in_stock_images


def graph_fields(traits: BackendTraits, max_batch_size: int, preferred: Iterable[int] = ()) -> dict[str, Any]:
    """Return the fields of `optimization.cuda` that turn graphs on."""
    if not captures_at_load(traits) or max_batch_size <= 2:
        return {"graphs": True}
    powers = (1 << exponent for exponent in range(max_batch_size.bit_length()))
    sizes = {*range(1, _EVERY_SIZE_UP_TO + 1), *powers, *preferred, max_batch_size}
    return {"graphs": True, "graph_spec": [{"batch_size": size} for size in sorted(sizes) if size <= max_batch_size]}


def generated_graph_fields(record: ModelRecord) -> dict[str, Any]:
    preferred = (record.config.get("dynamic_batching") or {}).get("preferred_batch_size") or ()
    return graph_fields(backend(record.backend), record.interface.max_batch_size, preferred)


def why_never_replayed(traits: BackendTraits, max_batch_size: int, has_shape_tensors: bool) -> str | None:
    if not captures_at_load(traits):
        return None
    if not max_batch_size:  # It stores the graph under a batch size of 0, and looks for it under 1.
        return "Triton's TensorRT backend never replays a CUDA graph when max_batch_size is 0"
    if has_shape_tensors:
        return "Triton's TensorRT backend captures no CUDA graph for a plan with a shape tensor"
    return None


def graph_findings(record: ModelRecord) -> list[Finding]:
    """Report where `cuda_graphs` has no effect, or has one only at some shapes."""
    traits = backend(record.backend)
    if not (isinstance(record, OnnxRecord) and record.cuda_graphs):
        return []
    if not captures_at_load(traits) or "optimization" in record.config:
        return []
    if reason := why_never_replayed(traits, record.interface.max_batch_size, bool(record.interface.shape_tensors)):
        message = f"`cuda_graphs` has no effect: {reason}."
        return [Finding("cuda-graphs-unused", "warning", record.name, message, "Leave `cuda_graphs` out.")]
    ranges = [sizes for profile in record.interface.profiles for sizes in profile.values()]
    if any(sizes.min[1:] != sizes.max[1:] for sizes in ranges):
        message = "Triton's TensorRT backend replays CUDA graphs only for requests in a profile's `opt` shape."
        remedy = "Pad requests to that shape, or list others in `config`, under `optimization.cuda.graph_spec`."
        return [Finding("cuda-graphs-unused", "info", record.name, message, remedy)]
    return []
