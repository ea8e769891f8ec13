"""A list of kernel calls, packed for csrc/inference/program.c, and the memory that it runs in."""

from __future__ import annotations

import ctypes
import functools
import struct
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from autolayout.implementations.native import library
from autolayout.implementations.native.planner import memory
from autolayout.implementations.native.planner.builder import Builder, KernelCall, WorkSize, elementwise
from autolayout.implementations.native.planner.values import FIRST_TENSOR, Buffer, PlannedTensor

_HEADER, _STEP = struct.Struct("6q"), struct.Struct("Q2q 16q")
_ABSENT = (0, 0, 0, 0)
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


@functools.cache
def _runner() -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p)(("al_run", library.load()))


def _pack_step(launch: KernelCall, shared: bool, load: WorkSize) -> bytes:
    name, arguments = launch.arguments(load) if callable(launch.arguments) else launch.arguments
    places: list[int] = []
    for block in launch.blocks:
        if block is None:
            places += _ABSENT
            continue
        root, offset = block.root()
        assert root.place is not None
        base, start, image, pitch = root.place
        places += base, start + 4 * offset, image, pitch if block.pixels > 1 else 0
    places += _ABSENT * (4 - len(launch.blocks))
    return _STEP.pack(library.address(name), shared, _STEP.size + len(arguments), *places) + arguments


class Executable:
    """What a Builder collected, ready to run on tensors with the shapes and strides that it was planned for.

    It holds the addresses of weights, but not the weights: the caller keeps those alive while it runs.

    Args:
        builder: The launches.
        inputs: How many tensors it is called with.
        outputs: The values that it returns, each as a new tensor.
        threads: How many threads it may use.
    """

    def __init__(self, builder: Builder, inputs: int, outputs: Sequence[PlannedTensor], threads: int) -> None:
        blocks = self._place_outputs(builder, FIRST_TENSOR + inputs, outputs)
        launches = memory.without_cats(memory.needed(builder.launches, blocks))
        slot, batch = memory.lay_out_arena(launches), builder.batch or 0
        wave = min(batch, max(1, _WAVE_FLOATS // max(slot * threads, 1)) * threads)
        by_image = batch >= _BALANCED * -(-batch // threads) * threads
        if not by_image:  # even waves, which need not be multiples of the threads
            waves = -(-batch // max(1, _WAVE_FLOATS // max(slot, 1)))
            wave = -(-batch // waves)
        loads = WorkSize(1, 1), WorkSize(wave, threads)
        shares = [not by_image or (launch.shared and batch > 1) for launch in launches]
        steps = b"".join([_pack_step(one, shared, loads[shared]) for one, shared in zip(launches, shares, strict=True)])
        scratch_offset = slot * (wave if any(shares) else min(threads, batch))
        scratch = -(-builder.scratch // memory.LINE) * memory.LINE
        self._code = _HEADER.pack(batch, wave, threads, scratch_offset, scratch, len(steps)) + steps
        self._floats = scratch_offset + threads * scratch
        self._bases = struct.Struct(f"{FIRST_TENSOR + inputs + len(blocks)}Q").pack
        self._tables, self._arenas = builder.kept, shared_arenas()

    def _place_outputs(self, builder: Builder, first_base: int, outputs: Sequence[PlannedTensor]) -> list[Buffer]:
        """Make each output's block a tensor of its own, with a copy where it is a slice or an input."""
        self._allocations: list[tuple[torch.Size, tuple[int, ...]]] = []
        self._views: list[tuple[int, torch.Size, tuple[int, ...]]] = []
        index_of: dict[Buffer, int] = {}
        blocks: list[Buffer] = []
        for value in outputs:
            block = value.block
            if block not in index_of:
                if block.parent is not None or block.place is not None:
                    block = Buffer(block.pixels, block.channels)
                    builder.launches.append(elementwise(block, value.block))
                block.place = (first_base + len(blocks), 0, block.pixels * block.channels, block.channels)
                index_of[value.block] = len(blocks)
                blocks.append(block)
                self._allocations.append((value.shape, value.strides()))
            self._views.append((index_of[value.block], value.shape, value.strides()))
        return blocks

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
        """Return the outputs, or None if a kernel that is right for finite numbers only met another."""
        made = [
            torch.empty_strided(shape, strides, dtype=torch.float32, device="cpu")
            for shape, strides in self._allocations
        ]
        try:
            arena = self._arenas.pop()
        except IndexError:
            arena = None
        if arena is None or arena.numel() < self._floats:
            arena = torch.empty(self._floats, dtype=torch.float32, device="cpu")
        addresses = [tensor.data_ptr() for tensor in (arena, *tensors, *made)]
        not_finite = _runner()(self._code, self._bases(0, *addresses))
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
