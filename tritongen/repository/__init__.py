"""The model repository on disk: configs rendered from records, and folders replaced atomically."""
