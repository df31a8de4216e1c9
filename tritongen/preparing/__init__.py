"""Decides a model's graph, precision, plans and record, before the repository is touched."""
