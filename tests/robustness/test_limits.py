"""Past each stated limit there is a clear refusal, within 2 GB of memory and 30 s of processor time."""

import io
import json
import resource
import zipfile

import numpy as np
import onnx
import pytest
import zoo
from support import cli_json

pytestmark = pytest.mark.server


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


def sparse_file(path, size, start=b""):
    path.parent.mkdir(exist_ok=True, parents=True)
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
    return path


def spec(text):
    return lambda folder: ["build", written(folder / "s.yaml", text)]


def written(path, text):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text(text)
    return path


def claimed_array(shape):
    def arguments(folder):
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
        with zipfile.ZipFile(folder / "d.npz", "w") as archive:
            archive.writestr("x.npy", header.getvalue())
        return ["build", "m.onnx", "--data", "d.npz"]

    return arguments


def huge_input(folder):
    tensors = [zoo.io("x", ["N", 1 << 20, 1 << 20])], [zoo.io("y", ["N", 1 << 20, 1 << 20])]
    onnx.save(zoo.model([zoo.op("Relu", "x", "y")], *tensors), folder / "m.onnx")
    return ["build", "m.onnx"]


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
MATRIX = {"arch": ["sm75", "sm80", "sm86", "sm89"], "precision": ["fp32", "fp16", "int8"]}
MATRIX["models"] = {f"m{n}": {"source": "m.onnx"} for n in range(900)}
CASES = {
    "spec's size": (lambda f: ["build", sparse_file(f / "s.yaml", 50 << 30)], "2 MiB"),
    "aliases": (spec(ALIASES), "aliases"),
    "an alias of itself": (spec("models: &a {m: *a}"), "50 levels"),
    "nesting": (spec("models: " + "[" * 100_000), "50 levels"),
    "nesting in pbtxt": (spec(f"models: {{m: {{source: m.onnx, config: '{'a{' * 100_000}'}}}}"), "config"),
    "matrix": (spec(json.dumps(MATRIX)), "10,000 builds"),
    "onnx's size": (lambda f: ["build", sparse_file(f / "big.onnx", 50 << 30, b"\x08")], "2 GB"),
    "shape": (lambda f: ["build", "m.onnx", "--shape", "x=99999x99999"], "2,147,483,647"),
    "batch": (lambda f: ["build", "m.onnx", "--max-batch-size", "99999999"], "65536"),
    "declared input": (huge_input, "268,435,456"),
    "sample": (claimed_array((1, 1 << 40)), "4 GiB"),
    "sample that is not there": (claimed_array((1, 1 << 30)), "truncated"),
    "labels": (lambda f: ["build", "m.onnx", "--labels", sparse_file(f / "l.txt", 50 << 30)], "256 MiB"),
    "layer info": (lambda f: ["explain", sparse_file(f / "l.json", 50 << 30, b"{}")], "256 MiB"),
    "nested layer info": (lambda f: ["explain", written(f / "l.json", '{"a":' * 100_000)], "damaged"),
    "nested record": (lambda f: ["compare", written(f / "r.json", "[" * 100_000)], "not valid JSON"),
    "config's size": (lambda f: ["lint", sparse_file(f / "r/m/config.pbtxt", 50 << 30).parents[1]], "4 MiB"),
    "nested config": (lambda f: ["lint", written(f / "r/m/config.pbtxt", "a {" * 100_000).parents[1]], "nests"),
    "config to serve": (lambda f: ["explain", sparse_file(f / "r/m/config.pbtxt", 50 << 30).parents[1]], "no plan"),
}


@pytest.mark.parametrize("case", CASES)
def test_past_a_limit(case, zoo_model, tmp_path):
    zoo_model("plain_batch").rename(tmp_path / "m.onnx")
    make, said = CASES[case]
    arguments = make(tmp_path)
    status, found = cli_json(*arguments, cwd=tmp_path, preexec_fn=capped)
    assert status == (1 if arguments[0] == "lint" else 2)
    assert said in " ".join(finding["message"] for finding in found["findings"])
    assert not (tmp_path / "model_repos").exists()
