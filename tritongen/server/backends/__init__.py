"""Python-based Triton backends. They run in the server's own Python, 3.8 or later, without tritongen."""
