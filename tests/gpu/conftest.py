import os

import pytest


@pytest.fixture(autouse=True)
def _needs_gpu():
    if not os.environ.get("TRITONGEN_TEST_GPU"):
        pytest.skip("needs an NVIDIA GPU; run `make test-gpu`")
