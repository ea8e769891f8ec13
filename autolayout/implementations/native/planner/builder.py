"""Collect the kernel calls of one native executable, for inputs of known shapes."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from autolayout.implementations.native import abi, tensors
from autolayout.implementations.native.planner.values import Buffer, Declined, Input, PlannedTensor, in_3d, new_tensor

Offsets = tuple[list[Any], list[int] | int]  # see ``Builder.gather_by_offsets``


@dataclass(frozen=True)
class WorkSize:
    """How much one call of a kernel is given: so many images, and so many threads to share them."""

    images: int
    threads: int


class KernelCall:
    """One call of a kernel.

    Attributes:
        buffers: Its result, then its up to three operands; None for one that is left out.
        arguments: The kernel's name and its arguments, or a function that returns those once the executable's
            memory is laid out and the WorkSize is known.
        shared: Whether it should get many images at once, because reading its weights for each would cost too much.
    """

    __slots__ = ("arguments", "buffers", "shared")

    def __init__(
        self,
        buffers: tuple[Buffer | None, ...],
        arguments: tuple[str, abi.Struct] | Callable[[WorkSize], tuple[str, abi.Struct]],
        shared: bool = False,
    ) -> None:
        self.buffers, self.arguments, self.shared = buffers, arguments, shared


def elementwise(
    out: Buffer,
    x: Buffer,
    factor: Buffer | None = None,
    term: Buffer | None = None,
    activation: abi.Struct = abi.NO_ACTIVATION,
    slopes: bool = False,
) -> KernelCall:
    """Return the call for ``out = activation(x * factor + term)``. An operand of one pixel is repeated."""
    arguments = abi.Elementwise(pixels=out.pixels, channels=out.channels, slopes=slopes, activation=activation)
    return KernelCall((out, x, factor, term), ("al_elementwise", arguments))


class Builder:
    """The calls of an executable so far. A ``cat`` is listed as its Buffer, since it may turn out to need none.

    Args:
        careful: Use no kernel that is right for finite numbers only.
        converts: Whether the executable may convert its own inputs to channels_last.
    """

    def __init__(self, careful: bool = False, converts: bool = True) -> None:
        self.careful, self.converts = careful, converts
        self.calls: list[KernelCall | Buffer] = []
        self.batch: int | None = None
        self.scratch = 0  # floats for each thread
        self.kept: list[Any] = []  # the tables and vectors that calls point at
        self.layer = 0  # among those that have weights, the position of the one that is being planned
        self._opened: dict[tuple[int, bool], PlannedTensor] = {}

    def table(self, numbers: Any) -> int:
        """Return the address of a table of these 64-bit integers, which lives as long as the executable."""
        table = np.ascontiguousarray(numbers, np.int64)
        self.kept.append(table)
        return table.ctypes.data

    def constant(self, vector: torch.Tensor) -> Buffer:
        """Return a vector of weights as an operand that is the same for every pixel."""
        return Buffer(1, len(vector), (abi.ABSOLUTE, self.address(vector), 0, 0))

    def live_record(self) -> Buffer:
        """Return, as an operand, this layer's ``abi.LiveWeights`` in the table that each call is given."""
        return Buffer(1, 1, (abi.LIVE_WEIGHTS, self.layer * ctypes.sizeof(abi.LiveWeights), 0, 0))

    def address(self, vector: torch.Tensor) -> int:
        """Return the address of a vector of weights, and keep it alive as long as the executable."""
        self.kept.append(vector)
        return tensors.address(vector) or 0

    def operand(self, x: object, last: bool = False) -> PlannedTensor:
        """Return a tensor as a PlannedTensor whose channels are its last axis, or else its second.

        Raises:
            Declined: If it is no float32 batch like the executable's others, or its channels are on the other axis.
        """
        if isinstance(x, PlannedTensor):
            if x.last == last or len(x.shape) == 2:
                return x if x.last == last else PlannedTensor(x.buffer, x.shape, last)
            raise Declined("its channels are on another axis")
        if not isinstance(x, Input) or len(x.shape) < 2 or 0 in x.shape or self.batch not in (None, x.shape[0]):
            raise Declined("it is not a batch of float32 tensors like the others")
        if (x.index, last) not in self._opened:
            self._opened[x.index, last] = self._open(x, last)
            self.batch = x.shape[0]
        return self._opened[x.index, last]

    def _open(self, x: Input, last: bool) -> PlannedTensor:
        axis = len(x.shape) - 1 if last else 1
        extent = tuple(size for dim, size in enumerate(x.shape) if dim not in (0, axis))
        pixel_stride = tensors.pixel_stride(x.shape, x.strides, axis, 1)
        if pixel_stride is not None:
            place = (abi.FIRST_TENSOR + x.index, 0, x.strides[0], pixel_stride)
            return PlannedTensor(Buffer(math.prod(extent), x.shape[axis], place), x.shape, last)
        if not self.converts:
            raise Declined("it would have to be converted")
        result = new_tensor(x.shape[0], x.shape[axis], extent, last)
        self._gather_input(result, x, [range(size) for size in extent], 0.0)
        result.buffer.source = None if last else x
        return result

    def gather(self, out: PlannedTensor, x: PlannedTensor, positions: list[Any], fill: float = 0.0) -> None:
        """Fill ``out`` with pixels of ``x``. ``positions`` lists their sources along each axis; -1 is ``fill``."""
        if x.buffer.source is not None and x.shape == x.buffer.source.shape and not x.last:
            self._gather_input(out, x.buffer.source, positions, fill)  # and convert it in the same pass
            return
        steps = [math.prod(x.extent[dim + 1 :]) for dim in range(len(positions))]

        def offsets(pixel_stride: int) -> Offsets:
            return [_scaled(own, step * pixel_stride) for own, step in zip(positions, steps, strict=True)], 1

        self.gather_by_offsets(out, x.buffer, offsets, fill)

    def _gather_input(self, out: PlannedTensor, x: Input, positions: list[Any], fill: float) -> None:
        axis = len(x.shape) - 1 if out.last else 1
        strides = [stride for dim, stride in enumerate(x.strides) if dim not in (0, axis)]
        by_axis = [_scaled(own, stride) for own, stride in zip(positions, strides, strict=True)]
        by_channel = x.strides[axis] or [0] * x.shape[axis]
        whole = Buffer(1, x.shape[axis], (abi.FIRST_TENSOR + x.index, 0, x.strides[0], 0))
        self.gather_by_offsets(out, whole, lambda pixel_stride: (by_axis, by_channel), fill)

    def gather_by_offsets(
        self, out: PlannedTensor, x: Buffer, offsets: Callable[[int], Offsets], fill: float = 0.0
    ) -> None:
        """Add a call of csrc/inference/gather.c.

        Args:
            out: The result.
            x: What is read.
            offsets: Takes the pixel stride of ``x``. Returns the offsets along each axis, and those of the channels
                or the step between them.
            fill: The value wherever an offset is negative.
        """
        extent = in_3d(out.extent)

        def arguments(work: WorkSize) -> tuple[str, abi.Struct]:
            place = x.root()[0].place
            assert place is not None
            by_axis, by_channel = offsets(place[3])
            step, listed = (by_channel, []) if isinstance(by_channel, int) else (0, [by_channel])
            table = self.table(np.concatenate([[0]] * (3 - len(by_axis)) + by_axis + listed))
            return "al_gather", abi.Gather(
                out=extent, channels=out.buffer.channels, channel_step=step, offsets=table, fill=fill
            )

        self.calls.append(KernelCall((out.buffer, x), arguments))


def _scaled(positions: range | np.ndarray, step: int) -> np.ndarray:
    """Return positions along an axis as offsets. A negative one stays negative."""
    if isinstance(positions, range):
        return np.arange(positions.start, positions.stop, positions.step) * step
    return np.where(positions < 0, -1, positions * step)
