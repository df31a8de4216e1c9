"""Reads and changes the folder or object store that Triton serves from: publishing, rolling back and pruning."""
