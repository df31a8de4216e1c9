"""What a served model shows: its answers against the source model, and its speed."""
