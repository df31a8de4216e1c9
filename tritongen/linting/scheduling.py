"""Dynamic and sequence batching, instance groups, the response cache and metrics."""

import re
from collections import Counter

from tritongen import pbtxt
from tritongen.linting.model import LintedModel, listed
from tritongen.linting.outline import FieldPath
from tritongen.targets.backends import TENSORRT

_VALUE_FIELDS = ("int32_false_true", "fp32_false_true", "bool_false_true")
_CORRELATION_TYPES = ("TYPE_UINT64", "TYPE_INT64", "TYPE_UINT32", "TYPE_INT32", "TYPE_STRING")
_MAX_GPUS = 16


def check_scheduling(model: LintedModel) -> None:
    config = model.config
    _check_preferred(model, ("dynamic_batching",), config.dynamic_batching)
    _check_priorities(model)
    if config.HasField("sequence_batching"):
        _check_preferred(model, ("sequence_batching", "oldest"), config.sequence_batching.oldest)
        _check_controls(model)
        _check_strategy(model)
    if config.response_cache.enable and (
        config.HasField("sequence_batching") or config.model_transaction_policy.decoupled
    ):
        message = "The response cache does not work with sequence batching or a decoupled model."
        model.report("response-cache", message, "Disable it.", ("response_cache",))
    for index, group in enumerate(() if model.is_ensemble else config.instance_group):
        _check_group(model, ("instance_group", index), group)
    for index, control in enumerate(config.model_metrics.metric_control):
        for block, inner, value in (
            ("metric_identifier", "family", control.metric_identifier.family),
            ("histogram_options", "buckets", control.histogram_options.buckets),
        ):
            if not value:
                message = f"A metric control must specify '{block}', with a non-empty '{inner}'."
                model.report("metrics", message, "Add it.", ("model_metrics", "metric_control", index))


def _check_preferred(
    model: LintedModel,
    at: FieldPath,
    batcher: pbtxt.schema.ModelDynamicBatching | pbtxt.schema.ModelSequenceBatching.StrategyOldest,
) -> None:
    max_batch_size = model.config.max_batch_size
    if wrong := [size for size in batcher.preferred_batch_size if not 0 < size <= max_batch_size]:
        message = f"The preferred batch sizes {wrong} must be positive and at most max_batch_size, {max_batch_size}."
        value = listed([size for size in batcher.preferred_batch_size if size not in wrong])
        at = (*at, "preferred_batch_size")
        relies_on = [model.whether_it_batches]
        model.report("preferred-batch-size", message, "Remove them.", at, value=value, relies_on=relies_on)


def _check_priorities(model: LintedModel) -> None:
    batcher = model.config.dynamic_batching
    at = ("dynamic_batching",)
    levels = batcher.priority_levels
    if levels and not 1 <= batcher.default_priority_level <= levels:
        message = f"The default priority level is {batcher.default_priority_level}, outside the range [1, {levels}]."
        model.report("priority-level", message, "Set `default_priority_level`.", (*at, "default_priority_level"))
    for level in sorted(batcher.priority_queue_policy):
        if not levels or 1 <= level <= levels:
            continue
        message = f"A priority queue policy is for priority level {level}, outside the range [1, {levels}]."
        model.report(
            "priority-level", message, "Correct its key.", model.map_entry((*at, "priority_queue_policy"), level)
        )
    if batcher.preserve_ordering:
        policies = [batcher.default_queue_policy, *batcher.priority_queue_policy.values()]
        delays = any(
            policy.default_timeout_microseconds and policy.timeout_action == policy.DELAY for policy in policies
        )
        for present, what in (
            (levels > 1, "more than one priority level"),
            (delays, "a queue policy with DELAY as its timeout action"),
        ):
            if present:
                message = f"preserve_ordering cannot be combined with {what}."
                model.report("preserve-ordering", message, "Give up one of the two.", (*at, "preserve_ordering"))


def _check_controls(model: LintedModel) -> None:
    names: Counter[str] = Counter()
    kinds: Counter[str] = Counter()
    for index, tensor in enumerate(model.config.sequence_batching.control_input):
        faults = ["A sequence control tensor must have a name."] if not tensor.name else []
        names[tensor.name] += 1
        if names[tensor.name] > 1:
            faults.append(f"The control tensor '{tensor.name}' is specified for multiple control kinds.")
        for control in tensor.control:
            if control.kind not in control.Kind.values():
                continue
            kind = control.Kind.Name(control.kind)
            kinds[kind] += 1
            value_lists = [getattr(control, field) for field in _VALUE_FIELDS if getattr(control, field)]
            if kinds[kind] > 1:
                faults.append(f"There are multiple {kind} tensors.")
            if kind == "CONTROL_SEQUENCE_CORRID":
                if value_lists or pbtxt.type_name(control) not in _CORRELATION_TYPES:
                    faults.append(f"{kind} takes no false and true values, and one of {', '.join(_CORRELATION_TYPES)}.")
            elif len(value_lists) != 1 or len(value_lists[0]) != 2:
                faults.append(f"{kind} must specify exactly one of {', '.join(_VALUE_FIELDS)}, with 2 entries.")
        for fault in faults:
            at = ("sequence_batching", "control_input", index)
            model.report("sequence-control", fault, "Give each kind one tensor of its own.", at)


def _check_strategy(model: LintedModel) -> None:
    batcher = model.config.sequence_batching
    if not 0 <= batcher.direct.minimum_slot_utilization <= 1:
        at = ("sequence_batching", "direct", "minimum_slot_utilization")
        model.report("sequence-strategy", "The minimum slot utilization must be from 0 to 1.", "Give a share.", at)


def _check_group(model: LintedModel, at: FieldPath, group: pbtxt.schema.ModelInstanceGroup) -> None:
    config = model.config
    if group.gpus and group.kind in (group.KIND_CPU, group.KIND_MODEL):
        message = f"The instance group has kind {group.Kind.Name(group.kind)}, but specifies GPUs."
        model.report("instance-group", message, "Remove `gpus`, or use KIND_GPU.", (*at, "gpus"))
    for gpu in group.gpus:
        if group.kind != group.KIND_GPU or 0 <= gpu < _MAX_GPUS:
            continue
        message = (
            f"The instance group specifies the GPU id {gpu}, which {'is invalid' if gpu < 0 else 'few machines have'}."
        )
        model.report(
            "instance-group", message, "GPUs count from 0.", (*at, "gpus"), certain=not 0 <= gpu < 2 * _MAX_GPUS
        )
    if group.kind == group.KIND_CPU and model.traits.serves == "plans":
        model.report(
            "instance-group", "TensorRT does not run on the CPU.", "Use KIND_GPU.", (*at, "kind"), value="KIND_GPU"
        )
    if group.profile and config.platform != TENSORRT.platform:
        message = "Only TensorRT models take `profile`."
        model.report("tensorrt-only", message, "Remove it.", (*at, "profile"), relies_on=model.backend_choice)
    elif wrong := [profile for profile in group.profile if not re.match(r"\s*\+?[0-9]", profile)]:
        message = f"The profile '{wrong[0]}' is not a non-negative integer."
        model.report("instance-group", message, 'Write indices as text: [ "0" ].', (*at, "profile"))
