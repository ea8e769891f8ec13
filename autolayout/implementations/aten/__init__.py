"""Implementations that need only torch's public operators."""
