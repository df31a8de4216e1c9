"""`precision: auto`: times the precisions against each other, and keeps the fastest one that validates."""
