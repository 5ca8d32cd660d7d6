"""The learner: updates, weights and checkpoints."""
