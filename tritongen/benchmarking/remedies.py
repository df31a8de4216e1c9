"""Suggests a remedy for each bottleneck, with the gain to expect and the line for the spec."""

import json
from collections.abc import Iterator, Sequence

import numpy as np

from tritongen.benchmarking.bottlenecks import gains
from tritongen.benchmarking.probes import GAIN
from tritongen.benchmarking.telemetry import steps_of
from tritongen.benchmarking.workload import Workload
from tritongen.data.arrays import Array
from tritongen.inference.loaded import LoadedModel
from tritongen.records.capacity import Bottleneck, Remedy


def with_remedies(workload: Workload, served: float, stages: Sequence[Bottleneck]) -> tuple[Bottleneck, ...]:
    """Add its remedies to each stage.

    Smaller tensors shorten both the transport and the backend's copies. Only the first of those stages lists them.
    """
    with_gains = list(zip(stages, gains(served, stages), strict=True))
    limits = ("bytes", "copies") if workload.is_large else ("bytes",)
    transfers = [(stage, gain) for stage, gain in with_gains if stage.limit in limits]
    time_share = sum(served * (gain - 1) / stage.throughput for stage, gain in transfers)
    smaller_tensors = [remedy for remedy in _smaller_tensors(workload, time_share) if (remedy.gain or 0) >= GAIN]
    remedied = []
    for stage, gain in with_gains:
        remedies = list(_remedies(workload, stage, gain, is_last=stage is stages[-1]))
        if transfers and stage is transfers[0][0]:
            remedies = smaller_tensors + remedies
        remedied.append(stage.updated(remedies=tuple(remedies)))
    return tuple(remedied)


def _remedies(workload: Workload, stage: Bottleneck, gain: float, *, is_last: bool) -> Iterator[Remedy]:
    loaded, config = workload.loaded, workload.loaded.wire.config
    is_on_gpu = loaded.evidence.device != "cpu"
    can_send_more = workload.settings.batch_size < loaded.request_inputs.usual_rows
    if stage.limit == "bytes":
        action = "Have clients on the server's host use shared memory."
        yield Remedy(action=action, spec="bench: {shared_memory: system}", gain=gain)
    elif stage.limit == "queue":
        yield from _fuller_batches(loaded, gain)
    elif stage.limit == "client":
        action = "Measure from a machine with more cores; the server can do more."
        yield Remedy(action=action, gain=gain, is_ceiling=True)
    elif stage.limit == "copies":
        action = "Add an instance, so that one copies while another computes."
        per_device = max((int(group.count) for group in config.instance_group), default=1)
        yield Remedy(action=action, spec=f"instances: {per_device + 1}", gain=gain, is_ceiling=True)
    elif stage.limit == "step":
        step = next(step for step in steps_of(loaded) if step.name == stage.step)
        if step.is_code:
            action = f"Double the instances of {step.name}, if the host has idle cores."
            if _is_built_in(loaded, step.name):
                line = f"instances: {2 * step.instances}"
            else:
                line = f"config: {{instance_group: [{{count: {2 * step.instances}, kind: KIND_CPU}}]}}"
            yield Remedy(action=action, spec=line, gain=None if is_last else min(gain, 2), is_ceiling=True)
        elif is_on_gpu:
            yield Remedy(action=f"Try a lower precision for {step.name}.", spec="precision: auto")
    elif stage.limit == "engine" and is_on_gpu and _is_generated(loaded) and loaded.precision == "fp32":
        yield Remedy(action="Try a lower precision.", spec="precision: auto")
    if stage.limit in ("queue", "overhead") and can_send_more:
        action = f"Have clients send {loaded.request_inputs.usual_rows} rows in each request."
        yield Remedy(action=action, gain=gain if stage.is_measured else None)
    elif stage.limit == "overhead" and config.max_batch_size and _is_generated(loaded):
        action = "Allow larger batches, so that fewer requests carry the same rows. Any `shapes` must allow them too."
        yield Remedy(action=action, spec=f"max_batch_size: {4 * config.max_batch_size}")


def _fuller_batches(loaded: LoadedModel, gain: float) -> Iterator[Remedy]:
    config = loaded.wire.config
    if config.WhichOneof("scheduling_choice") is None:
        action = "Let Triton join requests into batches."
        yield Remedy(action=action, spec="config: {dynamic_batching: {}}", gain=gain, is_ceiling=True)
    elif config.dynamic_batching.max_queue_delay_microseconds:
        action = "Do not wait for batches that this load cannot fill."
        yield Remedy(action=action, spec="config: {dynamic_batching: {max_queue_delay_microseconds: 0}}")
    elif config.HasField("dynamic_batching"):
        yield Remedy(action="`tritongen tune` searches for the instances and the queue delay that fill batches best.")


def _smaller_tensors(workload: Workload, time_share: float) -> Iterator[Remedy]:
    """Yield ways to send fewer bytes. `time_share` is what moving the bytes takes, and shrinks in step with them."""
    loaded, feed, answer = workload.loaded, workload.feeds[0], workload.answers[0]
    record = loaded.subject.stored.onnx_record
    if not record or not _is_generated(loaded):
        return

    def expected_gain(saved_bytes: float) -> float:
        return 1 / (1 - time_share * saved_bytes / workload.bytes_per_request)

    tensors = {record.source_name(name): array for name, array in (feed | answer).items()}
    images = [record.source_name(name) for name, array in feed.items() if _is_image(array)]
    for names, datatype, saved_share, action in (
        (images, "uint8", 0.75, "Send pixels as UINT8, and scale them in the graph. It needs `preprocess`."),
        ([name for name, array in tensors.items() if array.dtype == np.float32], "fp16", 0.5, "Send and receive FP16."),
        ([name for name, array in tensors.items() if array.dtype == np.int64], "int32", 0.5, "Send and receive INT32."),
    ):
        if names := [name for name in names if name not in record.interface.shape_tensors]:
            line = f"tensor_types: {json.dumps(dict.fromkeys(names, datatype))}"
            saved_bytes = saved_share * sum(tensors[name].nbytes for name in names)
            yield Remedy(action=action, spec=line, gain=expected_gain(saved_bytes))
    if len(answer) > 1:
        largest = max(answer, key=lambda name: answer[name].nbytes)
        line = f"outputs: {json.dumps([name for name in answer if name != largest])}"
        action = f"Leave out '{largest}', if clients do not need it. It then takes no `tensor_types`."
        yield Remedy(action=action, spec=line, gain=expected_gain(answer[largest].nbytes))


def _is_image(array: Array) -> bool:
    return array.dtype == np.float32 and array.ndim == 4 and bool({array.shape[1], array.shape[3]} & {1, 3})


def _is_generated(loaded: LoadedModel) -> bool:
    """Tell whether the model was built from an ONNX file that a spec lists under `models`."""
    record = loaded.subject.stored.onnx_record
    return record is not None and not record.is_taken_over


def _is_built_in(loaded: LoadedModel, name: str) -> bool:
    return any(member.name == name and member.built_in_step for member in loaded.subject.stored.members)
