"""Throughput and latency: the load generator, the measurements and the gates on them."""
