"""Run these from the repository's root, as in ``python -m benchmarks.peers``. docs/benchmarks.md has the figures."""

import os

os.environ.setdefault("AUTOLAYOUT_CACHE", "0")  # a figure must not depend on an earlier run
