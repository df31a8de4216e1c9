"""Other Pythons and other versions of ONNX Runtime than tritongen's own, in cached environments."""
