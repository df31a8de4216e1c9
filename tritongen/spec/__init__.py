"""The spec: read and checked once, then expanded, without side effects, into what to build."""
