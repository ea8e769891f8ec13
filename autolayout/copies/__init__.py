"""Copies of a model that can be run without touching it, and a fingerprint that shows it was not touched."""
