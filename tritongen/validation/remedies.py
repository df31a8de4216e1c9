"""What to do about a check or a metric that did not pass. Each remedy follows from the cause."""

from tritongen.inference.loaded import LoadedModel
from tritongen.records.model import OnnxRecord
from tritongen.records.results import Check, MetricResult
from tritongen.repository.store import altered_files
from tritongen.validation.built_in import step_remedy
from tritongen.validation.checks import CONCURRENT
from tritongen.validation.declared_outputs import ALONE, DECLARED
from tritongen.validation.framework import FRAMEWORK
from tritongen.validation.oracle import Oracle
from tritongen.validation.overflow import ROUNDED
from tritongen.validation.sequences import INTERLEAVED

_RECORD = "compare it with a good server's answers: `validate --record DIR` there, and `--against DIR` here."
_EXPECTED = f"Give the outputs that it should have under `expected`, or labels and a metric with `min`. Or {_RECORD}"
_PRUNED_STEP = (
    "Triton skips a step if all its tensors are outputs of the ensemble that the client did not ask for, even where "
    "another step needs one. Pass such a tensor through one more step, and make that step's copy the output."
)
_REAL_SAMPLES = "Give real samples with --data: generated inputs can be far outside a quantized model's ranges."


def for_failed_check(loaded: LoadedModel, check: Check) -> str:
    stored, record = loaded.subject.stored, loaded.subject.stored.record
    if record and not stored.is_recorded:
        return (
            f"Triton serves version {stored.version} too, and gives the highest to clients that name none; what was "
            f"built is version {record.version}. Delete the folder {stored.version}, or change `version_policy`."
        )
    if record and (altered := altered_files(stored.folder, record)) and loaded.endpoint.info.kind != "url":
        return f"Build again, which restores {', '.join(altered)}."
    if check.name == FRAMEWORK:
        return (
            "The tokenizer, a step, `preprocess`, the class names or the ONNX file is not the model's own. Compare "
            "with the spec that `tritongen init` writes for the model. If the difference is meant, remove `reference`."
        )
    if check.name == "labels":
        return "Give the right names with `labels`, one a line, in the order of the classes."
    if check.name == ROUNDED:
        return "Build again from an FP32 model with these samples as --data, which keeps what overflows in FP32."
    if check.name == DECLARED:
        return "Correct the model, or its `output` in the config. Clients read the type and the shape from there."
    if check.name == ALONE and loaded.wire.config.HasField("ensemble_scheduling"):
        return _PRUNED_STEP
    if check.name == ALONE:
        return "Make the model give each output also when a request asks for no other."
    if remedy := step_remedy(check):
        return remedy
    if not check.outputs and stored.makes_calls:
        return "Triton's reason is above. Each model that it calls must be in the repository, and load on this server."
    if not check.outputs:
        return "Triton's reason is above; look at the queue's limits in the config, and at the model's own code."
    if loaded.open_sequences and check.name != CONCURRENT and not loaded.subject.expected:
        return "Look for state that is lost, shared or drifting; `lint` checks how the config pairs the states."
    if check.name == CONCURRENT:
        return "Answers change when requests are batched together. Set max_batch_size to 0, or correct the model."
    if any(score.fault and score.fault.startswith("missing from the reply") for score in check.outputs):
        return "List every output of the model in its config."
    if loaded.subject.expected or check.name.startswith("step "):
        return "Correct the model and its steps, or the expected outputs if those are out of date."
    if isinstance(record, OnnxRecord) and (types := record.interface.client_types):
        names = ", ".join(f"'{name}' as {datatype}" for name, datatype in types.datatypes.items())
        return f"`tensor_types` sends {names}; check that the values fit."
    if loaded.endpoint.info.kind == "url":
        return "Check that the server has loaded this build of the model."
    if stored.has_plans and (record is None or record.is_taken_over):
        return f"It was judged as {loaded.precision.upper()}. If the plan has another precision, give --precision."
    if stored.has_plans and loaded.precision != "fp32":
        return f"TensorRT computes something other than the conversion. {_higher_precision(loaded)}"
    return "The server computes something other than the source model; look at the saved request."


def for_metric(loaded: LoadedModel, metric: MetricResult, *, is_served_wrongly: bool) -> str:
    if metric.chance is not None and not source_fits_labels(metric):
        return _label_remedy(metric)
    if is_served_wrongly:
        return "Mend the failed check first, since it is the likely cause."
    if metric.status == "inconclusive":
        return _more_samples(loaded, metric)
    if metric.min is not None and metric.reference < metric.min:
        return "The source model misses `min` too. Compare the preprocessing and the labels with those of training."
    remedy = _higher_precision(loaded) if loaded.precision != "fp32" else "The source model and its reference differ."
    if metric.is_estimate:
        remedy += " Labels would show the true loss; if the output is of another kind, set `output_kinds`."
    return remedy


def source_fits_labels(metric: MetricResult) -> bool:
    """Does the source model score well above chance? Then the labels are not why the served model does not."""
    return metric.drop_interval[0] > 0 and metric.reference > (metric.chance or 0) + 0.1


def _more_samples(loaded: LoadedModel, metric: MetricResult) -> str:
    if loaded.request_inputs.dataset is None:
        return _REAL_SAMPLES
    if metric.samples_needed is None:
        return f"The loss is at the budget, so more samples would hardly settle it. {_higher_precision(loaded)}"
    return f"About {metric.samples_needed:,} samples would settle it; there are {metric.samples:,}. Add to --data."


def _higher_precision(loaded: LoadedModel) -> str:
    record = loaded.subject.stored.onnx_record
    quantization = record.quantization if record else None
    if quantization is None or quantization.repair or loaded.subject.given_settings.quantization.repair:
        return "Use a higher precision."
    return "Use a higher precision, or let `run --repair` search for nodes to keep in one."


def for_doubt(loaded: LoadedModel, check: Check, oracle: Oracle) -> str:
    if check.name == FRAMEWORK:
        return "Validate where the model's files and PyTorch can be had, or give shorter samples."
    if loaded.subject.stored.is_unknown_older_version:
        return "Build that version again from its own source, with `version`, or stop serving it."
    if oracle.gap and loaded.subject.interface and loaded.subject.interface.obstacle:
        return "Give the model in standard operators with --reference, or --data with --expected."
    if oracle.gap and oracle.crossed_state:
        return oracle.crossed_state.remedy
    if oracle.gap and (oracle.pipeline or loaded.subject.stored.traits.serves == "code"):
        return _EXPECTED
    if oracle.gap:
        return f"Give the source model with --reference. Or {_RECORD}"
    if loaded.is_upset_by_generated_inputs and not all(score.passed for score in check.outputs):
        return _REAL_SAMPLES
    if check.name == INTERLEAVED:
        return "Give real samples through --data, in the order of their steps."
    if loaded.is_repeatable and any(score.unproven for score in check.outputs):
        return "Give samples with different answers through --data, or call the output `constant` in `output_kinds`."
    return ""


def _label_remedy(metric: MetricResult) -> str:
    if metric.label_shift:
        way = f"{abs(metric.label_shift)} {'higher' if metric.label_shift > 0 else 'lower'}"
        return (
            f"The labels look shifted: the model's class is mostly {way} than the label. Check the order of the "
            "label file, a background class, and whether classes count from 0."
        )
    return "The labels may be shifted or in another order than the samples, or the preprocessing may be wrong."
