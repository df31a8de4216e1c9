"""Checks a model's `tensor_types` against its interface, and records them in the interface."""

from tritongen.errors import BadInput, suggest
from tritongen.findings import Finding
from tritongen.records.checks import Preprocess
from tritongen.records.interface import ClientTypes, Interface, Tensor, Values
from tritongen.records.model import Toolchain
from tritongen.spec.schema import Settings
from tritongen.targets.tensorrt import Feature, supports

_STANDS_FOR = {"UINT8": "FP32", "FP16": "FP32", "INT32": "INT64"}
"""For each type that clients may use, the type in the source model that it replaces."""


def with_client_types(name: str, interface: Interface, settings: Settings) -> Interface:
    tensors = {tensor.name: tensor for tensor in (*interface.client_inputs, *interface.client_outputs)}
    datatypes = {}
    for tensor, asked in sorted(settings.tensor_types.items()):
        if tensor not in tensors:
            message = f"`tensor_types` names '{tensor}', which clients neither send nor receive."
            remedy = suggest(tensor, tensors)
            if settings.outputs:
                remedy += " An output must also be among `outputs`."
            raise BadInput("spec-invalid", name, message, remedy)
        if (datatype := asked.upper()) != tensors[tensor].datatype:
            _check(name, tensors[tensor], datatype, interface, settings)
            datatypes[tensor] = datatype
    if not datatypes:
        return interface
    has_pixels = "UINT8" in datatypes.values()
    types = ClientTypes(datatypes=datatypes, preprocess=settings.preprocess if has_pixels else None)
    pixels = {tensor: Values(kind="pixels", preprocess=steps) for tensor, steps in types.pixel_inputs.items()}
    return interface.updated(client_types=types, values=interface.values and interface.values | pixels)


def with_servable_shape_tensors(name: str, interface: Interface, toolchain: Toolchain) -> Interface:
    """Narrow shape tensors to INT32 where Triton needs it.

    TensorRT 10.0 and 10.1 keep a shape tensor in INT64, but the Triton releases that ship them take only INT32.
    """
    int64_names = [
        tensor.name
        for tensor in interface.inputs
        if tensor.name in interface.shape_tensors and tensor.datatype == "INT64"
    ]
    if not int64_names or not supports(toolchain, Feature.INT64) or supports(toolchain, Feature.INT64_SHAPE_TENSORS):
        return interface
    types = interface.client_types or ClientTypes(datatypes={})
    types = types.updated(datatypes=types.datatypes | dict.fromkeys(int64_names, "INT32"))
    message = (
        f"Before 24.07, Triton takes sizes only as INT32, so the plans take {', '.join(map(repr, int64_names))} so."
    )
    finding = Finding("type-narrowed", "warning", name, message, "Clients must use INT32.")
    return interface.updated(client_types=types, findings=(*interface.findings, finding))


def _check(name: str, tensor: Tensor, datatype: str, interface: Interface, settings: Settings) -> None:
    is_input = any(other.name == tensor.name for other in interface.inputs)
    is_output = any(other.name == tensor.name for other in interface.outputs)
    replaced = _STANDS_FOR[datatype]
    for is_refused, reason in [
        (tensor.datatype != replaced, f"it is {tensor.datatype}, and {datatype} stands only for {replaced}"),
        (is_input and is_output, "it is both an input and an output"),
        (tensor.name in interface.shape_tensors, "its values are the sizes of other tensors"),
        (datatype == "UINT8" and (is_output or len(tensor.shape) != 4), "it is no input of images, with four axes"),
    ]:
        if is_refused:
            message = f"'{tensor.name}' cannot travel as {datatype}, because {reason}."
            raise BadInput("spec-invalid", name, message, "Leave it out of `tensor_types`.")
    if datatype == "UINT8":
        _check_scaling(name, tensor, settings.preprocess)


def _check_scaling(name: str, tensor: Tensor, preprocess: Preprocess | None) -> None:
    from tritongen.data.images import check_channels

    if preprocess is None:
        message = f"'{tensor.name}' is to take UINT8 pixels, and nothing says how the model wants them scaled."
        remedy = "Declare it in the spec, such as `preprocess: {divide: 255, mean: [...], std: [...]}`."
        raise BadInput("preprocess-missing", name, message, remedy)
    channels = check_channels(preprocess)
    if tensor.shape[1 if preprocess.layout == "nchw" else 3] not in (-1, channels):
        message = (
            f"'{tensor.name}' is {list(tensor.shape)}, and `preprocess` has {channels} channels, {preprocess.layout}."
        )
        raise BadInput("spec-invalid", name, message, "Correct `color` or `layout`.")
