"""Lower precision, written into a copy of the graph: FP16 and BF16 casts, and INT8 and FP8 Q/DQ."""
