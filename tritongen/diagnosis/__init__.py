"""Finds the node at which a plan that failed validation goes wrong, and the change that cures or repairs it."""
