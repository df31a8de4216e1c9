"""Work that joins several stages, and that more than one command needs."""
