"""Native float32 kernels for the CPU. Python plans and checks; the C in ``csrc`` holds only the inner loops.

In inference each implementation builds a ``layer.NativeLayer``, and ``layer.join`` makes neighbours one
``region.Region``. For each new input size, the region has its layers add calls to a ``builder.Builder``, working on
the stand-ins of ``values``. An ``Executable`` lays out their memory and packs them for one call into the library.

The ``training`` package holds the layers that run under autograd. ``abi`` declares what Python passes to the C,
``tensors`` checks each tensor first, ``library`` makes the call, and ``recorder`` notes it for a training tape.
"""

from autolayout.core import layout, prefetch
from autolayout.implementations.native import training
from autolayout.implementations.native.ops import (
    attention,
    moves,
    norms,
    pointwise,
    pools,
    products,
    recurrence,
    weights,
)
from autolayout.weights import memory


def add_entries() -> None:
    """Register the native implementations, and offer the native hash, prefetch and transposition to their users."""
    memory.use_hash_kernel(weights.hash_kernel)
    prefetch.use_kernel(weights.prefetch_kernel)
    layout.use_transposer(moves.transpose)
    for family in (pointwise, moves, pools, norms, products, attention, recurrence, training):
        family.add_entries()
