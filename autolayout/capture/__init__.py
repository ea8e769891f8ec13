"""Capture: record one real run as torch.fx graphs, with the conditions under which each holds."""
