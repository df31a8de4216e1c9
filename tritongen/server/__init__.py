"""A running Triton, of any of the four kinds, and the client that talks to it."""
