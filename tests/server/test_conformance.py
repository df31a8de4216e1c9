"""The same ONNX cases on the embedded backend and on the native one, which must load and answer alike."""

import native
import pytest
from conformance import assert_alike, assert_as_stated, native_server, observe
from onnx_cases import CASES, Models

from tritongen.server.embedded import Runtimes, embedded_server
from tritongen.server.launch import Launch

pytestmark = [pytest.mark.server, pytest.mark.xdist_group("conformance")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def repository(models, tmp_path_factory):
    return models.repository(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="module")
def on_embedded(repository):
    return observe(lambda: embedded_server(Launch(repository), Runtimes(), needs_gpu=False), CASES, at_once=3)


@pytest.fixture(scope="module")
def on_native(repository):
    program = native.tritonserver()
    return observe(lambda: native_server(program, repository), CASES)


@pytest.mark.parametrize("name", CASES)
def test_the_embedded_backend(name, on_embedded, models):
    assert_as_stated(CASES[name], on_embedded[name], models.answer, is_embedded=True)


@pytest.mark.parametrize("name", CASES)
def test_the_native_backend_and_that_both_agree(name, on_native, on_embedded, models):
    assert_as_stated(CASES[name], on_native[name], models.answer, is_embedded=False)
    assert_alike(CASES[name], on_embedded[name], on_native[name])
