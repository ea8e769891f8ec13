"""Collect the kernel calls of one native executable, for inputs of known shapes."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from autolayout.core.layout import dense_strides
from autolayout.implementations.native import abi, tensors
from autolayout.implementations.native.planner import broadcasting, strided
from autolayout.implementations.native.planner.calls import KernelCall, WorkSize
from autolayout.implementations.native.planner.strided import Computed, Strided
from autolayout.implementations.native.planner.values import (
    IMAGE,
    Buffer,
    Declined,
    Input,
    PlannedTensor,
    in_3d,
    new_tensor,
)

Offsets = tuple[list[Any], list[int] | int]  # see ``Builder.gather_by_offsets``
_FEWEST_TO_TRANSPOSE = 6  # channels. Fewer are converted faster one by one than in registers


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
        self._opened: dict[tuple[Input | Computed, bool], PlannedTensor] = {}

    def table(self, numbers: Any) -> int:
        """Return the address of a table of these 64-bit integers, which lives as long as the executable."""
        table = np.ascontiguousarray(numbers, np.int64)
        self.kept.append(table)
        return table.ctypes.data

    def records(self, structs: Sequence[abi.Struct]) -> int:
        """Return the address of an array of these structs, which lives as long as the executable."""
        return self.table(np.frombuffer(b"".join(map(bytes, structs)), np.int64).copy())

    def numbers(self, x: object) -> Strided:
        """Return a value of the region, or a number, as a view. Raises Declined for all else, or if it is empty."""
        if isinstance(x, Computed):
            return x.numbers
        if isinstance(x, (int, float)):
            return self.constant_view(torch.tensor(x, dtype=torch.float64, device="cpu").float(), ())
        if not isinstance(x, Input) or 0 in x.shape:
            raise Declined("it is empty, or not a tensor that the kernels take")
        buffer = Buffer(1, 1, (abi.FIRST_TENSOR + x.index, 4 * x.offset, 0, 0))
        return Strided(buffer, strided.axes_of(x.shape, x.strides), is_external=True)

    def constant_view(self, flat: torch.Tensor, shape: tuple[int, ...]) -> Strided:
        """Return the numbers of a contiguous constant as a view. Raises Declined if it is empty."""
        if 0 in shape:
            raise Declined("it is empty")
        axes = strided.axes_of(shape, dense_strides(shape, tuple(range(len(shape)))))
        return Strided(Buffer(1, 1, (abi.ABSOLUTE, self.address(flat), 0, 0)), axes, is_external=True)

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
        """Return a tensor as a PlannedTensor whose channels are its last axis, or else its second. That may copy it.

        Raises:
            Declined: If it is not a batch like the executable's others.
        """
        if isinstance(x, PlannedTensor):
            x = strided.as_value(x)
        if not isinstance(x, (Input, Computed)) or len(x.shape) < 2 or 0 in x.shape:
            raise Declined("it is empty, or not a tensor that the kernels take")
        if self.batch not in (None, x.shape[0]):
            raise Declined("it is not a batch like the others")
        if (x, last) not in self._opened:
            self._opened[x, last] = self._open(x, last) if isinstance(x, Input) else self._as_images(x.numbers, last)
            self.batch = x.shape[0]
        return self._opened[x, last]

    def rows(self, x: object) -> tuple[Buffer, Strided]:
        """Return a Buffer whose channels are a tensor's last axis, and the tensor as a view of it. That may copy it."""
        if isinstance(x, Input) and len(x.shape) > 1 and self.batch in (None, x.shape[0]):
            return broadcasting.rows_of(self, strided.numbers_of(self.operand(x, last=True)))
        if not (numbers := self.numbers(x)).axes:
            raise Declined("it has no axis")
        return broadcasting.rows_of(self, numbers)

    def _as_images(self, x: Strided, last: bool) -> PlannedTensor:
        broadcasting.check_images(self, x)
        if any(stride < IMAGE for _, stride in x.axes[0]):
            raise Declined("its first axis does not count the images")
        shape, (channels, *others) = x.shape, (x.axes[-1], *x.axes[1:-1]) if last else x.axes[1:]
        buffer = strided.as_rows(x, [dim for axis in others for dim in axis], channels)
        if buffer is not None:
            return PlannedTensor(buffer, shape, last)
        result = new_tensor(shape[0], shape[-1 if last else 1], shape[1:-1] if last else shape[2:], last)
        broadcasting.copy(self, strided.numbers_of(result), x)
        return result

    def _open(self, x: Input, last: bool) -> PlannedTensor:
        axis = len(x.shape) - 1 if last else 1
        extent = tuple(size for dim, size in enumerate(x.shape) if dim not in (0, axis))
        pixel_stride = tensors.pixel_stride(x.shape, x.strides, axis, 1)
        if pixel_stride is not None:
            place = (abi.FIRST_TENSOR + x.index, 4 * x.offset, x.strides[0], pixel_stride)
            return PlannedTensor(Buffer(math.prod(extent), x.shape[axis], place), x.shape, last)
        if not self.converts:
            raise Declined("it would have to be converted")
        result = new_tensor(x.shape[0], x.shape[axis], extent, last)
        if x.shape[axis] < _FEWEST_TO_TRANSPOSE:
            self._gather_input(result, x, [range(size) for size in extent], 0.0)
        else:
            self.batch = x.shape[0]
            broadcasting.copy(self, strided.numbers_of(result), self.numbers(x))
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
        whole = Buffer(1, x.shape[axis], (abi.FIRST_TENSOR + x.index, 4 * x.offset, x.strides[0], 0))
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
