"""The mathematics, free of agents and services. Time is the first axis."""
