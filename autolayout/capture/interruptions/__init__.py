"""Hooks, asserts, log lines and stores, which a graph runs as Python in their places, and planning never runs."""
