import shutil

import numpy as np
import pytest
from support import snapshot
from written_by_hand import scorer

import tritongen
from tritongen.files.cache import cache_root

pytestmark = pytest.mark.server


def test_results_hold_no_samples_and_a_replay_finds_them(tmp_path):
    rows, data, repository = (
        np.random.default_rng(0).normal(size=(40, 4)).astype("f4"),
        tmp_path / "d.npy",
        tmp_path / "r",
    )
    np.save(data, rows)
    tritongen.build(scorer(tmp_path / "m.onnx", 1), repository, backend="onnxruntime")
    scorer(repository / "m/1/model.onnx", 2)
    assert tritongen.validate(repository, data=data).exit_code == 1
    (saved,) = (tmp_path / "r-results").glob("failures/*")
    assert not any(row.tobytes() in content for content in snapshot(tmp_path / "r-results").values() for row in rows)
    assert {entry.stat().st_mode & 0o777 for entry in (cache_root() / "requests").iterdir()} == {0o700}

    shutil.rmtree(cache_root() / "requests")  # As on another machine.
    (check,) = tritongen.validate(repository, replay=saved, keep_samples=tmp_path / "kept").validations[0].checks
    assert check.status == "failed" and "repeated on the samples" in check.detail
    (whole,) = (tmp_path / "kept/failures").iterdir()
    assert all(row in rows.tolist() for row in np.load(whole)["x"].tolist())
    assert tritongen.validate(repository, replay=whole).exit_code == 1

    shutil.rmtree(cache_root() / "requests")
    np.save(data, rows + 1)
    with pytest.raises(tritongen.BadInput, match=r"d\.npy, which has changed"):
        tritongen.validate(repository, replay=saved)
    data.unlink()
    with pytest.raises(tritongen.BadInput, match=r"d\.npy, which is gone"):
        tritongen.validate(repository, replay=saved)
