"""The TensorRT plugins that an ONNX model needs from the `tensorrt` accelerator, against the release's TensorRT."""

from collections.abc import Iterable
from pathlib import Path

import onnx

from tritongen.linting.model import LintedModel
from tritongen.targets.releases import plugins_dropped, plugins_in

PLUGIN_DOMAIN = "trt.plugins"


def check_plugins(model: LintedModel, nodes: Iterable[onnx.NodeProto], path: Path) -> None:
    listed = model.config.optimization.execution_accelerators.gpu_execution_accelerator
    accelerators = [entry for entry in listed if entry.name == "tensorrt" and model.may_use_gpu]
    if not accelerators or any("trt_extra_plugin_lib_paths" in entry.parameters for entry in accelerators):
        return
    names = {node.op_type for node in nodes if node.domain == PLUGIN_DOMAIN}
    if not names or not (tensorrt := model.release_value("tensorrt", "plugins")):
        return
    dropped = plugins_dropped(tensorrt)
    for name in sorted(names - plugins_in(tensorrt)):
        message = f"The release has TensorRT {tensorrt}, which is not known to have the plugin {name}."
        if name in dropped:
            message = f"The release has TensorRT {tensorrt}, and TensorRT dropped the plugin {name} in {dropped[name]}."
        remedy = "Export the model without it, or name its library in the accelerator's trt_extra_plugin_lib_paths."
        model.report("plugin-missing", message, remedy, file=path, certain=name in dropped)
