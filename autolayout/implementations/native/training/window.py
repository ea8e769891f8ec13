"""A sliding window as csrc/training/window.h describes it."""

from __future__ import annotations

import ctypes
import math

from autolayout.implementations.native.training.calls import INTEGER, fields
from autolayout.implementations.patterns.geometry import Geometry

_MOST_TAPS, _LONGEST_KERNEL = 1024, 64  # as in csrc/training/window.h


class Axis(ctypes.Structure):
    """Output position o reads input position ``o * stride - padding + tap * dilation``."""

    _fields_ = fields(INTEGER, "input output kernel stride padding dilation")

    def live_taps(self) -> list[int]:
        """Return the taps that fall inside the input for at least one output."""
        live = []
        for tap in range(self.kernel):
            shift = tap * self.dilation - self.padding
            first = max(0, -(shift // self.stride))
            if first < self.output and first * self.stride + shift < self.input:
                live.append(tap)
        return live


class Window(ctypes.Structure):
    """A batch, and three axes. An image with fewer has leading axes of one position."""

    _fields_ = (*fields(INTEGER, "batch"), *fields(Axis, "depth height width"))


def window_of(geometry: Geometry, batch: int, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Window:
    """Return the Window that a geometry makes between images of two extents."""
    axes = zip(inputs, outputs, geometry.kernel, geometry.stride, geometry.padding, geometry.dilation, strict=True)
    return Window(batch, *[Axis(1, 1, 1, 1, 0, 1)] * (3 - geometry.rank), *[Axis(*axis) for axis in axes])


def too_large(geometry: Geometry) -> str | None:
    """Return the reason to decline a window that the kernels cannot walk."""
    if math.prod(geometry.kernel) > _MOST_TAPS or max(geometry.kernel) > _LONGEST_KERNEL:
        return f"its kernel has more than {_MOST_TAPS} taps, or more than {_LONGEST_KERNEL} along one axis"
    return None
