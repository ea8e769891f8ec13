"""Decide where every block of a program lies: in an output, inside the ``cat`` that takes it, or in the arena."""

from __future__ import annotations

import bisect

from autolayout.implementations.native.planner.builder import KernelCall, elementwise
from autolayout.implementations.native.planner.values import ARENA, Buffer

LINE = 16  # floats in a cache line


def needed(launches: list[KernelCall | Buffer], outputs: list[Buffer]) -> list[KernelCall | Buffer]:
    """Return the launches that the outputs depend on. A shortcut may have left a conversion or a ``cat`` unread."""
    read = {block.root()[0] for block in outputs}
    kept = []
    for launch in reversed(launches):
        result, *operands = (launch, *(launch.parts or ())) if isinstance(launch, Buffer) else launch.blocks
        if result in read:
            kept.append(launch)
            read.update([block.root()[0] for block in operands if block is not None])
    return kept[::-1]


def without_cats(launches: list[KernelCall | Buffer]) -> list[KernelCall]:
    """Make each part of a ``cat`` be written straight into its result, and add a copy for each part that cannot be.

    The latest ``cat`` chooses first. In a DenseNet that is the widest, and the earlier ones are then slices of it.
    """
    result = []
    for launch in reversed(launches):
        if isinstance(launch, KernelCall):
            result.append(launch)
            continue
        parts = launch.parts or []
        if _is_movable(launch) and _are_side_by_side(parts):
            launch.parent, launch.offset = parts[0].root()
            continue
        offset = 0
        for part in parts:
            if _is_movable(part):
                part.parent, part.offset = launch, offset
            else:
                result.append(elementwise(launch.slice(offset, part.channels), part))
            offset += part.channels
    return result[::-1]


def _is_movable(block: Buffer) -> bool:
    return block.parent is None and block.place is None


def _are_side_by_side(parts: list[Buffer]) -> bool:
    if any(map(_is_movable, parts)):
        return False
    root, offset = parts[0].root()
    for part in parts:
        if part.root() != (root, offset):
            return False
        offset += part.channels
    return True


def lay_out_arena(launches: list[KernelCall]) -> int:
    """Give a place in the arena to each block that has none, reusing the memory of those that are no longer read.

    Returns:
        The floats that one image needs.
    """
    last_use: dict[Buffer, int] = {}  # in the order of first use
    first_use: dict[Buffer, int] = {}
    for index, launch in enumerate(launches):
        for block in launch.blocks:
            if block is not None and (root := block.root()[0]).place is None:
                first_use.setdefault(root, index)
                last_use[root] = index
    live: list[tuple[int, int, int]] = []  # start, end and last use, by start
    found, total = [], 0
    for block, last in last_use.items():
        # Pixels a multiple of 1 KiB apart would crowd into the same few cache sets.
        pitch = block.channels + LINE if block.channels % 256 == 0 else block.channels
        size, first, start = -(-block.pixels * pitch // LINE) * LINE, first_use[block], 0
        live = [span for span in live if span[2] >= first]
        for begin, end, _ in live:
            if begin - start >= size:
                break
            start = end
        bisect.insort(live, (start, start + size, last))
        found.append((block, start, pitch))
        total = max(total, start + size)
    for block, start, pitch in found:
        block.place = (ARENA, 4 * start, total, pitch)
    return total
