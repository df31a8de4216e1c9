"""`tensor_types` and `outputs`: what clients send changes, and the reference stays the source model."""

import numpy as np
import onnx
import pytest
import tritonclient.grpc as triton
from onnx import TensorProto as T
from PIL import Image
from small_models import samples, weights, written
from support import codes, config_of
from zoo import io, model, op

import tritongen
from tritongen import pbtxt
from tritongen.errors import BadInput
from tritongen.repository.store import read_record

pytestmark = [pytest.mark.server, pytest.mark.xdist_group("client types")]
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
PREPROCESS = {"crop": 4, "mean": MEAN.tolist(), "std": STD.tolist()}
PIXELS = np.random.default_rng(0).integers(0, 256, (24, 3, 4, 4), np.uint8)
SCALED = ((PIXELS / 255 - MEAN[:, None, None]) / STD[:, None, None]).astype(np.float32)
MATRIX = weights(48, 5)


def classifier(path):
    nodes = [op("Flatten", "image", "features"), op("MatMul", "features w", "logits"), op("Exp", "features", "spare")]
    outputs = [io("logits", ["N", 5]), io("features", ["N", 48]), io("spare", ["N", 48])]
    onnx.save(model(nodes, [io("image", ["N", 3, 4, 4])], outputs, {"w": MATRIX}), path)
    return path


def lookup(path, offset=0):
    nodes = [op("Gather", "table ids", "rows"), op("Add", "ids offset", "moved")]
    outputs = [io("rows", ["N", 3, 4]), io("moved", ["N", 3], T.INT64)]
    constants = {"table": weights(50, 4), "offset": np.array(offset, np.int64)}
    onnx.save(model(nodes, [io("ids", ["N", 3], T.INT64)], outputs, constants), path)
    return path


def types_of(folder):
    config = config_of(folder)
    return {entry.name: pbtxt.type_name(entry).removeprefix("TYPE_") for entry in (*config.input, *config.output)}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    home = tmp_path_factory.mktemp("types")
    classifier(home / "net.onnx"), lookup(home / "ids.onnx"), lookup(home / "large.onnx", 2**40)
    samples(home / "pixels.npz", image=PIXELS), samples(home / "scaled.npz", image=SCALED)
    (home / "images").mkdir()
    for index, pixels in enumerate(PIXELS):
        Image.fromarray(pixels.transpose(1, 2, 0)).save(home / f"images/{index}.png")
    spec = f"""
        backend: onnxruntime
        models:
          pixels:
            {{source: net.onnx, tensor_types: {{image: uint8}}, preprocess: {PREPROCESS}, outputs: [logits]}}
          half: {{source: net.onnx, tensor_types: {{image: FP16, logits: fp16, features: fp16}}}}
          ids: {{source: ids.onnx, tensor_types: {{ids: int32, moved: int32}}}}
          overflows: {{source: large.onnx, tensor_types: {{moved: int32}}}}
          step: {{source: net.onnx, tensor_types: {{image: uint8}}, outputs: logits}}
        ensembles:
          files: {{steps: [decode_image, {{model: step}}], preprocess: {PREPROCESS}, data: images}}
    """
    assert tritongen.build(written(home / "spec.yaml", spec), home / "repo").passed
    with tritongen.serve(home / "repo") as endpoint:

        def validate(name, **options):
            return tritongen.validate(home / "repo", name=name, server=f"grpc://{endpoint.grpc}", **options)

        validate.home, validate.address = home, endpoint.grpc
        yield validate


def test_the_config_and_the_graph_have_only_what_was_asked_for(served):
    repo = served.home / "repo"
    assert types_of(repo / "pixels") == {"image": "UINT8", "logits": "FP32"}
    assert types_of(repo / "half") == {"image": "FP16", "logits": "FP16", "features": "FP16", "spare": "FP32"}
    assert types_of(repo / "ids") == {"ids": "INT32", "rows": "FP32", "moved": "INT32"}
    assert "Exp" not in {node.op_type for node in onnx.load(repo / "pixels/1/model.onnx").graph.node}


def test_a_client_that_sends_pixels_gets_the_source_models_answer(served):
    tensor = triton.InferInput("image", [8, 3, 4, 4], "UINT8").set_data_from_numpy(PIXELS[:8])
    with triton.InferenceServerClient(served.address) as client:
        found = client.infer("pixels", [tensor]).as_numpy("logits")
    np.testing.assert_allclose(found, SCALED[:8].reshape(8, -1) @ MATRIX, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        *(("pixels", data) for data in (None, "pixels.npz", "scaled.npz", "images")),
        *((n, None) for n in ("half", "ids", "files")),
    ],
)
def test_each_is_validated_against_the_source(served, name, data):
    results = served(name, data=data and served.home / data, strict=False)
    assert {validation.status for validation in results.validations} == {"passed"}, results.findings


def test_a_value_that_the_smaller_type_cannot_hold_fails(served):
    results = served("overflows")
    assert codes(results, "error") == ["validation-failed"] and "moved" in results.findings[0].message
    assert "`tensor_types` sends 'moved' as INT32" in results.findings[0].remedy


def test_samples_that_were_scaled_otherwise_show_a_wrong_preprocess(served, tmp_path):
    with pytest.raises(BadInput, match="not a whole number from 0 to 255"):
        served("pixels", data=samples(tmp_path / "other.npz", image=(PIXELS / 255).astype(np.float32)))


def test_wrong_scaling_in_the_served_graph_fails(tmp_path):
    options = {"backend": "onnxruntime", "tensor_types": {"image": "uint8"}, "preprocess": PREPROCESS}
    tritongen.build(classifier(tmp_path / "m.onnx"), tmp_path / "repo", **options)
    graph = onnx.load(tmp_path / "repo/m/1/model.onnx")
    offset = next(node for node in graph.graph.node if node.name == "image__offset").attribute[0].t
    offset.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(offset)[:, ::-1].copy()))
    (tmp_path / "repo/m/1/model.onnx").unlink()
    onnx.save(graph, tmp_path / "repo/m/1/model.onnx")
    assert codes(tritongen.validate(tmp_path / "repo"), "error") == ["validation-failed"]


def test_a_repository_that_is_taken_over_keeps_its_types_also_when_it_is_rebuilt(served, tmp_path):
    for number, entry in enumerate(
        [f"data: {served.home}/pixels.npz", f"source: {served.home}/net.onnx, precision: fp16"]
    ):
        spec = f"existing_models: {{pixels: {{folder: {served.home}/repo/pixels, {entry}}}}}"
        assert tritongen.build(written(tmp_path / "spec.yaml", spec), tmp_path / f"repo{number}").passed
        record = read_record(tmp_path / f"repo{number}/pixels")
        assert (record.interface.client_types.datatypes, record.outputs) == ({"image": "UINT8"}, ("logits",))


def test_a_quantized_plan_takes_pixels(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    options = {"tensor_types": {"image": "uint8", "logits": "fp16"}, "preprocess": PREPROCESS, "outputs": "logits"}
    options |= {"precision": "int8", "calibration": samples(tmp_path / "c.npz", image=PIXELS), "max_drop": 0.2}
    results = tritongen.build(
        classifier(tmp_path / "m.onnx"), tmp_path / "repo", backend="tensorrt_rtx", arch="L4", **options
    )
    assert results.passed and types_of(tmp_path / "repo/m") == {"image": "UINT8", "logits": "FP16"}
    assert (tmp_path / "repo/m/warmup/input_0").stat().st_size == 48


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"tensor_types": {"imag": "fp16"}}, "Did you mean 'image'"),
        ({"tensor_types": {"image": "int32"}}, "INT32 stands only for INT64"),
        ({"tensor_types": {"image": "int4"}}, "--tensor-type"),
        ({"tensor_types": {"image": "uint8"}}, "nothing says how the model wants them scaled"),
        ({"tensor_types": {"image": "uint8"}, "preprocess": {"layout": "nhwc"}}, "Correct `color` or `layout`"),
        ({"tensor_types": {"logits": "uint8"}, "preprocess": PREPROCESS}, "no input of images"),
        ({"tensor_types": {"spare": "fp16"}, "outputs": ["logits"]}, "neither send nor receive"),
        ({"outputs": ""}, "--only-outputs"),
        ({"outputs": ["logit"]}, "Did you mean 'logits'"),
    ],
)
def test_refusals(options, said, tmp_path):
    with pytest.raises(BadInput) as raised:
        tritongen.build(classifier(tmp_path / "m.onnx"), tmp_path / "repo", backend="onnxruntime", **options)
    assert said in repr(raised.value.finding) and not (tmp_path / "repo").exists()
