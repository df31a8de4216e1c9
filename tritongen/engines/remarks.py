"""What an explanation has to say: what did not apply, what cannot be told, and what the spec demanded."""

from collections import Counter
from collections.abc import Iterator

from tritongen.findings import Finding
from tritongen.records.checks import Expect
from tritongen.records.engine import Difference, Expectation, Explanation
from tritongen.verdict.rule import at_least

_COSTLY_SHARE = 0.15
_WORTHWHILE_SPEEDUP = 1.05
_DETAIL_REMEDY = "Build the engine with --profilingVerbosity=detailed, and export it with --exportLayerInfo=FILE."


def remarks(engine: Explanation) -> Iterator[Finding]:
    """Yield the findings about an engine: what the layer info hides, and which optimizations did not apply."""
    name, attention = engine.name, engine.attention
    if engine.layers and not any(layer.kind for layer in engine.layers):
        message = "It has only the layers' names, so their types, precisions and kernels are unknown."
        yield Finding("layers-names-only", "warning", name, message, _DETAIL_REMEDY)
    if opaque := sum(layer.role == "opaque" for layer in engine.layers):
        message = f"Compiled blocks: {opaque}. Their precision, and whether attention fused in them, cannot be seen."
        yield Finding("layers-opaque", "info", name, message, "The layer info of TensorRT 10 and later opens them.")
    overhead = sum(share.time_share or 0 for share in engine.overheads)
    if overhead >= _COSTLY_SHARE:
        listed = ", ".join(f"{share.name} {share.time_share or 0:.0%}" for share in engine.overheads)
        message = f"{overhead:.0%} of the time goes to changing layouts and types: {listed}."
        yield Finding("conversions-costly", "warning", name, message, "The layers show where the precision changes.")
    used = {layer.precision for layer in engine.layers if layer.role in ("product", "attention")}
    if engine.precision not in (None, "fp32", *used) and used and not opaque:
        message = f"No convolution or matrix product runs in {engine.precision}."
        yield Finding("precision-unused", "warning", name, message, "Serve a higher precision; it costs no accuracy.")
    if engine.layers or any(row.eligible for row in engine.sparsity):
        yield from _sparsity_findings(engine)
    if attention.fused is not None and (attention.unmet or sum(attention.fused.values()) < (attention.blocks or 0)):
        message = f"{_describe_fusion(engine)}. " + (
            f"Not met: {'; '.join(attention.unmet)}." if attention.unmet else "No published condition is unmet."
        )
        if sum(attention.fused.values()) >= (attention.blocks or 0):
            yield Finding("attention-type", "info", name, message)
        else:
            yield Finding("attention-unfused", "warning", name, message)


def gain_findings(difference: Difference) -> Iterator[Finding]:
    """Warn if a lower precision or sparsity gained nothing. Only such a difference has a ceiling."""
    if difference.ceiling and difference.speedup and difference.speedup < _WORTHWHILE_SPEEDUP:
        message = f"It gains nothing over {difference.baseline}: it runs at {difference.speedup:.2f}× that speed."
        yield Finding("no-gain", "warning", difference.name, message, "Serve the baseline on this GPU.")


def _sparsity_findings(engine: Explanation) -> Iterator[Finding]:
    rows = engine.sparsity
    times = ""
    if engine.ms and engine.dense_ms:
        times = f" It takes {engine.ms:.3g} ms, and a dense build {engine.dense_ms:.3g}."
    remedy = "" if times else "Time it against a dense build: `run` does, and so does `explain --against`."
    for chosen, code, what in (
        (False, "sparsity-not-chosen", "run dense"),
        (None, "sparsity-unknown", "hide their kernel"),
    ):
        if affected := [row for row in rows if row.chosen is chosen]:
            reasons = Counter(reason for row in affected for reason in row.reasons)
            why = "".join(f" For {count}, {reason}." for reason, count in reasons.most_common())
            message = f"{len(affected)} of {len(rows)} pruned or eligible layers {what}.{why}{times}"
            yield Finding(code, "warning", engine.name, message, remedy)


def _describe_fusion(engine: Explanation) -> str:
    fused = engine.attention.fused or {}
    blocks = engine.attention.blocks
    types = ", ".join(f"{count} in {kind}" for kind, count in fused.items())
    text = f"Attention blocks fused: {sum(fused.values())}"
    if blocks:
        text += f" of {blocks}"
    return f"{text} ({types})" if types else text


def expectations(engine: Explanation, expect: Expect) -> Iterator[Expectation]:
    """Check the engine against the spec's `expect`.

    An expectation is inconclusive if the engine hides the answer, and not run if there is no engine.
    """

    def judged(name: str, low: float, high: float, least: float, detail: str) -> Expectation:
        status = at_least((low, high), least)
        if status == "inconclusive" and not engine.layers:
            status = "not run"
            detail = f"Looking inside the plan takes a {engine.arch or 'matching'} GPU"
        return Expectation(
            model=engine.model or engine.name, arch=engine.arch, name=name, status=status, detail=f"{detail}."
        )

    summary = engine.summary
    if least := int(expect.sparse_kernels):
        low, hidden = (sum(row.chosen is answer for row in engine.sparsity) for answer in (True, None))
        high = low + hidden if summary.sparse_weights is not None or summary.sparse_kernels is not None else least
        detail = f"Layers with a sparse kernel: {low}"
        if hidden:
            detail += f", and {hidden} hide theirs"
        yield judged("sparse_kernels", low, high, least, f"{detail}; expected {least}")
    if expect.fused_attention:
        blocks = engine.attention.blocks
        least = (blocks or 1) if expect.fused_attention is True else expect.fused_attention
        if summary.fused_attention is None:
            low, high = 0, least if blocks is None else blocks
            detail = "The layer info cannot show whether attention fused"
        else:
            low = high = summary.fused_attention
            detail = _describe_fusion(engine)
        yield judged("fused_attention", low, high, least, f"{detail}; expected {least}")
    if expect.precision_share:
        shares = {share.name: share.time_share for share in engine.precisions if share.time_share is not None}
        share = shares.get(engine.precision or "", 0)
        if engine.precision == "fp32":
            share += shares.get("tf32", 0)
        detail = f"{share:.0%} of the time is in {engine.precision}" if shares else "The layers were not timed"
        if shares.get("unknown"):
            detail += f", and {shares['unknown']:.0%} is hidden"
        most = share + shares.get("unknown", 0) if shares else 1
        yield judged(
            "precision_share", share, most, expect.precision_share, f"{detail}; expected {expect.precision_share:.0%}"
        )


def expectation_findings(expectation: Expectation) -> Iterator[Finding]:
    on_arch = f" on {expectation.arch}" if expectation.arch else ""
    message = f"`expect: {expectation.name}`{on_arch}: {expectation.detail}"
    if expectation.status == "failed":
        remedy = "`tritongen explain` shows each layer."
        yield Finding("expectation-missed", "error", expectation.model, message, remedy)
    elif expectation.status == "inconclusive":
        remedy = "`tritongen explain` shows what is hidden."
        yield Finding("expectation-inconclusive", "warning", expectation.model, message, remedy)
