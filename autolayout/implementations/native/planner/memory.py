"""Decide where every buffer of an executable lies: in an output, inside the ``cat`` that takes it, or in the arena."""

from __future__ import annotations

import bisect

from autolayout.implementations.native import abi
from autolayout.implementations.native.planner.calls import KernelCall
from autolayout.implementations.native.planner.elementwise import elementwise
from autolayout.implementations.native.planner.values import Buffer, round_up

LINE = 16  # floats in a cache line


def needed(calls: list[KernelCall | Buffer], outputs: list[Buffer]) -> list[KernelCall | Buffer]:
    """Return the calls that the outputs depend on. A shortcut may have left a conversion or a ``cat`` unread."""
    read = {buffer.root()[0] for buffer in outputs}
    kept = []
    for call in reversed(calls):
        result, *operands = (call, *(call.parts or ())) if isinstance(call, Buffer) else call.buffers
        if result is not None and result.root()[0] in read:
            kept.append(call)
            read.update([buffer.root()[0] for buffer in operands if buffer is not None])
    return kept[::-1]


def without_cats(calls: list[KernelCall | Buffer]) -> list[KernelCall]:
    """Make each part of a ``cat`` be written straight into its result, and add a copy for each part that cannot be.

    The latest ``cat`` chooses first. In a DenseNet that is the widest, and the earlier ones are then slices of it.
    """
    result = []
    for call in reversed(calls):
        if isinstance(call, KernelCall):
            result.append(call)
            continue
        parts = call.parts or []
        if _is_movable(call) and _are_side_by_side(parts):
            call.parent, call.offset = parts[0].root()
            continue
        offset = 0
        for part in parts:
            if _is_movable(part):
                part.parent, part.offset = call, offset
            else:
                result.append(elementwise(call.slice(offset, part.channels), part))
            offset += part.channels
    return result[::-1]


def _is_movable(buffer: Buffer) -> bool:
    return buffer.parent is None and buffer.place is None


def _are_side_by_side(parts: list[Buffer]) -> bool:
    if any(map(_is_movable, parts)):
        return False
    root, offset = parts[0].root()
    for part in parts:
        if part.root() != (root, offset):
            return False
        offset += part.channels
    return True


def place(pieces: list[tuple[int, int, int]]) -> tuple[list[int], int]:
    """Return where some pieces of memory start, and the total size, given each one's first use, last use and size."""
    live: list[tuple[int, int, int]] = []  # start, end and last use, by start
    starts, total = [0] * len(pieces), 0
    for index, (first, last, size) in sorted(enumerate(pieces), key=lambda piece: piece[1][0]):
        live, start = [span for span in live if span[2] >= first], 0
        for begin, end, _ in live:
            if begin - start >= size:
                break
            start = end
        bisect.insort(live, (start, start + size, last))
        starts[index], total = start, max(total, start + size)
    return starts, total


def lay_out_arena(calls: list[KernelCall]) -> int:
    """Give a place in the arena to each buffer that has none, reusing the memory of those that are no longer read.

    Returns:
        The floats that one image needs.
    """
    last_use: dict[Buffer, int] = {}  # in the order of first use
    first_use: dict[Buffer, int] = {}
    for index, call in enumerate(calls):
        for buffer in call.buffers:
            if buffer is not None and (root := buffer.root()[0]).place is None:
                first_use.setdefault(root, index)
                last_use[root] = index
    # Pixels a multiple of 1 KiB apart would crowd into the same few cache sets.
    strides = {buffer: buffer.channels + LINE * (buffer.channels % 256 == 0) for buffer in last_use}
    starts, total = place([(first_use[b], last_use[b], round_up(b.pixels * strides[b], LINE)) for b in last_use])
    for buffer, start in zip(last_use, starts, strict=True):
        buffer.place = (abi.ARENA, 4 * start, total, strides[buffer])
    return total
