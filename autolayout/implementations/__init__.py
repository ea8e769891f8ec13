"""Ways to compute a layer: the registry, and the built-in entries, which are added through the public ``register``."""

from autolayout.implementations import cuda, native, portable
from autolayout.implementations.aten import cpu_norms, folded, pointwise, shuffle, training
from autolayout.implementations.onednn import packed, split, winograd
from autolayout.implementations.registry import register, registered, unregister

__all__ = ["BUILT_IN", "register", "registered", "unregister"]

# From the least preferred to the most: where nothing is timed, the latest default entry that accepts a layer gets it.
for _family in (pointwise, shuffle, training, folded, cuda, portable, cpu_norms, split, winograd, packed, native):
    _family.add_entries()
BUILT_IN = registered()
