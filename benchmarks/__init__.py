"""Run these from the repository's root, as in ``python -m benchmarks.peers``. docs/benchmarks.md has the figures."""
