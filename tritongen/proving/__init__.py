"""Serves the models of a repository one after another, and validates, measures and explains each."""
