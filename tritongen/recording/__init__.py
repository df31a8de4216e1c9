"""Records a model's requests and answers, replays them on another server, and says which model changed."""
