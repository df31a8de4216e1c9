"""What each of Triton's backends is called, and what it can do. Code asks this table instead of comparing names."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class BackendTraits:
    name: str
    forms: tuple[tuple[str, str], ...] = ()
    """Each `platform` that selects it ("" for none), with the model file that Triton then looks for."""
    serves: Literal["onnx", "plans", "code", "steps", "other"] = "other"
    title: str = ""
    suffixes: tuple[str, ...] = ()
    """Of the files that users mean as its model."""
    embedded_files: tuple[str, ...] | None = None
    """Our Python-based backend in `server/backends`, model.py first. None if the embedded server lacks it."""
    is_in_stock_images: bool = True
    """A backend that is not can only be our Python-based one, on every server."""
    selects_profiles: bool = False
    """Does an instance use only the optimization profiles that its group lists, instead of all?"""
    compiles_when_serving: bool = False
    """Can the first request of a new shape stall while kernels are compiled?"""
    extra: str = ""
    """The extra of tritongen that installs its builder."""

    @property
    def platform(self) -> str:
        return self.forms[0][0] if self.forms else ""

    @property
    def selector(self) -> dict[str, str]:
        """The field by which a config that tritongen writes chooses it."""
        return {"platform": self.platform} if self.platform else {"backend": self.name}

    @property
    def is_embedded(self) -> bool:
        return self.embedded_files is not None


_FOR_PLANS = ("tensorrt_model.py", "batching.py", "cuda_memory.py", "request_memory.py", "rtx_kernels.py")

# In the order in which Triton tries them on a config that names no backend.
BACKENDS = (
    BackendTraits(
        "tensorflow", (("tensorflow_savedmodel", "model.savedmodel"), ("tensorflow_graphdef", "model.graphdef"))
    ),
    TENSORRT := BackendTraits(
        "tensorrt",
        (("tensorrt_plan", "model.plan"),),
        "plans",
        title="TensorRT",
        suffixes=(".plan", ".engine", ".trt"),
        embedded_files=_FOR_PLANS,
        selects_profiles=True,
        extra="tensorrt",
    ),
    ONNXRUNTIME := BackendTraits(
        "onnxruntime",
        (("onnxruntime_onnx", "model.onnx"),),
        "onnx",
        title="ONNX Runtime",
        suffixes=(".onnx",),
        embedded_files=("onnxruntime_model.py", "batching.py"),
    ),
    BackendTraits("openvino", (("", "model.xml"),)),
    BackendTraits("pytorch", (("pytorch_libtorch", "model.pt"), ("torch_aoti", "model.pt2")), suffixes=(".pt",)),
    BackendTraits("python", (("", "model.py"),), "code", suffixes=(".py",), embedded_files=()),
    BackendTraits(
        "tensorrt_rtx",
        serves="plans",
        title="RTX",
        embedded_files=_FOR_PLANS,
        is_in_stock_images=False,
        compiles_when_serving=True,
        extra="rtx",
    ),
    ENSEMBLE := BackendTraits("ensemble", (("ensemble", ""),), "steps", embedded_files=()),
    # Triton, and not tritongen, is to say what is wrong with a model whose backend cannot be told.
    UNKNOWN := BackendTraits("unknown", embedded_files=()),
)
FORMS = [(traits.name, platform, file) for traits in BACKENDS for platform, file in traits.forms if file]
"""Backend, platform and model file, as Triton completes a config from any one of them."""
_BY_NAME = {traits.name: traits for traits in BACKENDS}


def backend(name: str) -> BackendTraits:
    """Nothing is assumed of a backend that is not in the table."""
    return _BY_NAME.get(name) or BackendTraits(name)


def backend_of_platform(platform: str) -> str | None:
    return next((traits.name for traits in BACKENDS if platform and platform in dict(traits.forms)), None)
