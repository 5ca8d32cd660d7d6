"""The mathematics, as pure functions. Time is the first axis."""
