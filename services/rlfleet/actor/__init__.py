"""The actor and the evaluator: environments in, experience out."""
