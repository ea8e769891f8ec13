"""The shapes of Winograd's algorithm, as csrc/inference/winograd.c takes them."""

from __future__ import annotations

import math
from typing import NamedTuple

from autolayout.implementations.native.planner.values import divide_up, in_3d
from autolayout.implementations.patterns.geometry import Geometry

Axes = tuple[int, ...]  # a number for each of three axes


class Tile(NamedTuple):
    """The outputs that are computed together."""

    height: int
    width: int

    @property
    def planes(self) -> int:
        """How many matrix products it takes."""
        return (1 if self.height == 1 else self.height + 2) * (self.width + 2)

    def pieces(self, kernel: Axes) -> int:
        """Return into how many pieces of 3x3 or 1x3 taps a kernel is cut."""
        return kernel[0] * (kernel[1] if self.height == 1 else 1) * divide_up(kernel[2], 3)

    def covering(self, extent: Axes, dilation: Axes) -> int:
        """Return how many tiles cover a result. With dilation, that many of them interleave."""
        axes = zip(extent, (1, *self), dilation, strict=True)
        return math.prod(length // (size * gap) * gap + min(length % (size * gap), gap) for length, size, gap in axes)


def _idle_axes(geometry: Geometry) -> int:
    """Return along how many of its last axes each output reads just the input at its own place."""
    axes, idle = list(zip(geometry.kernel, geometry.padding, geometry.output_padding, strict=True)), 0
    while idle < geometry.rank - 1 and axes[-1 - idle] == (1, 0, 0):
        idle += 1
    return idle


def kernel_of(geometry: Geometry) -> Axes:
    """Return the kernel as it is tiled. One such as 7x1 becomes 1x7, over the rows laid end to end."""
    return in_3d(geometry.kernel[: geometry.rank - _idle_axes(geometry)])


def flattened(geometry: Geometry, size: Axes, steps: Axes, fill: int = 1) -> Axes:
    """Return an extent, the padding or the dilation for ``kernel_of(geometry)``, given the input's size."""
    kept = 3 - _idle_axes(geometry)
    return in_3d((*steps[: kept - 1], steps[kept - 1] * math.prod(size[kept:])), fill)


def tiles_for(geometry: Geometry, inputs: int, outputs: int) -> tuple[Tile, ...]:
    """Return the tiles that could compute a convolution with these total numbers of channels."""
    kernel = kernel_of(geometry)
    if set(geometry.stride) != {1} or kernel[2] < 3 or min(inputs, outputs) < 16 * geometry.groups:
        return ()
    return (Tile(4, 4), Tile(2, 2)) if kernel[1:] == (3, 3) else (Tile(1, 4),)
