"""What a repository is built for: GPU architectures and Triton releases."""
