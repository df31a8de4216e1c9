import json
import os
import re
import subprocess
import sys
from importlib import metadata

import jsonschema
import pytest
import zoo
from bundled import client, command, documents, hand_written, plan_model, pods, python_model, tensors
from support import ROOT, checkout, codes, snapshot

import tritongen
from tritongen.errors import BadInput

NGC = "nvcr.io/nvidia/tritonserver:{}-py3"
ODD = "a \"b\" 'c' $HOME $(x) {{ 1 }} #\\\n: é"


@pytest.fixture
def repo(tmp_path):
    return tmp_path / "repo"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def packed(repo, out, **options):
    """Bundle without a validation, and leave out the warning about that."""
    results = tritongen.bundle(repo, out, unvalidated=True, **options)
    return results.updated(findings=tuple(one for one in results.findings if one.code != "not-validated"))


def refusal(repo, out, **options):
    with pytest.raises(BadInput) as raised:
        packed(repo, out, **options)
    assert not out.exists()
    return str(raised.value)


def admitted(pod):
    terms = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    return [
        f"{major}.{minor}"
        for labels in ({rule["key"]: rule["values"] for rule in term["matchExpressions"]} for term in terms)
        for major in labels["nvidia.com/gpu.compute.major"]
        for minor in labels["nvidia.com/gpu.compute.minor"]
    ]


def test_pods_are_kept_to_the_architectures_that_every_model_has_a_plan_for(repo, out):
    plan_model(repo / "a", ["7.5", "8.0", "8.9", "12.0"])
    plan_model(repo / "b", ["7.5", "8.6", "8.9", "12.0"])
    assert packed(repo, out).bundle.archs == ("sm75", "sm89", "sm120")
    for pod in pods(out):
        assert admitted(pod) == ["7.5", "8.9", "12.0"]
        assert pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 1
    devices = documents(out / "compose.yaml")[0]["services"]["triton"]["deploy"]["resources"]["reservations"]["devices"]
    assert devices == [{"driver": "nvidia", "count": 1, "capabilities": ["gpu"]}]
    assert not list(out.rglob("*.log"))
    assert packed(repo, out, arch="L4", force=True).bundle.archs == ("sm89",)
    assert "sm80: a has sm75, sm80" in refusal(repo, out / "other", arch="A100")


def test_a_gpu_is_asked_for_only_where_it_is_needed(repo, out):
    python_model(repo / "m")
    packed(repo, out)
    assert not [name for name in ("compose", "kubernetes", "kserve") if "gpu" in (out / f"{name}.yaml").read_text()]
    python_model(repo / "m", config="instance_group { kind: KIND_GPU gpus: [1] }")
    packed(repo, out, force=True)
    assert pods(out)[0]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 2}
    assert "affinity" not in pods(out)[0]


def test_models_that_share_no_gpu_or_no_tensorrt_are_refused_but_can_be_bundled_apart(repo, out):
    plan_model(repo / "a", ["7.5"])
    plan_model(repo / "b", ["8.9"])
    assert "a has sm75; b has sm89" in refusal(repo, out)
    plan_model(repo / "b", ["7.5"], tensorrt=(10, 3, 0, 26))
    assert "a from 10.11.0.33, b from 10.3.0.26" in refusal(repo, out, image="own/triton")
    assert "cannot load: b from 10.3.0.26" in refusal(repo, out, name="b", triton="25.06")
    assert packed(repo, out, name="b").bundle.base_image == NGC.format("24.08")
    assert [path.name for path in (out / "image/models").iterdir()] == ["b"]
    assert documents(out / "kserve.yaml")[0]["metadata"]["name"] == "b"


def test_a_jetson_gets_its_image_and_its_runtime(repo, out):
    plan_model(repo / "m", ["8.7", "8.9"])
    assert "--arch" in refusal(repo, out, triton="25.06")
    assert packed(repo, out, triton="25.06", arch="orin").bundle.base_image == NGC.format("25.06") + "-igpu"
    service = documents(out / "compose.yaml")[0]["services"]["triton"]
    assert (service["runtime"], service["group_add"], "deploy" in service) == ("nvidia", ["44"], False)
    assert service["environment"] == ["NVIDIA_VISIBLE_DEVICES=all"]
    assert [pod["runtimeClassName"] for pod in pods(out)] == ["nvidia"] * 2
    assert packed(repo, out, triton="25.06", arch="L4", force=True).bundle.base_image == NGC.format("25.06")
    assert "runtime" not in documents(out / "compose.yaml")[0]["services"]["triton"]


def test_knative_gets_only_what_it_admits_and_waits_as_long_as_the_probe(repo, out):
    python_model(repo / "m")
    packed(repo, out)
    annotations, pod = documents(out / "kserve.yaml")[0]["metadata"]["annotations"], pods(out)[1]
    assert set(pod) <= {"minReplicas", "automountServiceAccountToken", "enableServiceLinks", "volumes", "containers"}
    probe, deadline = pod["containers"][0]["startupProbe"], annotations["serving.knative.dev/progress-deadline"]
    assert int(deadline.removesuffix("s")) > probe["periodSeconds"] * probe["failureThreshold"]
    packed(repo, out, arch="L4", force=True)
    annotations = documents(out / "kserve.yaml")[0]["metadata"]["annotations"]
    assert annotations == {"serving.kserve.io/deploymentMode": "RawDeployment"} and "affinity" in pods(out)[1]


def test_what_a_plan_does_not_tell_must_be_given(repo, out):
    plan_model(repo / "m", [], tensorrt=(0, 0, 0, 0))
    assert "--triton" in refusal(repo, out, arch="T4")
    assert "--arch" in refusal(repo, out, triton="24.04")
    assert packed(repo, out, triton="24.04", arch="T4").bundle.archs == ("sm75",)


@pytest.mark.server
def test_the_image_and_the_flags_follow_the_records(repo, out, zoo_model):
    source = zoo_model("plain_batch")
    tritongen.build(source, repo, name="a", backend="onnxruntime", triton="26.04", bench={"shared_memory": "system"})
    assert codes(packed(repo, out)) == []
    assert f"\nFROM {NGC.format('26.04')}\n" in (out / "Dockerfile").read_text()
    assert command(out) == ["tritonserver", "--model-repository=/models", "--allow-client-shm=true"]
    assert documents(out / "compose.yaml")[0]["services"]["triton"]["ipc"] == "host"
    assert "pid" not in documents(out / "compose.yaml")[0]["services"]["triton"]
    packed(repo, out, force=True, shared_memory="cuda")
    assert documents(out / "compose.yaml")[0]["services"]["triton"]["pid"] == "host"
    for options in ({"triton": "26.03"}, {"shared_memory": "none"}):
        assert packed(repo, out, force=True, **options).bundle.flags == ("--model-repository=/models",)
    assert "--triton" in refusal(repo, out / "other", image="own/triton")
    tritongen.build(source, repo, name="b", backend="onnxruntime", triton="25.06")
    assert f"a for {NGC.format('26.04')}; b for {NGC.format('25.06')}" in refusal(repo, out / "other")


def test_a_recorded_plugin_is_copied_and_named_to_the_server(repo, out, zoo_model):
    tritongen.build(zoo_model("plain_batch"), repo, name="m", backend="onnxruntime", image="own/triton:1")
    record = json.loads((repo / "m/tritongen.json").read_text())
    record["files"]["1/plugin.a $b.so"] = "0" * 64
    hand_written(
        repo / "m", 'backend: "onnxruntime"', {"tritongen.json": json.dumps(record), "1/plugin.a $b.so": "code"}
    )
    assert packed(repo, out).bundle.base_image == "own/triton:1"
    assert command(out)[-1] == "--backend-config=tensorrt,plugins=/models/m/1/plugin.a $b.so"
    assert (out / "image/models/m/1/plugin.a $b.so").read_text() == "code"


@pytest.mark.server
def test_rtx_plans_get_their_version_and_tritongens_backend(repo, out, zoo_model):
    tritongen.build(zoo_model("plain_batch"), repo, backend="tensorrt_rtx", arch="sm86", name="m")
    bundle, text = packed(repo, out).bundle, (out / "Dockerfile").read_text()
    assert (bundle.base_image, bundle.archs) == (NGC.format("25.10"), ("sm86",))
    assert f"tensorrt-rtx=={metadata.version('tensorrt-rtx')} cuda-bindings" in text and "ENTRYPOINT" not in text
    assert "COPY image/tensorrt_rtx /opt/tritonserver/backends/tensorrt_rtx" in text
    backend = (ROOT / "tritongen/server/backends/tensorrt_model.py").read_bytes()
    assert snapshot(out / "image/tensorrt_rtx")["model.py"] == backend
    assert list(repo.rglob("*.log")) and not list(out.rglob("*.log"))


@pytest.mark.server
def test_an_onnx_model_gets_a_release_that_loads_it_or_no_bundle(repo, out, zoo_model):
    hand_written(repo / "m", 'backend: "onnxruntime"', {"1/model.onnx": zoo_model("ir_version_11").read_bytes()})
    results = packed(repo, out, triton="25.06")
    assert (results.exit_code, codes(results, "error"), out.exists()) == (1, ["onnx-too-new"], False)
    assert packed(repo, out).bundle.base_image == NGC.format("25.08")


def test_a_backend_that_the_image_lacks_is_refused(repo, out):
    hand_written(repo / "llm", 'backend: "vllm"', {"1/model.json": "{}"})
    assert "does not have its backend, vllm" in refusal(repo, out)
    assert packed(repo, out, image="nvcr.io/nvidia/tritonserver:25.06-vllm-python-py3").bundle.needs_gpu


def test_requirements_are_gathered_and_their_conflicts_refused(repo, out):
    python_model(repo / "a", imports="import PIL", requirements="\ufeffPillow==10.0  # images\r\n\r\n")
    python_model(repo / "b", imports="import json, scipy.signal")
    results = packed(repo, out, triton="25.06")
    assert (out / "image/requirements.txt").read_text() == "Pillow==10.0\n"
    assert [(f.subject, f.message[:17]) for f in results.findings] == [("b", "It imports scipy,")]
    python_model(repo / "b", requirements="pillow>=11")
    assert "a needs Pillow==10.0, and b needs pillow>=11" in refusal(repo, out / "other")
    python_model(repo / "b", requirements="-r more.txt")
    assert "not a plain requirement" in refusal(repo, out / "other")


def test_nothing_of_the_users_is_overwritten(repo, out, tmp_path):
    python_model(repo / "m")
    before = snapshot(repo)
    first = packed(repo, out).bundle
    (out / "client.py").write_text("mine")
    (out / "notes").write_text("mine")
    for folder, force in ((out, False), (repo / "inside", True), (repo, True), (out / "notes", True)):
        with pytest.raises(BadInput):
            packed(repo, folder, force=force)
    with pytest.raises(BadInput, match="would change the repository"):
        packed(out / "image/models", out, force=True)
    assert ((out / "client.py").read_text(), snapshot(repo)) == ("mine", before)
    (repo / "m").rename(repo / "n")
    assert packed(repo, out, force=True).bundle.tag != first.tag
    assert (os.listdir(out / "image/models"), (out / "notes").read_text()) == (["n"], "mine")
    (tmp_path / "image").mkdir()
    with pytest.raises(BadInput, match="tritongen did not write"):
        packed(repo, tmp_path, force=True)


def test_links_are_copied_as_files_that_the_server_may_read(repo, out, tmp_path):
    python_model(repo / "m")
    (tmp_path / "weights").write_text("w")
    (tmp_path / "weights").chmod(0o600)
    (repo / "m/1/weights").symlink_to(tmp_path / "weights")
    packed(repo, out)
    assert (out / "image/models/m/1/weights").lstat().st_mode == 0o100644
    (tmp_path / "weights").unlink()
    assert "broken link" in refusal(repo, tmp_path / "other")


@pytest.mark.parametrize("folder", [ODD, "007", "no", "模型", "x" * 31 + "_" + "y" * 40])
def test_any_repository_gets_valid_object_names(tmp_path, out, folder):
    python_model(tmp_path / folder / "m")
    packed(tmp_path / folder, out)
    names = [each["metadata"]["name"] for file in ("kubernetes", "kserve") for each in documents(out / f"{file}.yaml")]
    assert {*names} == {documents(out / "compose.yaml")[0]["name"]}
    assert re.fullmatch("[a-z]([-a-z0-9]{0,30}[a-z0-9])?", names[0])


def test_a_python_model_with_a_name_that_a_shell_would_split_is_refused(repo, out):
    python_model(repo / "my model")
    assert "Rename" in refusal(repo, out)


@pytest.mark.parametrize("option", ["image", "tag"])
@pytest.mark.parametrize("text", ["a\nRUN b", "a:$TAG", "Upper", "a b"])
def test_what_cannot_name_an_image_is_refused(repo, out, option, text):
    python_model(repo / "m")
    assert f"--{option}" in refusal(repo, out, **{option: text})


@pytest.mark.server
def test_the_client_sends_valid_requests_whatever_the_names(repo, out, zoo_model, save):
    for case in ("token_ids_gather", "rank1_batch_only", "string_io"):
        tritongen.build(zoo_model(case), repo, name=case, backend="onnxruntime")
        with (repo / case / "config.pbtxt").open("a") as file:
            file.write("instance_group { count: 1 }")
    # Another's model, which runs only on a width that its config does not tell.
    nodes = [zoo.op("MatMul", "x w", "y")]
    wide = zoo.model(nodes, [zoo.io("x", ["N", "W"])], [zoo.io("y", ["N", 2])], {"w": zoo.np.ones((8, 2), "float32")})
    config = 'backend: "onnxruntime" max_batch_size: 4\n' + tensors("x", "", dims="[-1]") + tensors("", "y", dims="[2]")
    hand_written(repo / "wide", config, {"1/model.onnx": save(wide).read_bytes()})
    python_model(repo / "stateful", (ODD, ODD + "!"), "sequence_batching {}", "a * 7")
    step = 'step { model_name: "wide" model_version: -1 input_map { key: "x" value: "in" } '
    step += 'output_map { key: "y" value: "out" } }'
    config = tensors(["in"], [], dims="[-1]") + tensors([], ["out"], dims="[2]") + f"ensemble_scheduling {{ {step} }}"
    (hand_written(repo / ODD, f'platform: "ensemble" max_batch_size: 4\n{config}', {}) / "1").mkdir()
    results = packed(repo, out, triton="25.06")
    assert results.passed and "request-guessed" not in codes(results), results.findings
    assert set(client(out)["REQUESTS"]) == set(os.listdir(repo))
    with tritongen.serve(out / "image/models") as endpoint:
        done, over_http = (
            subprocess.run([sys.executable, out / "client.py", *arguments], capture_output=True, text=True)
            for arguments in ([f"grpc://{endpoint.grpc}"], [f"http://{endpoint.http}", "string_io", "absent"])
        )
    assert done.returncode == 0, done.stderr
    assert f"stateful: {ODD}! [4]\n[7. 7. 7. 7.]" in done.stdout and f"{ODD}: out [1, 2]" in done.stdout
    assert (over_http.returncode, over_http.stdout[:10], over_http.stderr[:9]) == (1, "string_io:", "absent at")
    assert subprocess.check_output([sys.executable, out / "client.py", "--help"], text=True).startswith("usage:")


def closed(schema):
    """The API server drops a field that the schema lacks, so here it is an error."""
    if isinstance(schema, dict) and schema.get("type") == "object" and "properties" in schema:
        inner = {name: closed(part) for name, part in schema["properties"].items()}
        return {"additionalProperties": False} | schema | {"properties": inner}
    return schema | {"items": closed(schema["items"])} if "items" in schema else schema


def test_the_inference_service_fits_kserves_schema(repo, out):
    yaml = pytest.importorskip("yaml")  # It reads these two megabytes ten times as fast as ruamel does.
    path = checkout("kserve/kserve") / "config/crd/full/serving.kserve.io_inferenceservices.yaml"
    definition = yaml.load(path.read_text(), yaml.CSafeLoader)["spec"]
    plan_model(repo / "m", ["7.5", "8.9"])
    packed(repo, out)
    (service,) = documents(out / "kserve.yaml")
    (version,) = (v for v in definition["versions"] if service["apiVersion"] == f"{definition['group']}/{v['name']}")
    validator = jsonschema.Draft4Validator(closed(version["schema"]["openAPIV3Schema"]))
    assert service["kind"] == definition["names"]["kind"]
    validator.validate(service)
    assert not validator.is_valid(json.loads(json.dumps(service).replace("startupProbe", "startProbe")))
