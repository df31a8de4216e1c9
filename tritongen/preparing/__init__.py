"""Decides all about one model before the repository is touched: its graph, its precision, its plans and its record."""
