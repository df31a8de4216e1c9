"""Finds what Triton would refuse, or answer wrongly, in any repository. It runs nothing that it reads."""
