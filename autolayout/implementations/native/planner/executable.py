"""A list of kernel calls, packed for csrc/inference/executable.c, and the memory that it runs in."""

from __future__ import annotations

import array
import ctypes
import weakref
from collections.abc import Sequence

import torch

from autolayout import private
from autolayout.implementations.native import abi, library, recorder, tensors
from autolayout.implementations.native.planner import bands, broadcasting, elementwise, memory, strided
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.calls import KernelCall, WorkSize
from autolayout.implementations.native.planner.strided import Computed
from autolayout.implementations.native.planner.values import IMAGE, PIXEL, Buffer, Place, divide_up, round_up
from autolayout.implementations.native.recorder import Launch

_WAVE_FLOATS = 8 << 20  # images in flight share 32 MiB of arena, so that a large batch still works in the cache
_KEPT_FLOATS = 64 << 20  # a larger arena than 256 MiB is freed after its call
_BALANCED = 0.9  # the share of the threads' time that must be busy when each takes whole images


class _Arenas(list):
    """Arenas that no call is using. Fresh memory would cost a page fault for every 4 KiB, on every call."""

    __slots__ = ("__weakref__",)

    def take(self, floats: int) -> torch.Tensor:
        """Return an arena with at least so many floats."""
        try:
            arena = self.pop()
        except IndexError:
            arena = None
        if arena is None or arena.numel() < floats:
            arena = private.empty_strided_cpu((floats,), (1,), torch.float32)
        return arena

    def give_back(self, arena: torch.Tensor) -> None:
        if arena.numel() <= _KEPT_FLOATS:
            self.append(arena)


_arenas: weakref.WeakValueDictionary[None, _Arenas] = weakref.WeakValueDictionary()


def shared_arenas() -> _Arenas:
    """Return the process's pool of arenas. It is freed when nothing refers to it any more."""
    return _arenas.setdefault(None, _Arenas())


def _place_of(buffer: Buffer | None) -> Place | tuple[()]:
    if buffer is None:
        return ()  # all zeros, which is a null pointer
    root, start = buffer.root()
    assert root.place is not None
    base, offset, image_stride, pixel_stride = root.place
    return base, offset + 4 * root.floats(start), image_stride, pixel_stride if buffer.pixels > 1 else 0


def _is_laid_out(value: Computed, batch: int) -> bool:
    """Return whether a dense value's Buffer could be its tensor, because it holds just those numbers in that order."""
    buffer, floats = value.numbers.buffer, value.numbers.buffer.pixels * value.numbers.buffer.channels
    if buffer.parent is not None or buffer.place is not None or value.numel() != batch * floats:
        return False

    def dense(axis: strided.Axis) -> strided.Axis:
        return strided.merged(
            [(n, s // IMAGE * floats + s % IMAGE // PIXEL * buffer.channels + s % PIXEL) for n, s in axis]
        )

    return tuple(map(dense, value.numbers.axes)) == strided.axes_of(value.shape, value.strides)


def _place_output(builder: Builder, value: Computed, base: int) -> Buffer:
    """Make a dense value one of the executable's tensors, with a copy if its numbers lie otherwise."""
    buffer = value.numbers.buffer
    if buffer.planes is not None and not _is_laid_out(value, builder.batch or 1):
        shape, axes, make = buffer.planes
        if (value.shape, value.numbers.axes, value.strides[-1]) == (shape, axes, 1):
            planes = Computed(make(builder))
            planes.strides, value, buffer = value.strides, planes, planes.numbers.buffer
    if _is_laid_out(value, builder.batch or 1):
        buffer.place = (base, 0, buffer.pixels * buffer.channels, buffer.channels)
        return buffer
    out = strided.Strided(Buffer(1, 1, (base, 0, 0, 0)), strided.axes_of(value.shape, value.strides), is_external=True)
    broadcasting.copy(builder, out, value.numbers)
    return builder.calls[-1].buffers[0]  # type: ignore[union-attr,return-value]


def _pack_step(builder: Builder, call: KernelCall, shared: bool, work: WorkSize) -> bytes:
    name, arguments = call.resolved(builder, work)
    size = ctypes.sizeof(abi.PackedCall) + ctypes.sizeof(arguments)
    step = abi.PackedCall(library.function_address(name), shared, size, tuple(map(_place_of, call.buffers)))
    return bytes(step) + bytes(arguments)


class Executable:
    """What a Builder collected, ready to run on tensors with the shapes and strides that it was planned for.

    It holds the addresses of weights, but not the weights: the caller keeps those alive while it runs.

    Args:
        builder: The calls.
        inputs: How many tensors it is called with.
        outputs: The values that it returns, each as a new tensor or a view of one.
        threads: How many threads it may use.
    """

    def __init__(self, builder: Builder, inputs: int, outputs: Sequence[Computed], threads: int) -> None:
        bases = list(dict.fromkeys(map(Computed.dense, outputs)))
        self._allocations = [(tuple(base.shape), tuple(base.strides), base.dtype) for base in bases]
        self._views = [
            (bases.index(value.dense()), None if value.base is None else (value.shape, value.strides, value.offset))
            for value in outputs
        ]
        self._rounds = any(base.dtype != torch.float32 for base in bases)
        self._is_direct = list(outputs) == bases
        buffers = [_place_output(builder, base, at) for at, base in enumerate(bases, abi.FIRST_TENSOR + inputs)]
        fused = elementwise.fuse(memory.needed(builder.calls, buffers), buffers)
        calls = memory.without_cats(bands.fuse(builder, fused, buffers, threads))
        places = [buffer.root()[0].place for call in calls for buffer in call.buffers if buffer is not None]
        read = {place[0] - abi.FIRST_TENSOR for place in places if place is not None}
        self._is_read = [index in read for index in range(inputs)]
        slot, batch = memory.lay_out_arena(calls), builder.batch or 0
        wave = min(batch, max(1, _WAVE_FLOATS // max(slot * threads, 1)) * threads)
        by_image = batch >= _BALANCED * round_up(batch, threads)
        if not by_image:  # even waves, which need not be multiples of the threads
            waves = divide_up(batch, max(1, _WAVE_FLOATS // max(slot, 1)))
            wave = divide_up(batch, waves)
        work_sizes = WorkSize(1, 1), WorkSize(wave, threads)
        shares = [not by_image or (call.shared and batch > 1) for call in calls]
        steps = b"".join(
            [_pack_step(builder, one, shared, work_sizes[shared]) for one, shared in zip(calls, shares, strict=True)]
        )
        scratch_offset = slot * (wave if any(shares) else min(threads, batch))
        scratch = round_up(builder.scratch, memory.LINE)
        header = abi.Header(
            images=batch,
            wave=wave,
            threads=threads,
            scratch_offset=scratch_offset,
            scratch_size=scratch,
            bytes=len(steps),
        )
        self._code = bytes(header) + steps
        self._floats = scratch_offset + threads * scratch
        self._tables, self._arenas = builder.kept, shared_arenas()
        self.nbytes = len(self._code) + sum(table.nbytes for table in builder.kept)
        builder.calls.clear()  # they refer to the builder, and that cycle would delay freeing tables and weights

    def as_launch(self, arena_start: int = 0) -> tuple[Launch, tuple]:
        """Return it as a Launch, and the shape and strides of its one output. It must be right for any numbers.

        The launch's bases are the inputs and then the output. It uses the arena from ``arena_start`` floats on.
        """
        ((shape, strides, _),), count = self._allocations, len(self._is_read) + 1
        assert self._is_direct
        words = array.array("Q", [abi.FIRST_TENSOR + count, *[0] * (abi.FIRST_TENSOR + count)])
        words.frombytes(self._code)
        pointers = [(1 + abi.FIRST_TENSOR + base, base, 0) for base in range(count)]
        pointers.append((1 + abi.ARENA, recorder.ARENA, 4 * arena_start))
        return Launch("al_run_launch", words, pointers, self._tables, arena_start + self._floats), (shape, strides)

    def __call__(self, inputs: Sequence[torch.Tensor], live_records: int = 0) -> list[torch.Tensor] | None:
        """Return the outputs, or None if a kernel that is right for finite numbers only met another.

        ``live_records`` is the address of the table that ``Builder.live_record`` refers to.
        """
        read = [tensors.in_float32(x) if is_read else None for x, is_read in zip(inputs, self._is_read, strict=True)]
        return self.run([tensors.address(tensor) or 0 for tensor in read], live_records)

    def run(self, addresses: list[int], live_records: int = 0) -> list[torch.Tensor] | None:
        """Do the same, given the addresses of float32 inputs that the caller has checked."""
        made = [private.empty_strided_cpu(shape, strides, torch.float32) for shape, strides, _ in self._allocations]
        arena = self._arenas.take(self._floats)
        # In the order of abi.ABSOLUTE, ARENA, LIVE_WEIGHTS and FIRST_TENSOR.
        bases = array.array("Q", [0, arena.data_ptr(), live_records, *addresses, *map(torch.Tensor.data_ptr, made)])
        not_finite = library.function("al_run", ctypes.c_int64)(self._code, bases.buffer_info()[0])
        self._arenas.give_back(arena)
        if not_finite:
            return None
        if self._rounds:
            made = [tensor.to(dtype) for tensor, (_, _, dtype) in zip(made, self._allocations, strict=True)]
        if self._is_direct:
            return made
        return [made[index] if view is None else made[index].as_strided(*view).detach() for index, view in self._views]
