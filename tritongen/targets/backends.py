"""What each of Triton's backends is called, and what it can do. Code asks this table instead of comparing names."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class BackendTraits:
    name: str
    forms: tuple[tuple[str, str], ...] = ()
    """Each `platform` that selects it ("" for none), with the model file that Triton then looks for."""
    serves: Literal["onnx", "plans", "code", "steps", "other"] = "other"
    """What its model is. This chooses how tritongen builds, lints and explains it."""
    title: str = ""
    long_title: str = ""
    """The title in a message that has to tell the two TensorRT backends apart."""
    nicknames: tuple[str, ...] = ()
    """The names that users write for it by mistake."""
    suffixes: tuple[str, ...] = ()
    """The suffixes of the files that users mean as its model."""
    embedded_files: tuple[str, ...] | None = None
    """Our Python-based backend in `server/backends`, model.py first. None if the embedded server lacks it."""
    is_in_stock_images: bool = True
    """Whether NGC's images have it. If so, the Triton release decides its version. If not, every server runs ours."""
    is_installed_on_demand: bool = False
    """Whether the embedded server may download the version that built a plan, where this machine has another."""
    selects_profiles: bool = False
    """Whether an instance uses only the optimization profiles that its group lists, instead of all."""
    compiles_when_serving: bool = False
    """Whether the first request of a new shape can stall while kernels are compiled."""
    completes_tensors: bool = True
    """Whether it may fill in the inputs and outputs that a config leaves out."""
    limits_warmup_batch: bool = False
    """Whether it is known to refuse a warm-up sample with more rows than `max_batch_size`."""
    platform_follows_file: bool = False
    """Whether Triton chooses among its platforms by the model file that exists, instead of taking the first."""
    loads_model_py: bool = False
    """Whether a `model.py` can be its model."""
    opens_model_file: bool = False
    """Whether a backend that serves "other" fails without the file, or folder, that the config names."""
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

    def has_library_in(self, folders: Iterable[Path], runtime: str) -> bool:
        """Return whether a model brings this backend's library along, in one of these folders."""
        return any((folder / (runtime or f"libtriton_{self.name}.so")).is_file() for folder in folders)


_SHARED = ("config_fields.py", "declared_tensors.py", "implicit_state.py", "ragged.py", "batching.py")
_FOR_PLANS = ("tensorrt_model.py", *_SHARED, "cuda_memory.py", "request_memory.py", "rtx_kernels.py", "engine_clock.py")

TENSORRT = BackendTraits(
    "tensorrt",
    (("tensorrt_plan", "model.plan"),),
    serves="plans",
    title="TensorRT",
    long_title="classic TensorRT",
    nicknames=("trt",),
    suffixes=(".plan", ".engine", ".trt"),
    embedded_files=_FOR_PLANS,
    selects_profiles=True,
    limits_warmup_batch=True,
    extra="tensorrt",
)
TENSORRT_RTX = BackendTraits(
    "tensorrt_rtx",
    serves="plans",
    title="RTX",
    long_title="TensorRT-RTX",
    embedded_files=_FOR_PLANS,
    is_in_stock_images=False,
    is_installed_on_demand=True,
    compiles_when_serving=True,
    extra="rtx",
)
ONNXRUNTIME = BackendTraits(
    "onnxruntime",
    (("onnxruntime_onnx", "model.onnx"),),
    serves="onnx",
    title="ONNX Runtime",
    nicknames=("onnx", "ort"),
    suffixes=(".onnx",),
    embedded_files=("onnxruntime_model.py", *_SHARED),
    limits_warmup_batch=True,
)
FIL = BackendTraits("fil", opens_model_file=True)
ENSEMBLE = BackendTraits("ensemble", (("ensemble", ""),), serves="steps", embedded_files=())
UNKNOWN = BackendTraits("unknown", embedded_files=())
"""Stands for a backend that cannot be determined. It counts as embedded, so that Triton gets to say what is wrong."""

# In the order in which Triton tries them on a config that names no backend.
BACKENDS = (
    BackendTraits(
        "tensorflow",
        (("tensorflow_savedmodel", "model.savedmodel"), ("tensorflow_graphdef", "model.graphdef")),
        platform_follows_file=True,
        opens_model_file=True,
    ),
    TENSORRT,
    ONNXRUNTIME,
    BackendTraits("openvino", (("", "model.xml"),), opens_model_file=True),
    BackendTraits(
        "pytorch",
        (("pytorch_libtorch", "model.pt"), ("torch_aoti", "model.pt2")),
        nicknames=("torch",),
        suffixes=(".pt",),
        completes_tensors=False,
        loads_model_py=True,
    ),
    BackendTraits(
        "python", (("", "model.py"),), serves="code", suffixes=(".py",), embedded_files=(), loads_model_py=True
    ),
    FIL,
    BackendTraits("identity", completes_tensors=False),
    TENSORRT_RTX,
    ENSEMBLE,
    UNKNOWN,
)
FORMS = [(traits.name, platform, file) for traits in BACKENDS for platform, file in traits.forms if file]
"""Backend, platform and model file, as Triton completes a config from any one of them."""
_BY_NAME = {traits.name: traits for traits in BACKENDS}


def backend(name: str) -> BackendTraits:
    """Return a backend's traits. A backend that is not in the table gets the defaults."""
    return _BY_NAME.get(name) or BackendTraits(name)


def backend_of_platform(platform: str) -> str | None:
    return next((traits.name for traits in BACKENDS if platform and platform in dict(traits.forms)), None)
