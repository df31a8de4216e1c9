"""What a platform team needs to run a repository: its image, its hardware, a client, and the files for them."""
