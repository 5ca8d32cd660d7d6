"""Adapters that make any environment a vector of plain arrays."""
