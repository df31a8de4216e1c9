"""A model under test on a running server: its samples, its tensors as they travel, and its requests."""
