"""Judges whether one model's answers are as good as another's. It needs no server, so all checks share it."""
