"""What an explanation has to say: what did not apply, what cannot be told, and what the spec demanded."""

from collections import Counter
from collections.abc import Iterator

from tritongen.findings import Finding
from tritongen.records.checks import Expect
from tritongen.records.engine import Difference, Expectation, Explanation
from tritongen.verdict.rule import at_least

_COSTLY = 0.15
_WORTHWHILE = 1.05
_DETAIL = "Build the engine with --profilingVerbosity=detailed, and export it with --exportLayerInfo=FILE."


def remarks(engine: Explanation) -> Iterator[Finding]:
    name, attention = engine.name, engine.attention
    if engine.layers and not any(layer.kind for layer in engine.layers):
        message = "It has only the layers' names, so their types, precisions and kernels are unknown."
        yield Finding("layers-names-only", "warning", name, message, _DETAIL)
    if opaque := sum(layer.role == "opaque" for layer in engine.layers):
        message = f"Compiled blocks: {opaque}. Their precision, and whether attention fused in them, cannot be seen."
        yield Finding("layers-opaque", "info", name, message, "The layer info of TensorRT 10 and later opens them.")
    overhead = sum(share.time_share or 0 for share in engine.overheads)
    if overhead >= _COSTLY:
        listed = ", ".join(f"{share.name} {share.time_share or 0:.0%}" for share in engine.overheads)
        message = f"{overhead:.0%} of the time goes to changing layouts and types: {listed}."
        yield Finding("conversions-costly", "warning", name, message, "The layers show where the precision changes.")
    used = {layer.precision for layer in engine.layers if layer.role in ("product", "attention")}
    if engine.precision not in (None, "fp32", *used) and used and not opaque:
        message = f"No convolution or matrix product runs in {engine.precision}."
        yield Finding("precision-unused", "warning", name, message, "Serve a higher precision; it costs no accuracy.")
    if engine.layers or any(row.eligible for row in engine.sparsity):
        yield from _sparsity(engine)
    if attention.fused is not None and (attention.unmet or sum(attention.fused.values()) < (attention.blocks or 0)):
        message = f"{_fused(engine)}. " + (
            f"Not met: {'; '.join(attention.unmet)}." if attention.unmet else "No published condition is unmet."
        )
        is_fused = sum(attention.fused.values()) >= (attention.blocks or 0)
        yield Finding(
            "attention-unfused" if not is_fused else "attention-type", "info" if is_fused else "warning", name, message
        )


def gain_findings(found: Difference) -> Iterator[Finding]:
    """Warns if a lower precision or sparsity gained nothing. Only such a difference has a ceiling."""
    if found.ceiling and found.speedup and found.speedup < _WORTHWHILE:
        message = f"It gains nothing over {found.baseline}: it runs at {found.speedup:.2f}× that speed."
        yield Finding("no-gain", "warning", found.name, message, "Serve the baseline on this GPU.")


def _sparsity(engine: Explanation) -> Iterator[Finding]:
    rows = engine.sparsity
    timed = (
        f" It takes {engine.ms:.3g} ms, and a dense build {engine.dense_ms:.3g}."
        if engine.ms and engine.dense_ms
        else ""
    )
    untimed = "" if timed else "Time it against a dense build: `run` does, and so does `explain --against`."
    for chosen, code, what in (
        (False, "sparsity-not-chosen", "run dense"),
        (None, "sparsity-unknown", "hide their kernel"),
    ):
        if own := [row for row in rows if row.chosen is chosen]:
            reasons = Counter(reason for row in own for reason in row.reasons)
            why = "".join(f" For {count}, {reason}." for reason, count in reasons.most_common())
            message = f"{len(own)} of {len(rows)} pruned or eligible layers {what}.{why}{timed}"
            yield Finding(code, "warning", engine.name, message, untimed)


def _fused(engine: Explanation) -> str:
    fused, blocks = engine.attention.fused or {}, engine.attention.blocks
    types = ", ".join(f"{count} in {kind}" for kind, count in fused.items())
    return f"Attention blocks fused: {sum(fused.values())}{f' of {blocks}' * bool(blocks)}{f' ({types})' * bool(types)}"


def expectations(engine: Explanation, expect: Expect) -> Iterator[Expectation]:
    """An expectation is inconclusive if the engine hides the answer, and not run if there is no engine."""

    def judged(name: str, low: float, high: float, least: float, detail: str) -> Expectation:
        status = at_least((low, high), least)
        if status == "inconclusive" and not engine.layers:
            status, detail = "not run", f"Looking inside the plan takes a {engine.arch or 'matching'} GPU"
        return Expectation(
            model=engine.model or engine.name, arch=engine.arch, name=name, status=status, detail=f"{detail}."
        )

    summary = engine.summary
    if least := int(expect.sparse_kernels):
        low, hidden = (sum(row.chosen is answer for row in engine.sparsity) for answer in (True, None))
        high = low + hidden if summary.sparse_weights is not None or summary.sparse_kernels is not None else least
        detail = f"Layers with a sparse kernel: {low}{f', and {hidden} hide theirs' * bool(hidden)}; expected {least}"
        yield judged("sparse_kernels", low, high, least, detail)
    if expect.fused_attention:
        least = engine.attention.blocks or 1 if expect.fused_attention is True else expect.fused_attention
        found = summary.fused_attention
        high = found if found is not None else least if engine.attention.blocks is None else engine.attention.blocks
        detail = _fused(engine) if found is not None else "The layer info cannot show whether attention fused"
        yield judged("fused_attention", found or 0, high, least, f"{detail}; expected {least}")
    if expect.precision_share:
        shares = {share.name: share.time_share for share in engine.precisions if share.time_share is not None}
        share = shares.get(engine.precision or "", 0) + shares.get("tf32", 0) * (engine.precision == "fp32")
        detail = f"{share:.0%} of the time is in {engine.precision}" if shares else "The layers were not timed"
        detail += f", and {shares['unknown']:.0%} is hidden" if shares.get("unknown") else ""
        most = share + shares.get("unknown", 0) if shares else 1
        yield judged(
            "precision_share", share, most, expect.precision_share, f"{detail}; expected {expect.precision_share:.0%}"
        )


def expectation_findings(found: Expectation) -> Iterator[Finding]:
    message = f"`expect: {found.name}`{f' on {found.arch}' * bool(found.arch)}: {found.detail}"
    if found.status == "failed":
        yield Finding("expectation-missed", "error", found.model, message, "`tritongen explain` shows each layer.")
    elif found.status == "inconclusive":
        yield Finding(
            "expectation-inconclusive", "warning", found.model, message, "`tritongen explain` shows what is hidden."
        )
