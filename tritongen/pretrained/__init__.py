"""Models from the Hugging Face Hub or a saved folder: their files, their export, their service and their reference."""
