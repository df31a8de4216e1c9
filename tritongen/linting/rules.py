"""Every finding that `lint` can give. The rule reference is generated from this table.

An error is what Triton would refuse, or what gives wrong answers. Where a rule cannot be certain, the same code is
reported as a warning.
"""

from typing import NamedTuple

from tritongen.findings import Severity


class Rule(NamedTuple):
    severity: Severity
    summary: str


GROUPS: dict[str, dict[str, Rule]] = {
    "Layout": {
        "root-misplaced": Rule("error", "The path is one level above or below the repository."),
        "stray-folder": Rule("error", "A folder in the root is not a model, but Triton will try to load it."),
        "version-missing": Rule("error", "No version folder exists, or none that the version policy selects."),
        "version-ignored": Rule("warning", "Triton skips a folder that looks meant as a version."),
        "model-file-missing": Rule("error", "The file that the backend would open is not in the version folder."),
        "config-misnamed": Rule("warning", "A config has a name or a place that Triton does not read."),
        "git-lfs-pointer": Rule("error", "A file is a Git LFS pointer instead of its content."),
        "file-unreadable": Rule("error", "A file or folder cannot be read."),
    },
    "Config": {
        "config-encoding": Rule("error", "The config is UTF-16, or starts with a byte order mark."),
        "config-syntax": Rule("error", "The config is not valid protobuf text."),
        "field-misspelled": Rule("error", "A field is mistyped, or stands in the wrong block."),
        "field-unknown": Rule("warning", "A field is not in the schema that tritongen knows; it may be newer."),
        "field-too-new": Rule("error", "The target release does not have this field."),
        "name-mismatch": Rule("error", "`name` differs from the folder's name."),
        "backend-missing": Rule("error", "Nothing says which backend serves the model."),
        "backend-pair": Rule("error", "`platform` and `backend` do not belong together."),
        "backend-not-in-release": Rule(
            "error", "The target release lacks the backend. For TensorRT-RTX it is a warning."
        ),
        "runtime-invalid": Rule("error", "`runtime` leads out of the backend's folder."),
        "max-batch-size": Rule("error", "`max_batch_size` is negative."),
        "tensor-incomplete": Rule("error", "An input or output lacks its name, type or dims."),
        "tensor-duplicate": Rule("warning", "An input or output is listed twice."),
        "dims-invalid": Rule("error", "A size is neither positive nor -1."),
        "reshape-invalid": Rule("error", "`reshape` does not hold the same elements as `dims`."),
        "format-invalid": Rule("error", "An image or non-linear format does not have three dims."),
        "tensorrt-only": Rule("error", "A field is allowed only for `tensorrt_plan`."),
        "batch-input": Rule("error", "A `batch_input` has the wrong type, sources or targets."),
        "batch-output": Rule("error", "A `batch_output` has the wrong sources or targets."),
        "preferred-batch-size": Rule("error", "A preferred batch size is outside 1 to `max_batch_size`."),
        "priority-level": Rule("error", "A priority is outside 1 to `priority_levels`."),
        "preserve-ordering": Rule("error", "`preserve_ordering` is combined with what reorders requests."),
        "sequence-control": Rule("error", "A sequence control tensor is incomplete or repeated."),
        "sequence-state": Rule("error", "A sequence state's initial value does not fit it."),
        "state-pairing": Rule("error", "Triton would feed one state's output to another state's input."),
        "state-unsafe": Rule("warning", "A state starts undefined, or goes wrong in a batch or as its shape changes."),
        "sequence-strategy": Rule("error", "A sequence batching strategy has a value out of range."),
        "response-cache": Rule("error", "The response cache is combined with sequences or decoupled replies."),
        "instance-group": Rule("error", "An instance group's kind, GPUs or profiles are invalid."),
        "parameter-invalid": Rule("error", "The backend refuses a parameter's value, or an accelerator's parameter."),
        "parameter-ignored": Rule("warning", "The backend accepts an accelerator's parameter, and does not use it."),
        "accelerator-unknown": Rule("error", "The target release's ONNX Runtime backend has no such accelerator."),
        "checksum": Rule("error", "The `checksum` agent cannot read a key, or its file is missing or differs."),
        "agent-not-in-release": Rule("warning", "No stock image has the repository agent."),
        "warmup": Rule("error", "A warm-up sample does not fit the model, or its file is missing or short."),
        "labels": Rule("error", "A label file is missing, or outside the model's folder."),
        "labels-misread": Rule("warning", "Triton would give classes other names than the label file means."),
        "metrics": Rule("error", "A `model_metrics` control is incomplete."),
    },
    "Ensembles": {
        "ensemble-config": Rule("error", "An ensemble lacks its steps, or has a field that ensembles may not."),
        "ensemble-step": Rule("error", "A step lacks its model, its inputs or its outputs."),
        "ensemble-tensor": Rule("error", "A tensor is written twice, never written, unreachable or unused."),
        "ensemble-model-missing": Rule("error", "A step's model, or its version, is not served."),
        "ensemble-cycle": Rule("error", "Ensembles contain each other."),
        "ensemble-mapping": Rule("error", "A step maps a tensor that its model lacks, or leaves an input unmapped."),
        "ensemble-type": Rule("error", "The two ends of a tensor differ in data type."),
        "ensemble-shape": Rule("error", "The two ends of a tensor differ in shape."),
        "ensemble-batch-axis": Rule("warning", "Two ends agree only if one's batch axis is ignored."),
        "ensemble-batch-size": Rule("error", "The ensemble allows a larger batch than one of its steps."),
        "ensemble-decoupled": Rule("error", "A step joins the replies of different decoupled models."),
    },
    "Config against model": {
        "tensor-unknown": Rule("error", "The config names a tensor that the model lacks."),
        "tensor-missing": Rule("error", "The config leaves out a tensor that must be listed."),
        "type-mismatch": Rule("error", "A data type differs from the model's."),
        "type-unsupported": Rule("error", "The backend, in the target release, cannot carry a tensor."),
        "dims-mismatch": Rule("error", "Dims differ from the model's."),
        "batching-unsupported": Rule("error", "`max_batch_size` is set, but a tensor has no dynamic first axis."),
        "batching-unsafe": Rule("error", "A node fails on a batch, or mixes its rows."),
        "optional-input": Rule("error", "ONNX Runtime takes optional inputs only without batching."),
        "onnx-invalid": Rule("error", "The file is not a whole ONNX model, or its types or shapes conflict."),
        "operator-unknown": Rule("error", "ONNX Runtime lacks a node's operator, and no library is named for it."),
        "kernel-missing": Rule("error", "ONNX Runtime has a node's operator, but not for its types."),
        "plugin-missing": Rule("error", "The target release's TensorRT lacks a plugin that the accelerator needs."),
        "locale-needed": Rule("warning", "A StringNormalizer loads only on a server that has its locale."),
        "onnx-too-new": Rule("error", "The IR version or opset is beyond the target release."),
        "runtime-substituted": Rule("warning", "The target release's ONNX Runtime could not be asked; another was."),
        "non-tensor-io": Rule("error", "An input or output is a sequence, a map or an optional."),
        "external-data": Rule("error", "External data is missing, too short, or outside the model's folder."),
        "fp16-overflow": Rule("warning", "FP16 is asked for, and the graph has constants beyond its range."),
    },
    "Python models": {
        "python-environment": Rule(
            "error",
            "`EXECUTION_ENV_PATH` is missing or incomplete, or for another Python or NumPy than the release takes.",
        ),
        "python-environment-unchecked": Rule("info", "The environment is outside the repository."),
        "python-module-dropped": Rule("error", "The model imports a standard module that the release's Python lacks."),
    },
    "Plans": {
        "plan-invalid": Rule("error", "The file is not a TensorRT plan."),
        "plan-truncated": Rule("error", "The plan is shorter than its header says."),
        "plan-prefixed": Rule("error", "An exporter put a JSON block in front of the plan."),
        "plan-library": Rule("error", "An RTX plan is served as a classic one, or the reverse."),
        "plan-version": Rule("error", "The plan is from another TensorRT than the target release's."),
        "plan-key": Rule("error", "A `cc_model_filenames` key never matches, or names another architecture's plan."),
        "plan-coverage": Rule("error", "An architecture of the fleet has no plan."),
        "plan-profile": Rule("error", "The plan's profiles do not cover what the config promises."),
        "plan-unchecked": Rule("info", "A plan without tritongen's record does not show its tensors or profiles."),
    },
}
RULES = {code: rule for group in GROUPS.values() for code, rule in group.items()}
