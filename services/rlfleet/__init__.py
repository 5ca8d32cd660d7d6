"""rlfleet: distributed reinforcement learning that fits, tells you, and carries on."""

__version__ = "0.1.0"

__all__ = ["__version__"]
