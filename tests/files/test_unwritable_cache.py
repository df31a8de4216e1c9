import pytest

import tritongen


def test_an_unwritable_cache_slows_a_plain_build_and_stops_a_conversion(zoo_model, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # Unlike permissions, this also keeps root out.
    monkeypatch.setenv("TRITONGEN_CACHE", str(tmp_path / "file/cache"))
    source = zoo_model("plain_batch")
    assert tritongen.build(source, tmp_path / "r", backend="onnxruntime").passed
    with pytest.raises(tritongen.Unavailable, match="Set TRITONGEN_CACHE"):
        tritongen.build(source, tmp_path / "half", backend="onnxruntime", precision="fp16")
