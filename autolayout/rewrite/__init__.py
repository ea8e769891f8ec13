"""Rewrite: emit the planned graphs, and install them in a module that stands in for the original."""
