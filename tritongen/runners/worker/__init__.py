"""Copied into each job directory. Python 3.8, and nothing but the standard library and TensorRT."""
