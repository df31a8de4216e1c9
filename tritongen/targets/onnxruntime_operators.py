"""Which versions of ONNX Runtime lack which operators outside the standard domain. Read from their wheels' schemas."""

from tritongen.targets.releases import numbers

# The last version that lacks these operators of com.microsoft. What came before 1.16 is not listed.
_ABSENT_UP_TO = {
    "1.16.0": "GroupQueryAttention MatMulBnb4 MatMulNBits RotaryEmbedding SkipGroupNorm",
    "1.16.3": "DynamicTimeWarping EPContext GemmFloat8 MoE UnfoldTensor WhisperBeamSearch",
    "1.17.3": "GemmaRotaryEmbedding QMoE SparseAttention",
    "1.19.2": "GatherBlockQuantized",
    "1.22.0": "PagedAttention",
    "1.24.4": "CausalConvWithState LinearAttention MatMulNBitsMlp MatMulNBitsQkv",
    "1.28.0": """
        BranchwiseRMSNorm ConvStateReplay DynamicSparseAttention EngramGate GatedAdd GatedDeltaNet
        GatedDeltaNetStateReplay GatedRMSNorm GatherPacked HyperConnectionLowRankMix HyperConnectionPostMix
        HyperConnectionPreMix LinearAttentionGate MRotaryEmbedding Mamba2Verify MatMulBlockQuantizedFp4Weight
        MatMulBlockQuantizedFp8Weight MatMulNBitsQLoRA MatMulPacked MoEGroupRouter MoEPacked NGramHashMapping
        PackedSparseAttentionIndexer PackedSparseAttentionIndexerMerge RMSNormRotary RouterGateUpProj ScaledSiLU
        SparseAttentionIndexer SparsePagedAttention SpeculativePrefixCommit SwiGLU VarlenCausalConvWithState
        VarlenNGramHashMapping
    """,
}
_LAST_WITHOUT = {name: numbers(version) for version, names in _ABSENT_UP_TO.items() for name in names.split()}


def lacks_contrib_operator(version: str, name: str) -> bool:
    return name in _LAST_WITHOUT and numbers(version) <= _LAST_WITHOUT[name]


def max_ml_opset(version: str) -> int:
    """Return the highest opset of ai.onnx.ml that this version loads."""
    if numbers(version) < (1, 17):
        return 3
    return 4 if numbers(version) < (1, 18) else 5
