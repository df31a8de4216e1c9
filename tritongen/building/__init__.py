"""Builds a repository from a spec: selects the models, builds their plans, and writes their folders."""
