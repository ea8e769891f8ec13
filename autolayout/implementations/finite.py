"""Keep NaN visible. oneDNN's fused ReLU turns it into zero, which would hide a broken input or diverged weights.

Checking every tensor would cost much of the gain, so a tensor is checked only where it may first hold a NaN.
"""

from __future__ import annotations

import math
import threading
import weakref

import torch
from torch import fx

from autolayout.capture.operators import names
from autolayout.capture.program import info
from autolayout.implementations import activations
from autolayout.layers.rules import POOLS, kind
from autolayout.layers.site import Site

# Finite inputs give these finite results, short of overflow.
_KEEP_FINITE = activations.KINDS | POOLS | names(
    "add sub mul cat concat concatenate pad chunk split getitem narrow view reshape transpose permute flatten "
    "contiguous clone mean pixel_shuffle pixel_unshuffle channel_shuffle"
)  # fmt: skip


def is_finite(tensor: torch.Tensor) -> bool:
    """May raise a false alarm, when the sum overflows."""
    return math.isfinite(tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32)))


class _Call(threading.local):
    tainted = False  # something that is not finite has been seen during this call of the graph


class Tracker:
    """Shared by the kernels of one graph, which are built in the order in which they run."""

    def __init__(self, everything_known: bool) -> None:
        self.call, self.kernels = _Call(), 0
        self._everything_known = everything_known
        self._known: dict[fx.Node, bool] = {}

    def vouch_for(self, node: fx.Node) -> None:
        self._known[node] = True

    def is_known(self, node: fx.Node, depth: int = 0) -> bool:
        """Whether a value is finite whenever the call is not tainted."""
        if self._everything_known or type(info(node).value) is int:
            return True
        if node not in self._known:
            inputs = node.all_input_nodes
            literals = [v for v in (*node.args, *node.kwargs.values()) if isinstance(v, float)]
            safe = kind(node) in _KEEP_FINITE and all(map(math.isfinite, literals)) and depth < 100
            self._known[node] = safe and bool(inputs) and all(self.is_known(value, depth + 1) for value in inputs)
        return self._known[node]


_trackers: weakref.WeakKeyDictionary[object, Tracker] = weakref.WeakKeyDictionary()


def tracker_for(site: Site) -> Tracker:
    # A layer that is timed alone must not pay for a check that its place in the graph would spare it.
    return _trackers.setdefault(site.graph_key, Tracker(everything_known=site.alone))
