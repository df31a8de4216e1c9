import pytest
from support import ROOT

pytestmark = pytest.mark.server

TESTS = """
import pytest
from tritongen.server.launch import Launch

@pytest.fixture
def dockerd():
    pass

def test_listed_skip():
    pytest.skip("needs an NVIDIA GPU")

def test_failed_download():
    pytest.skip("the model cannot be downloaded")

def test_unmarked_server():
    Launch.wait(None, "", None)

def test_unmarked_docker(dockerd):
    pass

@pytest.mark.infrastructure
def test_marked_docker(dockerd):
    pass
"""


def test_an_unlisted_skip_and_a_wrong_tier_fail(pytester, monkeypatch):
    monkeypatch.setenv("TRITONGEN_ALLOWED_SKIPS", str(ROOT / ".ci/allowed-skips.txt"))
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'tests/helpers'}")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    pytester.makepyfile(test_planted=TESTS)
    result = pytester.runpytest_subprocess("-p", "tiers")
    result.assert_outcomes(passed=1, skipped=1, failed=2, errors=1)
    for said in ("not on the list of allowed skips", "mark it `server`", "mark it `infrastructure`"):
        assert said in result.stdout.str()
