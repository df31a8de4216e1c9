import json
import os
import signal
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import control_plane
import nodes
import pytest
import zoo
from docker_daemon import COMPAT
from object_store import SECRET, object_store
from support import DIGITS, TRITONGEN, cli, cli_json, codes, config_of, heeding_ctrl_c, snapshot, wait_for

import tritongen
from tritongen.files.digests import file_digest
from tritongen.runners.jobs import LOG, Job, execute
from tritongen.runners.kubernetes import runner
from tritongen.spec.schema import Kubernetes

pytestmark = [pytest.mark.infrastructure, pytest.mark.xdist_group("kubernetes")]
ARCHS = ["sm80", "sm86", "sm89"]
OURS = "?labelSelector=app.kubernetes.io/managed-by=tritongen"


@pytest.fixture(scope="module")
def cluster():
    if absent := control_plane.missing([*control_plane.PROGRAMS, *nodes.PROGRAMS]) + ["root"] * bool(os.geteuid()):
        pytest.skip(f"needs programs: {', '.join(absent)}")
    with (
        tempfile.TemporaryDirectory(prefix="cluster-") as name,
        socket.socket() as no_registry,
        control_plane.control_plane(Path(name)) as plane,
    ):
        no_registry.bind(("127.0.0.1", 0))
        plane.rare_image, plane.volume = f"127.0.0.1:{no_registry.getsockname()[1]}/rare:1", plane.folder / "volume"
        plane.volume.mkdir()
        size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"]}
        volume = {"capacity": size, "hostPath": {"path": str(plane.volume)}, **modes}
        plane.call("POST", "/persistentvolumes", {"metadata": {"name": "shared"}, "spec": volume})
        claim = {"resources": {"requests": size}, **modes}
        plane.call("POST", "persistentvolumeclaims", {"metadata": {"name": "shared"}, "spec": claim})
        with nodes.nodes(plane, ARCHS, plane.rare_image):
            yield plane


@pytest.fixture
def options(cluster, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", cluster.kubeconfig("builder"))
    storage = {"storage": str(cluster.volume), "volume_claim": "shared", "node_wait": 2}
    yield {"backend": "tensorrt_rtx", "runner": "kubernetes", "image": nodes.IMAGE, "kubernetes": storage}
    assert cluster.items(f"jobs{OURS}") == [], "a Job was left behind"
    assert not list(cluster.volume.glob("jobs/*"))


@pytest.fixture
def flags(cluster, options):
    storage = ["--storage", cluster.volume, "--volume-claim", "shared"]
    return ["--backend", "tensorrt_rtx", "--runner", "kubernetes", "--image", nodes.IMAGE, *storage]


@pytest.fixture
def model(save, request):
    """Each test's own, so that none finds its plans in the cache."""
    made = zoo.model([zoo.op("Relu", ["x"], ["y"])], [zoo.io("x", ["N", 4])], [zoo.io("y", ["N", 4])])
    made.doc_string = request.node.name
    return save(made, "m")


def statuses(results):
    return {build.arch: build.status for build in results.builds}


def pod_for(cluster, arch):
    pods = cluster.items(f"pods{OURS}")
    return next(
        (p for p in pods if f"-{arch}-" in p["metadata"]["name"] and not p["metadata"].get("deletionTimestamp")), None
    )


@contextmanager
def occupied(cluster, arch):
    """Someone else's Job holds that node's GPU."""
    container = {"name": "c", "image": nodes.IMAGE, "command": ["sleep", "600"]}
    container["resources"] = {"limits": {"nvidia.com/gpu": 1}}
    container["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    pod = {"nodeName": arch, "restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "containers": [container]}
    pod["securityContext"] = {"runAsNonRoot": True, "runAsUser": 1, "seccompProfile": {"type": "RuntimeDefault"}}
    wait_for(lambda: not cluster.items("pods"))
    cluster.call("POST", "jobs", {"metadata": {"name": "theirs"}, "spec": {"template": {"spec": pod}}})
    wait_for(lambda: cluster.items("pods"))
    try:
        yield
    finally:
        cluster.call("DELETE", "jobs/theirs", {"propagationPolicy": "Background"})


def test_each_plan_is_built_on_its_node_and_they_merge_and_lint(cluster, options, tmp_path):
    source = DIGITS / "model.onnx"
    first = tritongen.build(source, tmp_path / "a", arch="sm80", max_batch_size=7, **options)
    whole = tritongen.build(source, tmp_path / "whole", max_batch_size=7, **options)
    assert (statuses(first), statuses(whole)) == (
        {"sm80": "built"},
        {"sm80": "cached", "sm86": "built", "sm89": "built"},
    )
    placed = [event["message"] for event in cluster.items("events") if event["reason"] == "Scheduled"]
    placed = [(text.split("-")[3], text.split()[-1]) for text in placed if "tritongen-model-fp32-" in text]
    assert sorted(placed) == [(arch, arch) for arch in ARCHS]

    asked = len(cluster.requests_of("builder"))
    tritongen.build(source, tmp_path / "b", arch="sm86,sm89", max_batch_size=7, **options)
    assert cluster.requests_of("builder")[asked:] == []
    assert tritongen.merge([tmp_path / "b", tmp_path / "a"], tmp_path / "merged").passed
    assert snapshot(tmp_path / "merged") == snapshot(tmp_path / "whole")
    assert sorted(config_of(tmp_path / "merged/model").cc_model_filenames) == ["8.0", "8.6", "8.9"]
    assert (tmp_path / "merged/model/1/model.sm89.plan").read_bytes()[:4] == b"vtrt"
    assert tritongen.lint(tmp_path / "merged", arch=ARCHS).passed


def test_a_job_runs_behind_ngcs_entry_point_in_any_image_that_holds_it(options, tmp_path):
    def has_compatibility(image):
        request = {"action": "build", "builder": "trtexec", "command": ["sh", "-c", "echo path=$LD_LIBRARY_PATH"]}
        job = Job("path", tmp_path / image, request)
        execute(runner.KubernetesRunner(image, Kubernetes(**options["kubernetes"])), job)
        (line,) = (line for line in (job.folder / LOG).read_text().splitlines() if line.startswith("path="))
        return COMPAT in line

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(has_compatibility, [*nodes.ENTRYPOINTS, nodes.IMAGE])) == [True, True, False]


def test_through_an_object_store(flags, zoo_model, tmp_path):
    if control_plane.missing(["weed"]):
        pytest.skip("needs SeaweedFS")
    source = zoo_model("external_one_file")
    with object_store(tmp_path, nodes.HOST) as store:
        arguments = [source, "-o", tmp_path / "r", "--arch", "sm86", *flags[:6], "--storage", "s3://store/a b"]
        done = cli("build", *arguments, "--results", tmp_path / "results")
        assert done.returncode == 0, done.stdout + done.stderr
        assert "running on sm86" in done.stderr or "starting on sm86" in done.stderr
        assert len(store.find("store/a b/blobs")) > 2
        assert store.du("store/a b/jobs") == 0
    written = b"".join([*snapshot(tmp_path / "r").values(), *snapshot(tmp_path / "results").values()])
    for secret in (SECRET, "Signature", "secret-of"):
        assert secret not in done.stdout + done.stderr and secret.encode() not in written


def test_no_node_and_an_image_that_one_node_cannot_pull(cluster, options, model, tmp_path):
    options["image"] = cluster.rare_image
    pinned = options | {"kubernetes": options["kubernetes"] | {"node_selector": {"kubernetes.io/hostname": "sm80"}}}
    assert statuses(tritongen.build(model, tmp_path / "r", **pinned)) == {"sm80": "built"}
    results = tritongen.build(model, tmp_path / "r", arch="sm80,sm86,sm120", max_batch_size=3, **options)
    assert statuses(results) == {"sm80": "built", "sm86": "failed", "sm120": "not run"}
    assert (results.exit_code, codes(results, "error")) == (1, ["image-missing"])
    assert results.builds[1].detail.startswith(f"sm86 cannot pull {cluster.rare_image}")
    assert results.builds[2].detail.startswith("The cluster has no sm120 node")


def test_an_image_that_no_node_can_pull(cluster, options, model, tmp_path):
    results = tritongen.build(model, tmp_path / "r", arch="sm80", **options | {"image": f"{cluster.rare_image}0"})
    assert (results.exit_code, "cannot pull" in results.builds[0].detail) == (3, True)
    assert not (tmp_path / "r").exists()


def test_an_evicted_pod_costs_its_own_cell(cluster, options, model, tmp_path):
    with ThreadPoolExecutor() as pool:
        build = pool.submit(tritongen.build, model, tmp_path / "r", arch="sm80,sm89", **options)
        name = wait_for(
            lambda: (pod := pod_for(cluster, "sm89")) and pod["spec"].get("nodeName") and pod["metadata"]["name"]
        )
        cluster.call(
            "POST", f"pods/{name}/eviction", {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        )
    assert statuses(build.result()) == {"sm80": "built", "sm89": "failed"}
    assert codes(build.result(), "error") == ["pod-evicted"]


def test_a_pod_out_of_memory_costs_its_own_cell(options, model, minilm, tmp_path):
    options["kubernetes"]["resources"] = {"limits": {"memory": "200Mi"}}
    models = {"small": {"source": str(model)}, "large": {"source": str(minilm), "shapes": {"input_ids": "1x8"}}}
    (tmp_path / "s.yaml").write_text(json.dumps({"models": models}))
    results = tritongen.build(tmp_path / "s.yaml", tmp_path / "r", arch="sm86", **options)
    assert [build.status for build in results.builds] == ["built", "failed"]
    assert codes(results, "error") == ["pod-out-of-memory"]


def test_a_damaged_input_is_refused_and_sent_again(cluster, options, tmp_path, model):
    tritongen.build(model, tmp_path / "r", arch="sm80", **options)
    blob = cluster.volume / "blobs" / file_digest(model)
    blob.write_bytes(bytes(blob.stat().st_size))
    results = tritongen.build(model, tmp_path / "r", arch="sm86", **options)
    assert "does not have its digest" in results.builds[0].detail
    assert statuses(tritongen.build(model, tmp_path / "r", arch="sm86", **options)) == {"sm86": "built"}


def test_a_rerun_picks_up_a_job_and_ctrl_c_removes_only_ours(cluster, flags, model, tmp_path):
    command = [*TRITONGEN, "build", model, "-o", tmp_path / "r", "--arch", "sm86", *flags]

    def ended_by(ending):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heeding_ctrl_c) as process:
            assert any("waiting for room" in line for line in process.stderr)
            process.send_signal(ending)
        return process.returncode

    with occupied(cluster, "sm86"):
        assert ended_by(signal.SIGINT) == 130
        assert [job["metadata"]["name"] for job in cluster.items("jobs")] == ["theirs"]
        ended_by(signal.SIGKILL)
        assert len(cluster.items(f"jobs{OURS}")) == 1
    asked = len(cluster.requests_of("builder"))
    done = cli(*command[len(TRITONGEN) :])
    assert (done.returncode, "picking up the Job" in done.stderr) == (0, True), done.stdout + done.stderr
    assert ("create", "jobs") not in cluster.requests_of("builder")[asked:]


def test_run_validates_and_measures_on_each_node(options, tmp_path):
    options |= {"backend": "onnxruntime", "image": None, "tools_image": nodes.IMAGE, "data": DIGITS / "samples.npz"}
    quick = {"concurrency": 1, "bench": {"max_seconds": 0.3}}
    results = tritongen.run(DIGITS / "model.onnx", tmp_path / "r", arch="sm80,sm120", **quick, **options)
    assert results.exit_code == 4, results.findings
    assert [validation.status for validation in results.validations] == ["passed", "not run"]
    assert (results.validations[0].server.kind, results.validations[0].device) == ("binary", "cpu")
    assert results.validations[0].metrics[0].value > 0.98
    assert results.measurements[0].throughput > 0
    assert Path(results.reports[0]).is_file()


def test_a_plan_is_not_passed_by_a_node_whose_gpu_does_not_work(options, model, tmp_path):
    results = tritongen.run(model, tmp_path / "r", arch="sm89", tools_image=nodes.IMAGE, **options)
    assert (results.exit_code, [validation.status for validation in results.validations]) == (3, ["not run"]), (
        results.findings
    )


def test_upgrade_validates_each_side_in_its_own_image(options, model, tmp_path):
    options |= {"backend": "onnxruntime", "image": None, "tools_image": "tritongen.test/tools:{release}"}
    quick = {"concurrency": 1, "bench": {"max_seconds": 0.3}, "min_speedup": 0.01, "strict": False}
    results = tritongen.upgrade(model, tmp_path / "r", from_="24.04", to="25.06", **quick, **options)
    assert results.passed, results.findings
    assert [(cell.release, cell.status) for cell in results.comparison.cells] == [
        ("24.04", "passed"),
        ("25.06", "passed"),
    ]


def test_a_job_that_may_not_make_its_pod(options, model, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_CHECK_AFTER_S", 1)
    options["kubernetes"]["service_account"] = "absent"
    with pytest.raises(tritongen.Failed, match='serviceaccount "absent" not found'):
        tritongen.build(model, tmp_path / "r", arch="sm80", **options | {"image": nodes.RELEASES[0]})


def test_refusals_by_the_cluster(cluster, flags, model, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", cluster.kubeconfig("stranger"))
    status, found = cli_json("build", model, "-o", tmp_path / "r", "--arch", "sm80", *flags)
    assert (status, found["findings"][0]["code"]) == (3, "kubernetes-forbidden")
    assert "secret-of" not in str(found)


def test_a_dry_runs_manifests_are_accepted(cluster, flags, model, tmp_path):
    _, found = cli_json("build", model, "--arch", "L4,T4", "--dry-run", *flags, cwd=tmp_path)
    assert len(found["manifests"]) == 2
    for manifest in found["manifests"]:
        assert cluster.call("POST", "jobs?dryRun=All&fieldValidation=Strict", manifest)["metadata"]["uid"]
