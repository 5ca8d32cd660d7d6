"""Encoders, recurrent cores and heads that agents share."""
