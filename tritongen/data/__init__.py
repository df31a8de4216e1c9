"""Inputs for a model: the user's samples, or generated ones."""
