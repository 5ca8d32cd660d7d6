"""Commands and the local launcher."""
