"""The native layers for inference, one kind a file."""
