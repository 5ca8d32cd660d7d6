"""Measurements against rlfleet's targets. Run them on an otherwise idle machine."""
