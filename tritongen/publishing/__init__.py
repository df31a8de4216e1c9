"""Publishes a proven repository: the gate, the destination and its history, and verifying a server."""
