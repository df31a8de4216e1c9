"""Records from any hosts as a model x precision x GPU x release matrix, and what differs in it."""
