import pytest

import tritongen


@pytest.mark.parametrize(
    ("command", "keyword"),
    [
        ("validate", {"backend": "tensorrt"}),
        ("validate", {"concurrency": 4}),
        ("bench", {"precision": "fp16"}),
        ("tune", {"dry_run": True}),
        ("build", {"against": "recording"}),
        ("run", {"record": "recording"}),
        ("init", {"calibration": "samples.npz"}),
        ("matrix", {"server": "docker"}),
    ],
)
def test_a_function_refuses_a_keyword_that_it_would_ignore(command, keyword, tmp_path):
    with pytest.raises(tritongen.BadInput, match=f"`{command}` does not take this option"):
        getattr(tritongen, command)(tmp_path, **keyword)
