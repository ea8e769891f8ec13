"""What stands in for a tensor while a native executable is being planned: a shape, and where its numbers will lie."""

from __future__ import annotations

import math

import torch

from autolayout.core.layout import Order, channels_last, dense_strides

Place = tuple[int, int, int, int]  # the fields of abi.Place


class Declined(Exception):
    """No native kernel takes these arguments. torch's own operators then run, and raise if torch refuses them too."""


class Buffer:
    """The memory for a batch of images, with the channels of each pixel side by side.

    Attributes:
        parent: The wider buffer that this one is a slice of, or None.
        offset: The parent's channel at which that slice starts.
        place: Where it lies. None until the executable's memory is laid out, unless it is an input or a weight.
        parts: For the result of a ``cat``, the buffers that were joined.
        source: For an input that had to be converted, that input.
    """

    __slots__ = ("channels", "offset", "parent", "parts", "pixels", "place", "source")

    def __init__(self, pixels: int, channels: int, place: Place | None = None) -> None:
        self.pixels, self.channels, self.place = pixels, channels, place
        self.parent: Buffer | None = None
        self.offset = 0
        self.parts: list[Buffer] | None = None
        self.source: Input | None = None

    def slice(self, start: int, count: int) -> Buffer:
        """Return ``count`` of the channels, from ``start`` on, without a copy."""
        part = Buffer(self.pixels, count)
        part.parent, part.offset = self, start
        return part

    def root(self) -> tuple[Buffer, int]:
        """Return the buffer that owns this one's memory, and the channel of it at which this one starts."""
        buffer, offset = self, 0
        while buffer.parent is not None:
            buffer, offset = buffer.parent, offset + buffer.offset
        return buffer, offset


class Shaped:
    """Answers the questions about sizes that a graph may ask of a tensor."""

    __slots__ = ("shape",)
    shape: torch.Size

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    def __len__(self) -> int:
        return self.shape[0]


class Input(Shaped):
    """A float32 tensor that the executable is called with, in whatever layout it has. ``index`` says which one."""

    __slots__ = ("index", "strides")

    def __init__(self, index: int, shape: torch.Size, strides: tuple[int, ...]) -> None:
        self.index, self.shape, self.strides = index, shape, strides


class PlannedTensor(Shaped):
    """A tensor inside the executable. Its first axis is the batch.

    Attributes:
        buffer: Its memory.
        last: Whether its channels are its last axis, as in a sequence of tokens, rather than its second.
        order: The order of strides that it must have if it leaves the executable; None if any will do.
    """

    __slots__ = ("buffer", "last", "order")

    def __init__(self, buffer: Buffer, shape: tuple[int, ...], last: bool = False, order: Order | None = None) -> None:
        self.buffer, self.shape, self.last, self.order = buffer, torch.Size(shape), last, order

    @property
    def extent(self) -> tuple[int, ...]:
        """The sizes of the axes other than the batch and the channels."""
        return tuple(self.shape[1:-1] if self.last else self.shape[2:])

    def strides(self) -> tuple[int, ...]:
        """Return the strides of the dense tensor that holds it."""
        rank = len(self.shape)
        natural = tuple(range(rank)) if self.last else channels_last(rank)
        return dense_strides(self.shape, self.order or natural)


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
