"""`--verify URL`: checks that a running server has the published release, and answers as it should."""
