"""The memory plan: measure a run, model its peaks, and share out the budget."""
