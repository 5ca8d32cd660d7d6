"""The shell around every service: health, metrics, limits, membership, shutdown."""
