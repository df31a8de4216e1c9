"""Finds the node at which a plan that failed validation goes wrong, and what cures it."""
