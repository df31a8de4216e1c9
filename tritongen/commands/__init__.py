"""One module for each command. Each checks its options, calls the stages, and returns a record."""
