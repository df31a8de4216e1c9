"""Where a job runs: in a subprocess, a Docker container or a Kubernetes Job."""
