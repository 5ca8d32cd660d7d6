"""What PPO, RND-PPO and V-MPO share: an actor and a critic that learn from a queue."""
