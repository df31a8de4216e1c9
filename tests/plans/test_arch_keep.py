"""`arch_keep`: nodes that only one architecture's plan keeps in higher precision."""

import pytest
from small_models import written
from support import DIGITS, codes

import tritongen
from tritongen.repository.store import read_record


@pytest.fixture
def spec(tmp_path):
    def write(kept):
        keys = f"source: {DIGITS}/model.onnx, precision: fp16, arch: [T4, L4], arch_keep: {{T4: {kept}}}"
        return written(tmp_path / "s.yaml", f"models: {{m: {{{keys}}}}}")

    return write


@pytest.mark.server
def test_only_that_plan_is_built_again(build, spec, tmp_path):
    assert len(build(spec("[]")).conversions) == 1
    before = {plan.arch: plan.key for plan in read_record(tmp_path / "repo/m").plans}
    results = build(spec("[/10/Gemm]"))
    assert {part.archs: part.kept for part in results.conversions} == {("sm75",): ("/10/Gemm",), ("sm89",): ()}
    assert [plan.arch for plan in read_record(tmp_path / "repo/m").plans if plan.key != before[plan.arch]] == ["sm75"]


@pytest.mark.server
def test_keeping_every_node_fails_that_plan_alone_and_says_why(build, spec):
    failed, other = build(spec("['*']")).builds
    assert (failed.arch, failed.detail, other.status) == ("sm75", "The converted graph has no node in fp16.", "built")


@pytest.mark.server
@pytest.mark.parametrize(("kept", "said"), [("[/10/Gem]", "Did you mean '/10/Gemm'"), ("/10/Gemm", "should be a list")])
def test_mistakes_are_refused(kept, said, build, spec):
    with pytest.raises(tritongen.BadInput, match=said):
        build(spec(kept))


def test_onnxruntime_says_that_it_does_not_apply(spec, tmp_path):
    results = tritongen.build(spec("[/10/Gemm]"), tmp_path / "repo", backend="onnxruntime")
    assert "only-for-plans" in codes(results, "info") and results.conversions[0].kept == ()
