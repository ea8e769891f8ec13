"""Where the numbers of any view of a Buffer lie, and the arithmetic on such views.

An axis is a list of dimensions, each a size and a stride, with the outermost first. So a reshape that torch would have
to copy for, such as a window partition, is still a view here. Strides count in the units ``IMAGE``, ``PIXEL`` and 1.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from autolayout.core.layout import Order, channels_last, dense_strides
from autolayout.implementations.native.planner.values import IMAGE, PIXEL, Buffer, Declined, PlannedTensor, Shaped

Dim = tuple[int, int]  # a size above one, and a stride
Axis = tuple[Dim, ...]
_OUTERMOST = IMAGE - 1


@dataclass(frozen=True, eq=False)
class Strided:
    """The numbers of a tensor.

    Attributes:
        buffer: Their memory.
        axes: For each of the tensor's axes, its dimensions.
        start: The offset of the first number.
        is_external: Whether it is an input or a constant with plain strides, none of which says which image it is.
    """

    buffer: Buffer
    axes: tuple[Axis, ...]
    start: int = 0
    is_external: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([math.prod([size for size, _ in axis]) for axis in self.axes])

    @property
    def dims(self) -> list[Dim]:
        """The dimensions of all axes, in order."""
        return [dim for axis in self.axes for dim in axis]

    def with_axes(self, axes: Iterable[Axis]) -> Strided:
        """Return another view of the same memory, from the same first number."""
        return Strided(self.buffer, tuple(axes), self.start, self.is_external)

    def transposed(self) -> Strided:
        """Return it with the last two axes swapped."""
        return self.with_axes((*self.axes[:-2], self.axes[-1], self.axes[-2]))


class Computed(Shaped):
    """A value of a region: its numbers, and the tensor that torch would have made, in case it leaves the executable.

    Attributes:
        numbers: Where its numbers really lie.
        strides, offset, dtype: Those of torch's tensor.
        base: The dense value that torch's tensor would be a view of, or None if it is one itself.
        scores: If it is the scores or the weights of an attention layer, the ``scores.Scores`` that say so.
    """

    __slots__ = ("base", "dtype", "numbers", "offset", "scores", "strides")

    def __init__(self, numbers: Strided, order: Order | None = None, scores: Any = None) -> None:
        self.numbers, self.shape, self.scores = numbers, torch.Size(numbers.shape), scores
        self.strides = dense_strides(self.shape, _memory_order(numbers) if order is None else order)
        self.offset, self.dtype = 0, torch.float32
        self.base: Computed | None = None

    def dense(self) -> Computed:
        """Return the dense value that it is, or is a view of."""
        return self if self.base is None else self.base


def _memory_order(x: Strided) -> Order:
    """Return the axes from the outermost in memory to the innermost. One of size 1 stays after the one before it."""
    keys = [2 * IMAGE]
    for axis in x.axes:
        keys.append(max([stride for _, stride in axis], default=keys[-1]))
    return tuple(sorted(range(len(x.axes)), key=lambda axis: -keys[axis + 1]))


def axes_of(shape: Sequence[int], strides: Sequence[int]) -> tuple[Axis, ...]:
    """Return the axes of a tensor that has one stride for each."""
    return tuple([((size, stride),) if size > 1 else () for size, stride in zip(shape, strides, strict=True)])


def numbers_of(x: PlannedTensor) -> Strided:
    """Return a batch of images as a view."""
    steps = [PIXEL * math.prod(x.extent[axis + 1 :]) for axis in range(len(x.extent))]
    return Strided(x.buffer, axes_of(x.shape, (IMAGE, *steps, 1) if x.last else (IMAGE, 1, *steps)))


def as_value(x: PlannedTensor) -> Computed:
    """Return a batch of images as a value of the region, whose tensor would lie as its Buffer does."""
    return Computed(numbers_of(x), tuple(range(x.dim())) if x.last else channels_last(x.dim()))


def merged(dims: Iterable[Dim]) -> Axis:
    """Return the same positions in as few dimensions as possible."""
    result: list[Dim] = []
    for size, stride in dims:
        if result and result[-1][1] == size * stride:
            size *= result.pop()[0]
        result.append((size, stride))
    return tuple(result)


def merged_together(dims: Iterable[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Do the same for dimensions that are each a size and then the strides of several tensors."""
    result: list[tuple[int, ...]] = []
    for size, *strides in dims:
        if result and all(outer == size * inner for outer, inner in zip(result[-1][1:], strides, strict=True)):
            size *= result.pop()[0]
        result.append((size, *strides))
    return result


def viewed(x: Strided, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Strided | None:
    """Return ``x.contiguous().as_strided(shape, strides, offset)`` without a copy, or None if it needs one."""
    dims = merged(x.dims)
    spans = [math.prod([size for size, _ in dims[index + 1 :]]) for index in range(len(dims))]
    reach = [offset // span % size for span, (size, _) in zip(spans, dims, strict=True)]
    start, axes = x.start + sum([at * stride for at, (_, stride) in zip(reach, dims, strict=True)]), []
    for size, step in zip(shape, strides, strict=True):
        axis: list[Dim] = []
        while size > 1 and step:
            index = next(index for index, span in enumerate(spans) if span <= step)
            (length, stride), (multiple, rest) = dims[index], divmod(step, spans[index])
            taken = size if (size - 1) * multiple < length else length // multiple
            if rest or size % taken or (taken < size and length % multiple):
                return None
            reach[index] += (taken - 1) * multiple
            axis.insert(0, (taken, multiple * stride))
            size, step = size // taken, step * taken
        axes.append(tuple(axis) if size == 1 else ((size, 0),))
    if any(at >= size for at, (size, _) in zip(reach, dims, strict=True)):
        return None
    return Strided(x.buffer, tuple(axes), start, x.is_external)


def reshaped(x: Strided, shape: Sequence[int]) -> Strided | None:
    """Return ``x.reshape(shape)`` without a copy, or None if it needs one."""
    return viewed(x, shape, dense_strides(tuple(shape), tuple(range(len(shape)))))


def narrowed(x: Strided, axis: int, start: int, length: int) -> Strided | None:
    """Return ``x.narrow(axis, start, length)`` without a copy, or None if it needs one."""
    part = viewed(x.with_axes([x.axes[axis]]), (length,), (1,), start)
    return part and replace(part, axes=(*x.axes[:axis], *part.axes, *x.axes[axis + 1 :]))


def broadcast(x: Strided, shape: Sequence[int]) -> Strided:
    """Return ``x.expand(shape)``. Raises Declined if torch would refuse."""
    extra = len(shape) - len(x.axes)
    if extra < 0 or any(own not in (1, size) for own, size in zip(x.shape, shape[extra:], strict=True)):
        raise Declined("the shapes do not broadcast")
    axes = zip(((),) * extra + x.axes, shape, strict=True)
    return x.with_axes([axis or (((size, 0),) if size > 1 else ()) for axis, size in axes])


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    """Return the shape that some shapes broadcast to. Raises Declined if there is none."""
    try:
        return shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)  # type: ignore[return-value]
    except ValueError:
        raise Declined("the shapes do not broadcast") from None


def template(x: Strided) -> list[Axis]:
    """Return axes for ``allocate`` that give a result the memory order of ``x``."""
    if not x.is_external:
        return list(x.axes)
    least = min([stride for _, stride in x.dims if 0 < stride < IMAGE], default=1)
    return [tuple([(n, 1 if s == least else s if s == IMAGE else s * PIXEL) for n, s in axis]) for axis in x.axes]


def as_one(axis: Axis) -> Axis:
    """Return an axis for ``allocate`` in which all dimensions are one, as far as the images' dimension allows."""
    for index, dim in enumerate(axis):
        if dim[1] >= IMAGE:
            return *as_one(axis[:index]), dim, *as_one(axis[index + 1 :])
    return axis and ((math.prod([size for size, _ in axis]), min([stride or _OUTERMOST for _, stride in axis])),)


def allocate(axes: Sequence[Axis]) -> Strided:
    """Return a view of new memory. The given strides only sort the dimensions, as images, pixels or channels."""
    strides, channels, pixels = {}, 1, 1
    places = [
        (stride or _OUTERMOST, -a, -d, size) for a, axis in enumerate(axes) for d, (size, stride) in enumerate(axis)
    ]
    for stride, a, d, size in sorted(places):
        if stride >= IMAGE:
            strides[-a, -d] = IMAGE
        elif stride >= PIXEL:
            strides[-a, -d], pixels = pixels * PIXEL, pixels * size
        else:
            strides[-a, -d], channels = channels, channels * size
    found = [tuple([(size, strides[a, d]) for d, (size, _) in enumerate(axis)]) for a, axis in enumerate(axes)]
    return Strided(Buffer(pixels, channels), tuple(found))


def as_rows(x: Strided, pixel_dims: Iterable[Dim], channel_dims: Iterable[Dim]) -> Buffer | None:
    """Return the Buffer whose pixels and channels are these dimensions of ``x``, or None if they lie otherwise."""
    pixels, channels = merged(pixel_dims), merged(channel_dims)
    if [stride for _, stride in pixels] not in ([], [PIXEL]) or [stride for _, stride in channels] not in ([], [1]):
        return None
    counts = pixels[0][0] if pixels else 1, channels[0][0] if channels else 1
    if not x.start and counts == (x.buffer.pixels, x.buffer.channels):
        return x.buffer
    return x.buffer.slice(x.start, counts[1], counts[0])


def offsets_of(buffer: Buffer, dims: Iterable[Dim], start: int = 0) -> np.ndarray:
    """Return the offset of each position in some dimensions, in floats. The executable's memory must be laid out."""
    offsets = np.array([buffer.floats(start)], np.int64)
    for size, stride in dims:
        offsets = (offsets[:, None] + np.arange(size) * buffer.floats(stride)).ravel()
    return offsets
