"""What is live at a destination, and changing that: publishing, rolling back and pruning."""
