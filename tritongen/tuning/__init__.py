"""The search for the config that serves a model fastest within its budgets."""
