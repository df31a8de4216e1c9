"""Runs jobs as Kubernetes Jobs. The cluster's own scheduler places them."""
