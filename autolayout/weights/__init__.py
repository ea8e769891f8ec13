"""The cache of prepacked weights."""
