import uuid

import pytest
from control_plane import missing
from object_store import object_store


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    if missing(["weed"]):
        pytest.skip("needs SeaweedFS")
    with object_store(tmp_path_factory.mktemp("store"), "127.0.0.1") as client:
        yield client


@pytest.fixture(
    params=["folder", pytest.param("s3", marks=[pytest.mark.infrastructure, pytest.mark.xdist_group("store")])]
)
def live(request, tmp_path):
    """An empty destination of each kind."""
    if request.param == "folder":
        return tmp_path / "live"
    request.getfixturevalue("store")
    return f"s3://store/{uuid.uuid4().hex}"
