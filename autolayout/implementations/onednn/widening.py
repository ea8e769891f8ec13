"""A convolution with few output channels, as one that computes several neighbouring pixels at once.

oneDNN computes a whole vector of output channels however few there are. In channels_last, the channels of neighbouring
pixels are the same memory as more channels of one pixel.
"""

from __future__ import annotations

import dataclasses
import math

import torch
import torch.nn.functional as F

from autolayout.implementations.patterns.geometry import Geometry

_VECTOR = 16


class Widening:
    """The wide form of one convolution.

    Args:
        narrow: The convolution as written.
        width: The width of the sample's output.
        channels: The number of channels that it returns.

    Attributes:
        count: How many pixels are computed at once.
        geometry: The wide convolution.
        unsuitable: Why this convolution cannot gain, or None.
    """

    def __init__(self, narrow: Geometry, width: int, channels: int) -> None:
        taps = narrow.kernel[-1]
        counts = [count for count in range(2, 2 * _VECTOR // channels + 1) if width % count == 0]
        self.count = min(counts, key=lambda n: (taps + n - 1) * math.ceil(n * channels / _VECTOR) / n, default=1)
        kernel, stride = (*narrow.kernel[:-1], taps + self.count - 1), (*narrow.stride[:-1], self.count)
        self.geometry = dataclasses.replace(narrow, kernel=kernel, stride=stride)
        self._growth = 2 * narrow.padding[-1] - taps + 1
        self.unsuitable: str | None = None
        if not narrow.is_plain or narrow.groups > 1 or taps == 1 or channels > _VECTOR // 2:
            self.unsuitable = "it is for dense stride-1 convolutions with at most 8 output channels"
        elif self.count == 1:
            self.unsuitable = "the width has no small divisor"

    def fits(self, x: torch.Tensor) -> bool:
        """Return whether the result for this input has a width that ``count`` divides."""
        width = x.shape[-1] + self._growth
        return width > 0 and width % self.count == 0

    def weight(self, narrow: torch.Tensor) -> torch.Tensor:
        """Return the wide weight: a copy of the narrow one for each pixel, shifted by that pixel's place."""
        return torch.cat([F.pad(narrow, (offset, self.count - 1 - offset)) for offset in range(self.count)])

    def narrowed(self, result: torch.Tensor) -> torch.Tensor:
        """Return the wide convolution's result as the narrow one's."""
        pixels = result.movedim(1, -1)
        return pixels.reshape(*pixels.shape[:-2], pixels.shape[-2] * self.count, -1).movedim(-1, 1)
