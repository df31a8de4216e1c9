import os
import random
import signal
import subprocess
import time

import numpy as np
import onnx
import pytest
import zoo
from kills import heavy_model, kill_builds, kill_merges, kill_set_ups
from onnx import TensorProto as T
from support import TRITONGEN, cli_json, codes, heeding_ctrl_c, processes_with, snapshot
from timed_model import write_timed

import tritongen

pytestmark = pytest.mark.server


@pytest.mark.parametrize(("kill", "count"), [(kill_builds, 2), (kill_merges, 2), (kill_set_ups, 1)])
def test_a_kill_loses_nothing(kill, count, tmp_path, own_cache):
    kill(tmp_path, count, random.Random(1))


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "none", disk]).returncode:
        pytest.skip("needs root, to mount a small disk")
    yield disk
    subprocess.run(["umount", disk], check=True)


def enlarge(disk):
    subprocess.run(["mount", "-o", "remount,size=200m", disk], check=True)


@pytest.mark.infrastructure
@pytest.mark.parametrize("command", ["build", "merge", "publish"])
def test_a_full_disk_under_the_repository(command, small_disk, tmp_path):
    def write(seed):
        model = heavy_model(tmp_path / "m.onnx", seed)
        tritongen.build(model, tmp_path / "part", backend="onnxruntime")
        arguments = {"build": [model, "--backend", "onnxruntime", "-o"], "merge": [tmp_path / "part", "-o"]}
        return cli_json(command, *arguments.get(command, ["--unvalidated", tmp_path / "part"]), small_disk / "repo")

    assert write(0)[0] == 0
    before = snapshot(small_disk)
    status, found = write(1)
    assert (status, found["findings"][0]["code"], snapshot(small_disk) == before) == (3, "disk-full", True)
    enlarge(small_disk)
    assert write(1)[0] == 0


@pytest.mark.infrastructure
@pytest.mark.parametrize(
    "options", [["tensorrt_rtx", "--arch", "sm86"], ["onnxruntime", "--precision", "fp16"]], ids=["plan", "conversion"]
)
def test_a_full_disk_under_the_cache(options, small_disk, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONGEN_CACHE", str(small_disk))
    (small_disk / "filler").write_bytes(bytes(10 << 20))
    arguments = ["build", heavy_model(tmp_path / "m.onnx", 0), "-o", tmp_path / "repo", "--backend", *options]
    status, found = cli_json(*arguments)
    assert (status, [finding["code"] for finding in found["findings"] if finding["severity"] == "error"]) == (
        3,
        ["disk-full"],
    )
    assert not (tmp_path / "repo").exists()
    enlarge(small_disk)
    assert cli_json(*arguments)[0] == 0


def test_triton_dying_under_load_costs_only_that_model(tmp_path):
    write_timed(tmp_path / "repo/a", 0.001, kill_at=60)
    repository = write_timed(tmp_path / "repo/b", 0.001)
    results = tritongen.bench(repository, concurrency=2, bench={"max_seconds": 0.5})
    assert (results.exit_code, codes(results, "error")) == (1, ["server-died"])
    assert [measurement.model for measurement in results.measurements] == ["b"]
    assert not processes_with(repository)


def test_ctrl_c_ends_a_model_that_never_would(save, tmp_path):
    ends = [zoo.io("go", [], T.BOOL), zoo.io("a", [4])], [zoo.io("on", [], T.BOOL), zoo.io("b", [4])]
    steps = [zoo.op("Identity", "go", "on"), zoo.op("Sin", "a", "b")]
    body = onnx.helper.make_graph(steps, "body", [zoo.io("i", [], T.INT64), *ends[0]], ends[1])
    loop = zoo.op("Loop", "count yes x", "y", body=body)
    source = save(zoo.model([loop], [zoo.io("x", [4])], [zoo.io("y", [4])], {"count": np.int64(2**60), "yes": True}))
    with subprocess.Popen(
        [*TRITONGEN, "build", source], cwd=tmp_path, stderr=subprocess.PIPE, preexec_fn=heeding_ctrl_c
    ) as process:
        try:
            assert b"Probing" in process.stderr.readline()
            time.sleep(1)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()
