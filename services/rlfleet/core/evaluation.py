"""The evaluation protocol's one constant, where the command line can load it quickly."""

# Atari's own limit of 30 minutes of play, for environments that have none.
DEFAULT_MAX_EPISODE_STEPS = 27_000
