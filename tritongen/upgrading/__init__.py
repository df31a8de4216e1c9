"""Tries a repository on two Triton releases, and compares the two sides."""
