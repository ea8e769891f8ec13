"""Native kernels under autograd, one kind of layer a file.

Each reads the weights afresh on every call. Where a backward pass is itself differentiated, or batched, it goes through
torch's own operators. ``taped`` runs several layers as one Function.
"""

from autolayout.implementations.native.training import (
    activation,
    convolution,
    depthwise,
    excitation,
    layer_norm,
    linear,
    max_pool,
    norm,
    resample,
    shuffles,
)


def add_entries() -> None:
    """Register them, from the least preferred to the most."""
    small = activation, excitation, shuffles, resample, max_pool
    for family in (*small, norm, layer_norm, linear, depthwise, convolution):
        family.add_entries()
