"""TensorRT plans: one job directory for each, run wherever that TensorRT is, and cached by content."""
