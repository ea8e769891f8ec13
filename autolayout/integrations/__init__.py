"""Adapters for training frameworks and for torch.compile. Each imports its framework only when it is imported."""
