"""The built-in steps of an ensemble: their served code, their reference, and folding them into a model's graph."""
