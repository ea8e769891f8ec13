"""Winograd's F(4x4, 3x3) convolution from public operators: a quarter of the multiplications, in channels_last.

The transforms into and out of the tile domain are weighted sums of whole pixels, which is what ``embedding_bag`` does.
A 3-D kernel is a sum of 2-D ones over its depth.

A tile's rounding errors are in proportion to its largest numbers, and reach all its outputs. The native kernel mends
the outputs that this swamps. With public operators that would take too long, so such data is declined beforehand.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from autolayout.implementations.patterns.fused import has_finite_norm
from autolayout.implementations.patterns.geometry import Geometry, as_rows

_STEP, _SPAN = 4, 6  # a tile's outputs and inputs, along one axis
_PLANES = _SPAN * _SPAN
_POINTS = (0.0, 1.0, -1.0, 2.0, -2.0)
_BIAS_PLANE = _SPAN + 1  # that of the point 1 on both axes, which every output receives once
_MOST_TILES = 1 << 12  # in one image; its tables take about 7 kB a tile
_GROUP_BYTES = 6 << 20  # of tiles in flight
_WIDEST_RANGE = 64  # of the sizes of the windows in one tile
_CHANCE_ZEROS = 1e-5  # a larger share of zeros in a weight is a mask, or was pruned


def _matrices() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return Toom-Cook's transforms of the input, the kernel and the output, with a last point at infinity."""
    data, kernel = np.zeros((_SPAN, _SPAN)), np.zeros((_SPAN, 3))
    for row, point in enumerate(_POINTS):
        others = np.poly([other for other in _POINTS if other != point])
        data[row, :-1] = others[::-1]
        kernel[row] = point ** np.arange(3) / np.polyval(others, point)
    data[-1], kernel[-1, -1] = np.poly(_POINTS)[::-1], 1
    output = np.column_stack([np.vander(_POINTS, _STEP, increasing=True).T, np.eye(_STEP)[-1]])
    return tuple(np.kron(matrix, matrix).round(12).astype(np.float32) for matrix in (data, kernel, output))  # type: ignore[return-value]


_DATA, _KERNEL, _OUTPUT = _matrices()


@dataclass(frozen=True)
class _Sums:
    """A sparse matrix, to multiply rows by."""

    indices: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.embedding_bag(rows.detach(), self.indices, self.offsets, False, 0, False, self.weights, True)[0]


_shared: weakref.WeakValueDictionary[tuple, _Sums] = weakref.WeakValueDictionary()  # among layers of one shape


def _sums(images: int, extent: tuple[int, int], tiles: tuple[int, int], padding: tuple[int, int] | None) -> _Sums:
    """Return the matrix between the pixels of ``extent`` and the planes of tiles.

    With a padding it is the input's transform, and with None the output's.
    """
    to_tiles = padding is not None
    if padding is None:
        matrix, side, (top, left) = _OUTPUT.T, _STEP, (0, 0)
    else:
        matrix, side, (top, left) = _DATA, _SPAN, padding
    plane, cell = (axis.astype(np.int32) for axis in np.nonzero(matrix))
    image, row, column = (axis.reshape(-1, 1) for axis in np.indices((images, *tiles), dtype=np.int32))
    y, x = row * _STEP + cell // side - top, column * _STEP + cell % side - left
    inside = (y >= 0) & (y < extent[0]) & (x >= 0) & (x < extent[1])
    pixels = ((image * extent[0] + y) * extent[1] + x)[inside]
    planes = (plane * len(image) + np.arange(len(image), dtype=np.int32).reshape(-1, 1))[inside]
    weights = np.broadcast_to(matrix[plane, cell], inside.shape)[inside]
    sources, targets = (pixels, planes) if to_tiles else (planes, pixels)
    counts = np.bincount(targets, minlength=_PLANES * len(image) if to_tiles else images * math.prod(extent))
    order = np.argsort(targets, kind="stable")
    columns = sources[order].astype(np.int32), np.append(0, counts.cumsum()).astype(np.int32), weights[order]
    with torch.inference_mode(False):
        return _Sums(*map(torch.from_numpy, columns))


def unsuitable(geometry: Geometry, shape: tuple[int, ...], channels: int, dtype: torch.dtype) -> str | None:
    """Return why a convolution from ``shape`` to ``channels`` cannot gain from being done this way, or None."""
    if dtype != torch.float32 or not geometry.is_plain or geometry.groups > 1 or geometry.kernel[-2:] != (3, 3):
        return "it is for dense 3x3 stride-1 convolutions in float32"
    if any(pad >= taps for pad, taps in zip(geometry.padding, geometry.kernel, strict=True)):
        return "the padding is wider than the kernel"
    if min(shape[1], channels) < 24:
        return "with so few channels the transforms cost more than they save"
    tiles = math.prod(shape[2:]) / _STEP**2
    return None if tiles * shape[0] >= 8 and tiles <= _MOST_TILES else "the image is too small or too large"


def _transform(weight: torch.Tensor) -> torch.Tensor:
    """Return a weight as one matrix for each depth and plane: (depth, plane, input channel, output channel)."""
    outputs, inputs = weight.shape[:2]
    if weight.dim() == 4 and not weight.is_contiguous() and weight.transpose(0, 1).is_contiguous():
        return _transform(weight.transpose(0, 1)).transpose(2, 3)
    planes = [torch.from_numpy(_KERNEL) @ taps.t() for taps in weight.reshape(outputs * inputs, -1, 9).unbind(1)]
    return (torch.stack(planes) if planes[1:] else planes[0]).view(-1, _PLANES, outputs, inputs).transpose(2, 3)


def transform(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return a weight's planes, and the size of its numbers for each input channel.

    Returns None for a weight with zeros, because an output then reads less than its window. Likewise for whole
    numbers, whose results may be compared for equality.
    """
    if weight.numel() - int(weight.count_nonzero()) > _CHANCE_ZEROS * weight.numel() or not weight[0].frac().any():
        return None
    return _transform(weight), weight.abs().sum(0).flatten(1).sum(1)


class Tiling:
    """A convolution for one size of image, and for one batch size and its multiples.

    Any other size needs tables of its own, which take longer to make than several calls save.

    Args:
        geometry: A convolution for which ``unsuitable`` returns None.
        shape: The shape of its input.
        channels: The number of channels that it returns.
    """

    def __init__(self, geometry: Geometry, shape: tuple[int, ...], channels: int) -> None:
        self.geometry, self.shape, self.channels = geometry, tuple(shape[1:]), channels
        self._batch = shape[0]
        self.output_extent = geometry.output_extent(shape[2:])
        self._tiles = tuple(-(-size // _STEP) for size in self.output_extent[-2:])
        self._count = math.prod(self._tiles)
        self._depths = (shape[2], self.output_extent[0]) if geometry.rank == 3 else (1, 1)
        one_image = _PLANES * self._count * (shape[1] + channels) * 4
        images_in_flight = 1 if geometry.rank == 3 else max(1, _GROUP_BYTES // one_image)
        self._group_count = -(-self._batch // images_in_flight)
        self._tables: dict[tuple, _Sums] = {}

    def _table(self, *key: Any) -> _Sums:
        found = self._tables.get(key) or _shared.get(key)
        if found is None:
            found = _shared[key] = _sums(*key)
        self._tables[key] = found
        return found

    def _fits(self, x: torch.Tensor) -> bool:
        """Return whether the tables serve this input."""
        return x.shape[1:] == self.shape and len(x) > 0 and len(x) % self._batch == 0

    def _groups(self, images: torch.Tensor) -> list[torch.Tensor]:
        """Return the images in groups whose tiles fit the cache. There are at most two sizes of group."""
        if len(images) == self._batch and self._group_count == 1:
            return [images]
        return [group for batch in images.split(self._batch) for group in batch.chunk(self._group_count)]

    def _swamps(self, x: torch.Tensor, gains: torch.Tensor) -> bool:
        """Return whether some window holds far smaller numbers than another of its tile does."""
        rank, geometry = self.geometry.rank, self.geometry
        sizes = torch.mv(as_rows(x).abs(), gains).view(len(x), 1, *x.shape[2:])
        windows = F.pad(sizes, [side for pad in reversed(geometry.padding) for side in (pad, pad)])
        for axis, taps in enumerate(geometry.kernel, 2):
            windows = windows.unfold(axis, taps, 1).sum(-1)
        windows = windows.flatten(0, rank - 1)
        largest, least = (sign * F.max_pool2d(sign * windows, _STEP, ceil_mode=True) for sign in (1, -1))
        return not bool((largest <= _WIDEST_RANGE * least).all())

    def _taps(self) -> Iterator[tuple[int, slice, slice]]:
        """Yield each depth of the kernel, with the input tiles that it reads and the output tiles that it adds to."""
        if self.geometry.rank == 2:
            yield 0, slice(None), slice(None)
            return
        for tap in range(self.geometry.kernel[0]):
            shift = tap - self.geometry.padding[0]
            first, end = max(0, -shift), min(self._depths[1], self._depths[0] - shift)
            if first < end:
                count = self._count
                yield tap, slice((first + shift) * count, (end + shift) * count), slice(first * count, end * count)

    def convolve(
        self, x: torch.Tensor, transformed: torch.Tensor, gains: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor | None:
        """Return the convolution of an input with what ``transform`` returned, or None if the input does not suit."""
        if not self._fits(x) or self._swamps(x, gains):
            return None
        parts = []
        for group in self._groups(x):
            sums = self._table(len(group) * self._depths[0], self.shape[-2:], self._tiles, self.geometry.padding[-2:])
            tiles = sums(as_rows(group).contiguous()).view(_PLANES, -1, x.shape[1])
            if self.geometry.rank == 2:
                products = torch.bmm(tiles, transformed[0])
            else:
                products = tiles.new_zeros(_PLANES, self._depths[1] * self._count, self.channels)
                for tap, source, target in self._taps():
                    products[:, target].add_(torch.bmm(tiles[:, source], transformed[tap]))
            if bias is not None:
                products[_BIAS_PLANE].add_(bias)
            sums = self._table(len(group) * self._depths[1], self.output_extent[-2:], self._tiles, None)
            parts.append(sums(products.view(-1, self.channels)))
        rows = parts[0] if len(parts) == 1 else torch.cat(parts)
        if not has_finite_norm(rows):  # the transforms can overflow
            return None
        return rows.view(len(x), *self.output_extent, self.channels).movedim(-1, 1)
