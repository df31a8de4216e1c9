"""One small model from the real Hub, through the real framework."""

import re

import pytest

import tritongen
from tritongen.pretrained import framework
from tritongen.repository.store import read_record

pytestmark = [pytest.mark.infrastructure, pytest.mark.xdist_group("pretrained")]
SOURCE = "hf://sentence-transformers/all-MiniLM-L6-v2"
SMALL = {"backend": "onnxruntime", "max_batch_size": 1}


def framework_check(results):
    (check,) = (c for one in results.validations for c in one.checks if c.name == "framework's pipeline")
    return check


def test_a_hub_model_is_proven_against_its_framework_and_an_edit_is_not(tmp_path, monkeypatch):
    brief = {"bench": {"capacity": False, "max_seconds": 0.2}, "concurrency": [1]}
    results = tritongen.run(SOURCE, tmp_path / "repo", name="embed", **SMALL, **brief)
    assert results.passed
    assert "SentenceTransformer.encode" in framework_check(results).detail
    assert re.fullmatch(f"{SOURCE}@[0-9a-f]{{40}}", read_record(tmp_path / "repo/embed").pipeline.location)
    assert read_record(tmp_path / "repo/embed_tokenize").tokenization.max_length == 256

    monkeypatch.setattr(framework, "run_worker", None)  # From here on, everything comes from the cache.
    assert tritongen.publish(tmp_path / "repo", tmp_path / "live").passed
    assert tritongen.bundle(tmp_path / "repo", tmp_path / "bundle").passed
    again = tritongen.run(SOURCE, tmp_path / "other", name="embed", since=tmp_path / "live", **SMALL, **brief)
    assert again.is_up_to_date

    spec = tmp_path / "spec.yaml"
    tritongen.init(SOURCE, spec, name="embed", **SMALL)
    spec.write_text(spec.read_text().replace("pool: mean", "pool: cls"))
    assert tritongen.build(spec, tmp_path / "edited").passed
    results = tritongen.validate(tmp_path / "edited", name="embed", time_budget=1)
    assert results.exit_code == 1
    assert framework_check(results).status == "failed"
    assert "cosine" in framework_check(results).detail
