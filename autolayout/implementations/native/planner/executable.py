"""A list of kernel calls, packed for csrc/inference/executable.c, and the memory that it runs in."""

from __future__ import annotations

import array
import ctypes
import weakref
from collections.abc import Sequence

import torch

from autolayout.implementations.native import abi, library, tensors
from autolayout.implementations.native.planner import memory
from autolayout.implementations.native.planner.builder import Builder, KernelCall, WorkSize, elementwise
from autolayout.implementations.native.planner.values import Buffer, Place, PlannedTensor, divide_up, round_up

_WAVE_FLOATS = 8 << 20  # images in flight share 32 MiB of arena, so that a large batch still works in the cache
_KEPT_FLOATS = 64 << 20  # a larger arena than 256 MiB is freed after its call
_BALANCED = 0.9  # the share of the threads' time that must be busy when each takes whole images


class _Arenas(list):
    """Arenas that no call is using. Fresh memory would cost a page fault for every 4 KiB, on every call."""

    __slots__ = ("__weakref__",)


_arenas: weakref.WeakValueDictionary[None, _Arenas] = weakref.WeakValueDictionary()


def shared_arenas() -> list[torch.Tensor]:
    """Return the process's pool of arenas. It is freed when nothing refers to it any more."""
    return _arenas.setdefault(None, _Arenas())


def _place_of(buffer: Buffer | None) -> Place | tuple[()]:
    if buffer is None:
        return ()  # all zeros, which is a null pointer
    root, channel = buffer.root()
    assert root.place is not None
    base, offset, image_stride, pixel_stride = root.place
    return base, offset + 4 * channel, image_stride, pixel_stride if buffer.pixels > 1 else 0


def _pack_step(call: KernelCall, shared: bool, work: WorkSize) -> bytes:
    name, arguments = call.arguments(work) if callable(call.arguments) else call.arguments
    size = ctypes.sizeof(abi.PackedCall) + ctypes.sizeof(arguments)
    step = abi.PackedCall(library.function_address(name), shared, size, *map(_place_of, call.buffers))
    return bytes(step) + bytes(arguments)


class Executable:
    """What a Builder collected, ready to run on tensors with the shapes and strides that it was planned for.

    It holds the addresses of weights, but not the weights: the caller keeps those alive while it runs.

    Args:
        builder: The calls.
        inputs: How many tensors it is called with.
        outputs: The values that it returns, each as a new tensor.
        threads: How many threads it may use.
    """

    def __init__(self, builder: Builder, inputs: int, outputs: Sequence[PlannedTensor], threads: int) -> None:
        buffers = self._place_outputs(builder, abi.FIRST_TENSOR + inputs, outputs)
        calls = memory.without_cats(memory.needed(builder.calls, buffers))
        slot, batch = memory.lay_out_arena(calls), builder.batch or 0
        wave = min(batch, max(1, _WAVE_FLOATS // max(slot * threads, 1)) * threads)
        by_image = batch >= _BALANCED * round_up(batch, threads)
        if not by_image:  # even waves, which need not be multiples of the threads
            waves = divide_up(batch, max(1, _WAVE_FLOATS // max(slot, 1)))
            wave = divide_up(batch, waves)
        work_sizes = WorkSize(1, 1), WorkSize(wave, threads)
        shares = [not by_image or (call.shared and batch > 1) for call in calls]
        steps = b"".join(
            [_pack_step(one, shared, work_sizes[shared]) for one, shared in zip(calls, shares, strict=True)]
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

    def _place_outputs(self, builder: Builder, first_base: int, outputs: Sequence[PlannedTensor]) -> list[Buffer]:
        """Make each output's buffer a tensor of its own, with a copy where it is a slice or an input."""
        self._allocations: list[tuple[torch.Size, tuple[int, ...]]] = []
        self._views: list[tuple[int, torch.Size, tuple[int, ...]]] = []
        index_of: dict[Buffer, int] = {}
        buffers: list[Buffer] = []
        for value in outputs:
            buffer = value.buffer
            if buffer not in index_of:
                if buffer.parent is not None or buffer.place is not None:
                    buffer = Buffer(buffer.pixels, buffer.channels)
                    builder.calls.append(elementwise(buffer, value.buffer))
                buffer.place = (first_base + len(buffers), 0, buffer.pixels * buffer.channels, buffer.channels)
                index_of[value.buffer] = len(buffers)
                buffers.append(buffer)
                self._allocations.append((value.shape, value.strides()))
            self._views.append((index_of[value.buffer], value.shape, value.strides()))
        return buffers

    def __call__(self, inputs: Sequence[torch.Tensor], live_records: int = 0) -> list[torch.Tensor] | None:
        """Return the outputs, or None if a kernel that is right for finite numbers only met another.

        ``live_records`` is the address of the table that ``Builder.live_record`` refers to.
        """
        made = [
            torch.empty_strided(shape, strides, dtype=torch.float32, device="cpu")
            for shape, strides in self._allocations
        ]
        try:
            arena = self._arenas.pop()
        except IndexError:
            arena = None
        if arena is None or arena.numel() < self._floats:
            arena = tensors.empty(self._floats)
        bases = array.array("Q", [0, arena.data_ptr(), live_records])  # abi.ABSOLUTE, ARENA and LIVE_WEIGHTS
        bases.extend([tensors.address(tensor) or 0 for tensor in inputs] + [tensor.data_ptr() for tensor in made])
        not_finite = library.function("al_run", ctypes.c_int64)(self._code, bases.buffer_info()[0])
        if arena.numel() <= _KEPT_FLOATS:
            self._arenas.append(arena)
        if not_finite:
            return None
        if len(made) == len(self._views):
            return made
        # Some outputs are views of others, as they are in the model's own code.
        results = []
        for index, shape, strides in self._views:
            is_whole = (shape, strides) == self._allocations[index]
            results.append(made[index] if is_whole else made[index].as_strided(shape, strides).detach())
        return results
