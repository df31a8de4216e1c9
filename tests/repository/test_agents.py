import pytest
from google.protobuf import text_format

from tritongen import pbtxt
from tritongen.repository.agents import checksum_faults

MD5_OF_ABC = "900150983cd24fb0d6963f7d28e17f72"


def agents(key, value, before=""):
    checksum = f'agents {{ name: "checksum" parameters {{ key: "{key}" value: "{value}" }} }}'
    return text_format.Parse(f"model_repository_agents {{ {before} {checksum} }}", pbtxt.schema.ModelConfig())


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1/model.onnx").write_text("abc")
    return tmp_path


@pytest.mark.parametrize("key", ["MD5:1/model.onnx", "md5:1/model.onnx", "MD5:/1/model.onnx"])
def test_a_matching_digest_is_no_fault(key, folder):
    assert checksum_faults(folder, agents(key, MD5_OF_ABC)) == []


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("MD5:1/model.onnx", "0" * 32, f"but it is '{MD5_OF_ABC}'"),
        ("MD5:1/model.onnx", MD5_OF_ABC.upper(), f"but it is '{MD5_OF_ABC}'"),
        ("MD5:2/model.onnx", MD5_OF_ABC, "2/model.onnx, which is not in the model's folder"),
        ("MD5:1", MD5_OF_ABC, "not in the model's folder"),
        ("SHA256:1/model.onnx", MD5_OF_ABC, "only MD5:FILE"),
        ("MD5", MD5_OF_ABC, "only MD5:FILE"),
    ],
)
def test_what_the_agent_refuses(key, value, said, folder):
    [fault] = checksum_faults(folder, agents(key, value))
    assert said in fault


def test_files_that_an_earlier_agent_may_change_are_not_judged(folder):
    assert checksum_faults(folder, agents("MD5:1/model.onnx", "0" * 32, before='agents { name: "decrypt" }')) == []
