"""Exit 2, one message, no traceback, nothing written."""

import numpy as np
import onnx
import pytest
from support import cli, cli_json, snapshot

import tritongen


def truncated(path):
    path.write_bytes(path.read_bytes()[:150])


def relocate(location):
    def change(path):
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())

    return change


def linked_outside(path):
    weights = path.with_name("weights.onnx_data")
    weights.symlink_to(weights.rename(path.parent.parent / "elsewhere"))


DAMAGE = {
    "file-missing": lambda path: path.unlink(),
    "onnx-truncated": truncated,
    "onnx-invalid": lambda path: path.write_text("<html>Not found</html>"),
    "onnx-invalid/empty": lambda path: path.write_bytes(b""),
    "git-lfs-pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\n"),
    "external-data-missing": lambda path: path.with_name("weights.onnx_data").unlink(),
    "external-data-short": lambda path: truncated(path.with_name("weights.onnx_data")),
    "external-data-escapes/up": relocate("../weights.onnx_data"),
    "external-data-escapes/absolute": relocate("/weights.onnx_data"),
    "external-data-escapes/link": linked_outside,
}


@pytest.mark.server
@pytest.mark.parametrize("code", DAMAGE)
def test_damaged_models(code, zoo_model, tmp_path):
    path = zoo_model("external_one_file")
    DAMAGE[code](path)
    before = snapshot(tmp_path)
    status, results = cli_json("run", path, "-o", tmp_path / "out/repo")
    (finding,) = results["findings"]
    assert (status, results["schema"], finding["code"]) == (2, 1, code.partition("/")[0])
    assert finding["remedy"]
    assert snapshot(tmp_path) == before
    assert not (tmp_path / "out").exists()


@pytest.mark.server
@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--precision", "fp17"], "fp16"),
        (["--arch", "ampere"], "sm80, sm86"),
        (["--shape", "z=1x4"], "no such input"),
        (["--shape", "x=1x5"], "does not fit"),
        (["--shape", "x"], "NAME=SHAPE"),
        (["--name", "../up"], "cannot name a model"),
        (["--triton", "25"], "YY.MM"),
        (["--server", "embeded"], "embedded"),
        (["--no-such-option"], "--help"),
    ],
)
def test_bad_options(options, said, zoo_model, tmp_path):
    status, results = cli_json("run", zoo_model("plain_batch"), "-o", tmp_path / "repo", *options)
    assert status == 2
    assert said in "{message} {remedy}".format(**results["findings"][0])
    assert not (tmp_path / "repo").exists()


@pytest.mark.server
def test_the_message_goes_to_stderr(tmp_path):
    done = cli("run", "absent.onnx", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("error [")) == (2, "", 1)


@pytest.mark.parametrize(
    ("arrays", "said"),
    [
        ({"X": np.ones((2, 4))}, r"named \['x'\], found \['X'\].*Rename 'X'"),
        ({"x": np.ones((2, 5))}, r"expected shape \[samples, 4\], found \[2, 5\]"),
        ({"x": np.ones((2, 4), np.uint8)}, "expected float32, found uint8"),
        ({"x": np.ones((0, 4))}, "no samples"),
        ({"x": np.array([[None] * 4])}, "cannot be read"),
    ],
)
def test_bad_samples(arrays, said, zoo_model, tmp_path):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(tritongen.BadInput, match=said):
        tritongen.build(zoo_model("plain_batch"), tmp_path / "repo", data=tmp_path / "d.npz")
