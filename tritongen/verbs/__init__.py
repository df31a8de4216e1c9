"""One function for each command. They join the stages, and return records; only the command line prints."""
