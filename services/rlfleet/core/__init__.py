"""Types and small helpers that every other part shares."""
