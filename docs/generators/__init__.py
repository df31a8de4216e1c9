"""One module for each page of the reference that comes from the code."""
