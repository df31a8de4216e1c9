"""Reading and writing files safely: text as people save it, digests, atomic outputs, downloads."""
