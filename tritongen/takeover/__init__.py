"""Takes over a repository that tritongen did not write: writes its spec, and copies or rebuilds its models."""
