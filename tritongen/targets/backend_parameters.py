"""The parameters that Triton's backends parse while they load a model, and the values that each release takes.

Read from the release branches of onnxruntime_backend, python_backend and fil_backend, and from ONNX Runtime's parser
of provider options.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

LAST_READ = "26.06"
"""A later release may take more than these tables list."""


class Values(NamedTuple):
    pattern: str
    description: str

    def allow(self, text: str) -> bool:
        return bool(re.fullmatch(self.pattern, text, re.DOTALL))


class Parameter(NamedTuple):
    key: str
    values: Values
    since: str = ""
    """The Triton release from which this row replaces the earlier rows of its key."""
    needs_gpu: bool = False
    """Whether the parameter is read only for an instance on a GPU."""


class Accelerator(NamedTuple):
    name: str
    field: str
    parameters: Sequence[Parameter] | None
    """The only keys that the backend accepts, or None if it reads no parameter of this accelerator."""
    since: str = ""
    overwritten: Sequence[str] = ()
    """The keys that the backend accepts here, and then sets from the model's own `parameters` or their defaults."""


def _one_of(*texts: str) -> Values:
    return Values("|".join(map(re.escape, texts)), f"one of {', '.join(texts)}")


def _below(end: int, description: str) -> Values:
    """Match a number below `end`, which is a single digit, as Triton parses it."""
    return Values(rf"\s*\+?0*[0-{end - 1}](\D.*)?", description)


def _rows(keys: str, values: Values, since: str = "", *, needs_gpu: bool = False) -> list[Parameter]:
    return [Parameter(key, values, since, needs_gpu) for key in keys.split()]


_TEXT = Values(".*", "any text")
# Triton ignores whatever follows a number, and takes a switch in any case.
_NUMBER = Values(r"\s*[+-]?[0-9].*", "a whole number")
_SWITCH = Values("(?i:1|0|true|false|on|off)", "one of 1, 0, true, false, on, off")
# ONNX Runtime is stricter with the text that Triton passes on to it.
_ORT_NUMBER = Values(r"[+-]?[0-9]+", "a whole number, with nothing after it")
_ORT_SIZE = Values(r"\+?[0-9]+", "a number of bytes, with no unit")
_ORT_SWITCH = _one_of("1", "0", "true", "false", "True", "False")

FIL_MODEL_FILES = {
    "xgboost": "xgboost.model",
    "xgboost_json": "xgboost.json",
    "lightgbm": "model.txt",
    "treelite_checkpoint": "checkpoint.tl",
    "xgboost_ubj": "xgboost.ubj",
}
"""The file that the FIL backend opens for each `model_type`, unless the config names one."""

MODEL_PARAMETERS: dict[str, list[Parameter]] = {
    "onnxruntime": [
        Parameter("execution_mode", _below(2, "0 for sequential, or 1 for parallel")),
        *_rows("intra_op_thread_count inter_op_thread_count", _NUMBER),
        *_rows("enable_mem_arena enable_mem_pattern", _SWITCH),
        *_rows("cudnn_conv_algo_search arena_extend_strategy gpu_mem_limit", _NUMBER, needs_gpu=True),
        Parameter("do_copy_in_default_stream", _SWITCH, needs_gpu=True),
        Parameter("cudnn_conv_algo_search", _below(3, "0, 1 or 2"), "24.06", needs_gpu=True),
        Parameter("arena_extend_strategy", _below(2, "0 or 1"), "24.06", needs_gpu=True),
        Parameter("gpu_mem_limit", _ORT_SIZE, "24.06", needs_gpu=True),
        Parameter("do_copy_in_default_stream", _ORT_SWITCH, "24.06", needs_gpu=True),
    ],
    "python": [Parameter("FORCE_CPU_ONLY_INPUT_TENSORS", _one_of("yes", "no"))],
    "fil": [
        Parameter("model_type", _one_of(*(kind for kind in FIL_MODEL_FILES if kind != "xgboost_ubj"))),
        Parameter("model_type", _one_of(*FIL_MODEL_FILES), "24.10"),
    ],
}
"""The parameters that each backend parses. A model may have any other parameter besides."""

_TENSORRT = [
    Parameter("precision_mode", _one_of("FP32", "FP16", "INT8")),
    Parameter("precision_mode", _one_of("FP32", "FP16", "BF16", "INT8"), "26.02"),
    Parameter("max_workspace_size_bytes", _NUMBER),
    Parameter("max_workspace_size_bytes", _ORT_SIZE, "24.02"),
    *_rows("int8_use_native_calibration_table trt_engine_cache_enable", _SWITCH),
    *_rows("int8_use_native_calibration_table trt_engine_cache_enable", _ORT_SWITCH, "24.02"),
    *_rows("int8_calibration_table_name trt_engine_cache_path", _TEXT),
    *_rows(
        """trt_build_heuristics_enable trt_context_memory_sharing_enable trt_cuda_graph_enable trt_detailed_build_log
        trt_dla_enable trt_dump_ep_context_model trt_dump_subgraphs trt_force_sequential_engine_build
        trt_force_timing_cache trt_layer_norm_fp32_fallback trt_sparsity_enable trt_timing_cache_enable""",
        _ORT_SWITCH,
        "24.04",
    ),
    *_rows(
        """trt_auxiliary_streams trt_builder_optimization_level trt_dla_core trt_ep_context_embed_mode
        trt_max_partition_iterations trt_min_subgraph_size""",
        _ORT_NUMBER,
        "24.04",
    ),
    *_rows(
        """trt_engine_cache_prefix trt_ep_context_file_path trt_extra_plugin_lib_paths trt_profile_max_shapes
        trt_profile_min_shapes trt_profile_opt_shapes trt_tactic_sources trt_timing_cache_path""",
        _TEXT,
        "24.04",
    ),
]

# These go to ONNX Runtime as they are. They are those of its latest source, so an older one may refuse some.
_CUDA = [
    *_rows(
        """cudnn_conv1d_pad_to_nc1d cudnn_conv_use_max_workspace enable_cuda_graph enable_cudnn
        enable_skip_layer_norm_strict_mode fuse_conv_bias prefer_nhwc tunable_op_enable tunable_op_tuning_enable
        use_ep_level_unified_stream use_tf32""",
        _ORT_SWITCH,
    ),
    *_rows("external_data_loader_reading_threads sdpa_kernel tunable_op_max_tuning_duration_ms", _ORT_NUMBER),
    Parameter("gpu_device_mem_limit", _ORT_SIZE),
    Parameter("do_copy_in_default_stream", _SWITCH),
    *_rows(
        """arena_extend_strategy cudnn_conv_algo_search device_id gpu_external_alloc gpu_external_empty_cache
        gpu_external_free gpu_mem_limit has_user_compute_stream user_compute_stream""",
        _TEXT,
    ),
]

GPU_ACCELERATORS, CPU_ACCELERATORS = "gpu_execution_accelerator", "cpu_execution_accelerator"
ONNXRUNTIME_ACCELERATORS = {
    accelerator.name: accelerator
    for accelerator in (
        Accelerator("tensorrt", GPU_ACCELERATORS, _TENSORRT),
        Accelerator(
            "cuda",
            GPU_ACCELERATORS,
            _CUDA,
            since="24.06",
            overwritten=(
                "arena_extend_strategy",
                "cudnn_conv_algo_search",
                "do_copy_in_default_stream",
                "gpu_mem_limit",
            ),
        ),
        Accelerator("openvino", CPU_ACCELERATORS, None),
    )
}
