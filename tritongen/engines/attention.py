"""How many attention blocks were fused, in which type, and which published condition is not met."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tritongen.engines.facts import EngineFacts
from tritongen.engines.layers import BITS
from tritongen.precisions import is_quantized
from tritongen.records.engine import AttentionUse, Layer
from tritongen.targets.arch import capability

Sizes = Sequence[tuple[int | None, int | None]]


def attention_use(layers: Sequence[Layer], facts: EngineFacts, blocks: Sizes | None, asked: str | None) -> AttentionUse:
    """Count the fused attention blocks by precision, and list the unmet conditions for fusing the rest."""
    fused = Counter(layer.precision or "unknown" for layer in layers if layer.role == "attention")
    can_tell = bool(fused) or (facts.is_detailed and all(layer.role != "opaque" for layer in layers))
    products = Counter(layer.precision for layer in layers if layer.role == "product" and layer.precision)
    wanted = asked or min((kind for kind in BITS if kind in products), key=BITS.__getitem__, default=None)
    unmet: list[str] = []
    if wanted and (blocks or fused) and fused[wanted] < (len(blocks) if blocks else fused.total()):
        unmet = list(dict.fromkeys(_unmet_conditions(wanted, facts.arch, blocks or (), bool(fused))))
    return AttentionUse(
        blocks=None if blocks is None else len(blocks), fused=dict(fused) if can_tell else None, unmet=tuple(unmet)
    )


def _unmet_conditions(precision: str, arch: str | None, blocks: Sizes, some_fused: bool) -> Iterator[str]:
    if precision in ("fp32", "tf32"):
        if not some_fused:
            yield "the published fused kernels are for FP16, BF16, INT8 and FP8"
        return
    if arch and capability(arch) < (7, 5):
        yield f"fused kernels start with sm75, and this is {arch}"
    if blocks:
        from tritongen.graph.attention import fusion_obstacle

        yield from filter(None, (fusion_obstacle(precision, *sizes) for sizes in blocks))
    if is_quantized(precision) and some_fused:
        yield (
            f"a kernel in {precision.upper()} needs Q/DQ before both products and after the second; "
            "`quantization: {attention: true}` places them"
        )
    if arch in ("sm100", "sm103", "sm110"):
        yield f"the conditions for {arch} are not published"
