"""Whether one model's answers are as good as another's. It needs no server, so every check shares one judge."""
