"""Who acts on each field of Triton's ModelConfig. A field that is set, and is in none of these lists, fails the load.

A path stands for everything below it only if it ends in `.*`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

BY_TRITON = """
    name platform backend runtime metric_tags.* model_metrics.* model_repository_agents.* response_cache.enable
    version_policy.* dynamic_batching.* ensemble_scheduling.* model_warmup.* input.format output.label_filename
    sequence_batching.direct.* sequence_batching.oldest.* sequence_batching.iterative_sequence
    instance_group.count instance_group.gpus instance_group.passive instance_group.host_policy
    instance_group.rate_limiter.*
""".split()  # noqa: SIM905
IMPLEMENTED = """
    max_batch_size default_model_filename cc_model_filenames.* parameters.*
    input.name input.data_type input.dims input.reshape.shape input.optional input.is_shape_tensor
    input.allow_ragged_batch
    output.name output.data_type output.dims output.reshape.shape output.is_shape_tensor
    batch_input.kind batch_input.target_name batch_input.data_type batch_input.source_input
    batch_output.kind batch_output.target_name batch_output.source_input
    sequence_batching.max_sequence_idle_microseconds sequence_batching.control_input.*
    sequence_batching.state.input_name sequence_batching.state.output_name sequence_batching.state.data_type
    sequence_batching.state.dims sequence_batching.state.initial_state.*
    sequence_batching.state.use_same_buffer_for_input_output
    instance_group.name instance_group.kind instance_group.profile model_operations.op_library_filename
    optimization.graph.level optimization.cuda.graphs optimization.cuda.graph_spec.batch_size
    optimization.cuda.graph_spec.input.*
""".split()  # noqa: SIM905
SPEED_ONLY = """
    optimization.priority optimization.eager_batching optimization.gather_kernel_buffer_threshold
    optimization.input_pinned_memory.enable optimization.output_pinned_memory.enable
    optimization.cuda.busy_wait_events optimization.cuda.output_copy_stream
""".split()  # noqa: SIM905
BY_ONE_BACKEND = ["optimization.execution_accelerators.*", "optimization.cuda.graph_spec.graph_lower_bound.*"]
"""One native backend reads each of these. Ours for the same models refuses it, and the other ignores it too."""
REFUSED = """
    model_transaction_policy.decoupled sequence_batching.state.use_growable_memory
    input.is_non_linear_format_io output.is_non_linear_format_io instance_group.secondary_devices.*
""".split()  # noqa: SIM905

_ACCEPTED = {*BY_TRITON, *IMPLEMENTED, *SPEED_ONLY, *BY_ONE_BACKEND}


def unimplemented(value: Any, path: str = "") -> Iterator[str]:
    """Yield the paths of the fields that must fail the load, which include any that a newer Triton has added."""
    if path in _ACCEPTED or f"{path}.*" in _ACCEPTED:
        return
    if isinstance(value, list):
        for item in value:
            yield from unimplemented(item, path)
    elif isinstance(value, dict) and f"{path}.*" not in REFUSED:
        for key, item in value.items():
            yield from unimplemented(item, f"{path}.{key}" if path else key)
    elif value and value != "0":  # Triton also sends the fields that are not set, and 64-bit numbers as text.
        yield path
