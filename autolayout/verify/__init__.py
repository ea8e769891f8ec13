"""Verify: compare a plan with the original, then race it."""
