"""What stands in for a tensor while a native executable is being planned: a shape, and where its numbers will lie."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

Place = tuple[int, int, int, int]  # the fields of abi.Place
# How far apart pixels and images lie is decided last. Until then, strides and offsets count in these units.
PIXEL, IMAGE = 1 << 40, 1 << 80


class Declined(Exception):
    """No native kernel takes these arguments. torch's own operators then run, and raise if torch refuses them too."""


class Buffer:
    """The memory for a batch of images, with the channels of each pixel side by side.

    Attributes:
        parent: The wider buffer that this one is a slice of, or None.
        offset: Where in the parent that slice starts: so many times ``PIXEL``, plus a channel.
        place: Where it lies. None until the executable's memory is laid out, unless it is an input or a weight.
        parts: For the result of a ``cat``, the buffers that were joined.
        source: For an input that had to be converted, that input.
        planes: If its images can be computed faster than converted as one plane for each channel: their shape, their
            axes in this buffer, and a function that takes the Builder and plans that.
        resized: For the result of a resize, its input, and a function that takes the Builder and another tensor of
            that extent, and plans the same resize of it.
    """

    __slots__ = ("channels", "offset", "parent", "parts", "pixels", "place", "planes", "resized", "source")

    def __init__(self, pixels: int, channels: int, place: Place | None = None) -> None:
        self.pixels, self.channels, self.place = pixels, channels, place
        self.parent: Buffer | None = None
        self.offset = 0
        self.parts: list[Buffer] | None = None
        self.source: Input | None = None
        self.planes: tuple[torch.Size, Any, Callable[[Any], Any]] | None = None
        self.resized: tuple[PlannedTensor, Callable[[Any, PlannedTensor], PlannedTensor]] | None = None

    def slice(self, start: int, channels: int, pixels: int | None = None) -> Buffer:
        """Return some of the channels, and by default all of the pixels, from an offset on. Nothing is copied."""
        part = Buffer(pixels or self.pixels, channels)
        part.parent, part.offset = self, start
        return part

    def root(self) -> tuple[Buffer, int]:
        """Return the buffer that owns this one's memory, and the offset into it at which this one starts."""
        buffer, offset = self, 0
        while buffer.parent is not None:
            buffer, offset = buffer.parent, offset + buffer.offset
        return buffer, offset

    def floats(self, distance: int) -> int:
        """Return a stride or an offset within one image in floats. The executable's memory must be laid out."""
        place = self.root()[0].place
        assert place is not None
        return distance // PIXEL * place[3] + distance % PIXEL


class Shaped:
    """Answers the questions about sizes that a graph may ask of a tensor."""

    __slots__ = ("shape",)
    shape: torch.Size

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return self.shape.numel()

    def __len__(self) -> int:
        return self.shape[0]


class Input(Shaped):
    """A tensor that the executable is called with, or a view of one. ``index`` says which.

    The kernels read a float32 copy with the same strides, if its ``dtype`` is another.
    """

    __slots__ = ("dtype", "index", "offset", "strides")

    def __init__(
        self,
        index: int,
        shape: torch.Size,
        strides: tuple[int, ...],
        offset: int = 0,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.index, self.shape, self.strides, self.offset, self.dtype = index, shape, strides, offset, dtype


class PlannedTensor(Shaped):
    """A batch of images that is a whole Buffer, as the convolutions and most other kernels take it.

    Attributes:
        buffer: Its memory.
        last: Whether its channels are its last axis, as in a sequence of tokens, rather than its second.
    """

    __slots__ = ("buffer", "last")

    def __init__(self, buffer: Buffer, shape: tuple[int, ...], last: bool = False) -> None:
        self.buffer, self.shape, self.last = buffer, torch.Size(shape), last

    @property
    def extent(self) -> tuple[int, ...]:
        """The sizes of the axes other than the batch and the channels."""
        return tuple(self.shape[1:-1] if self.last else self.shape[2:])


def new_tensor(batch: int, channels: int, extent: tuple[int, ...], last: bool = False) -> PlannedTensor:
    """Return a value with memory of its own.

    Raises:
        Declined: If it would be empty.
    """
    if min((batch, channels, *extent)) < 1:
        raise Declined("the result is empty")
    shape = (batch, *extent, channels) if last else (batch, channels, *extent)
    return PlannedTensor(Buffer(math.prod(extent), channels), shape, last)


def in_3d(sizes: tuple[int, ...], fill: int = 1) -> tuple[int, ...]:
    """Return per-axis numbers for the depth, height and width, which is how every kernel counts."""
    if len(sizes) > 3:
        raise Declined("it has more than three spatial axes")
    return (fill,) * (3 - len(sizes)) + tuple(sizes)


def divide_up(count: int, size: int) -> int:
    """Return how many pieces of this size cover ``count``."""
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    """Return the least multiple of a number that is not below ``count``."""
    return -(-count // multiple) * multiple
