"""What the training layers share: their registration, reasons to decline, and sliding windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import torch

from autolayout.capture.program import TensorMeta
from autolayout.implementations.native import abi, library
from autolayout.implementations.patterns.geometry import Geometry
from autolayout.implementations.registry import register
from autolayout.layers.site import Site
from autolayout.plan.records import TRAINING

FEWEST_FLOATS = 1 << 15  # in a smaller tensor, an autograd Function costs more than one pass saves

add_entry = functools.partial(register, devices="cpu", modes=TRAINING, available=library.why_unavailable)


def needs_float32(tensors: Iterable[TensorMeta | None]) -> str | None:
    """Return the reason to decline a layer unless all its tensors are float32."""
    return None if all(meta is None or meta.dtype == torch.float32 for meta in tensors) else "it is for float32 only"


def too_small(site: Site) -> str | None:
    """Return the reason to decline a layer that only moves data, if it moves too little to repay a Function."""
    if max(math.prod(site.input.shape), math.prod(site.output.shape)) < FEWEST_FLOATS:
        return "the tensor is too small to gain"
    return None


def too_large(geometry: Geometry) -> str | None:
    """Return the reason to decline a window that the kernels cannot walk."""
    if math.prod(geometry.kernel) > abi.MOST_WINDOW_TAPS or max(geometry.kernel) > abi.LONGEST_KERNEL:
        return f"its kernel has more than {abi.MOST_WINDOW_TAPS} taps, or more than {abi.LONGEST_KERNEL} along one axis"
    return None


def window_of(geometry: Geometry, batch: int, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> abi.Struct:
    """Return the ``abi.Window`` between images of two extents. With fewer than three axes, the first are of size 1."""
    axes = zip(inputs, outputs, geometry.kernel, geometry.stride, geometry.padding, geometry.dilation, strict=True)
    single = abi.Axis(input=1, output=1, kernel=1, stride=1, dilation=1)
    return abi.Window(batch, *[single] * (3 - geometry.rank), *axes)


def live_taps(axis: abi.Struct) -> list[int]:
    """Return the taps of an ``abi.Axis`` that fall inside the input for at least one output."""
    live = []
    for tap in range(axis.kernel):
        shift = tap * axis.dilation - axis.padding
        first = max(0, -(shift // axis.stride))
        if first < axis.output and first * axis.stride + shift < axis.input:
            live.append(tap)
    return live
