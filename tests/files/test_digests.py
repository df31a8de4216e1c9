import pytest

from tritongen.files import digests


@pytest.fixture
def package(tmp_path, monkeypatch):
    """An empty folder that `code_digest` takes for tritongen's own."""
    monkeypatch.setattr(digests, "__file__", str(tmp_path / "files/digests.py"))
    return tmp_path


def test_code_in_a_nested_package_changes_the_digest(package):
    nested = package / "plans/inner/deeper/module.py"
    nested.parent.mkdir(parents=True)
    (package / "plans/__init__.py").touch()
    nested.write_text("size = 1\n")
    before = digests.code_digest("plans")
    nested.with_suffix(".pyc").write_bytes(b"not source")
    assert digests.code_digest("plans") == before
    nested.write_text("size = 2\n")
    assert digests.code_digest("plans") != before


@pytest.mark.parametrize("name", ["moved", "emptied"])
def test_a_package_without_code_is_an_error(package, name):
    (package / "emptied/__pycache__").mkdir(parents=True)
    (package / "plans").mkdir()
    (package / "plans/__init__.py").touch()
    with pytest.raises(ModuleNotFoundError, match=f"no package {name}"):
        digests.code_digest("plans", name)
