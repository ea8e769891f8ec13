"""Reflection, replication and circular padding that stay in channels_last, which torch's own leave on CUDA.

In channels_last a pixel is one row of memory. So torch pads an image of row numbers, and one gather copies the rows.
Autograd differentiates the gather, and follows torch's determinism flag when it does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from autolayout.capture.program import tensor_meta
from autolayout.core.layout import to_channels_last
from autolayout.implementations.patterns.geometry import as_rows, from_rows
from autolayout.implementations.registry import register
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import argument, kind
from autolayout.layers.site import Site

_MODES = ("reflect", "replicate", "circular")


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    image = tensor_meta(node)
    if kind(node) != "pad" or image is None or node not in graph.images:
        return None
    margins, mode = argument(node, 1, "pad"), argument(node, 2, "mode", "constant")
    # More margins than that would pad the channels.
    if mode not in _MODES or not isinstance(margins, (tuple, list)) or len(margins) != 2 * (len(image.shape) - 2):
        return None
    if not all(type(margin) is int and margin >= 0 for margin in margins):
        return None
    return Match((node,), node, detail=(tuple(margins), mode))


def pad(x: torch.Tensor, margins: tuple[int, ...], mode: str) -> torch.Tensor:
    """Return ``F.pad(x, margins, mode)`` in channels_last."""
    rows = as_rows(x)
    numbers = torch.arange(rows.shape[0], device=x.device).view(x.shape[0], 1, *x.shape[2:])
    sources = F.pad(numbers, margins, mode)
    return from_rows(rows.index_select(0, sources.reshape(-1)), sources.shape)


def _build(site: Site) -> Callable[..., Any]:
    margins, mode = site.detail
    dtype = site.output.dtype  # the CPU's autocast pads in float32
    widest = [max(margins[at : at + 2]) for at in reversed(range(0, len(margins), 2))]  # for each axis of pixels

    def run(x: torch.Tensor) -> torch.Tensor:
        too_small = mode != "replicate" and any(
            size <= margin for size, margin in zip(x.shape[2:], widest, strict=True)
        )
        if too_small or not x.numel():
            return to_channels_last(site.as_written(x))
        return pad(x.to(dtype), margins, mode)

    return run


def add_entries() -> None:
    """Register this file's implementation."""
    register(
        "reflect_pad",
        Pattern("reflection, replication or circular padding", _find),
        _build,
        default="cuda",  # the CPU's own padding keeps channels_last
        purpose="Pads by gathering whole pixels, so the region goes on.",
    )
