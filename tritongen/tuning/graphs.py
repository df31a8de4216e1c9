"""Whether CUDA graphs can speed up the requests that `tune` sends."""

from tritongen import pbtxt
from tritongen.benchmarking.workload import Workload
from tritongen.repository.cuda_graphs import captures_at_load, why_never_replayed
from tritongen.targets.backends import backend


def why_graphs_cannot_help(workload: Workload) -> str | None:
    """Return why CUDA graphs cannot speed up a model with plans, or None if they may.

    On any server, a classic plan is held to the rules of the backend that it is made for.
    """
    config, record = workload.loaded.wire.config, workload.loaded.subject.stored.onnx_record
    traits = backend(config.backend)
    has_shape_tensors = any(entry.is_shape_tensor for entry in pbtxt.tensors(config))
    if reason := why_never_replayed(traits, config.max_batch_size, has_shape_tensors):
        return reason
    dynamic_inputs = [entry.name for entry in config.input if -1 in entry.dims]
    states_shapes = any(spec.input for spec in config.optimization.cuda.graph_spec)
    if not captures_at_load(traits) or not dynamic_inputs or states_shapes:
        return None
    if record is None:
        return "its inputs vary in shape, and no `graph_spec` says at which shapes Triton captures them"
    captured_shapes = [
        [profile[record.source_name(name)].opt[1:] for name in dynamic_inputs] for profile in record.interface.profiles
    ]
    if any([feed[name].shape[1:] for name in dynamic_inputs] in captured_shapes for feed in workload.feeds):
        return None
    return "Triton's TensorRT backend captures them at a profile's `opt` shape, which none of the samples has"
