"""Plan: choose a layout and an implementation for every layer. Nothing here imports torch."""
