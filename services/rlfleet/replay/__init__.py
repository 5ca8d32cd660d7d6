"""The replay service: index, priorities, byte budget and rate limit."""
