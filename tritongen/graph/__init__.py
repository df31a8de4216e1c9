"""What an ONNX model takes and gives, found by reading it and by running it in ONNX Runtime."""
