"""Fetch the objects that a check is about to visit into the processor's cache, all at once.

A model's run pushes them out. A check would then wait for each in turn, which takes several times as long as the check.
"""

from __future__ import annotations

import array
from collections.abc import Callable, Iterable, Sequence

Kernel = Callable[[array.array], None]  # takes addresses, which need not be valid

_LINE = 64  # bytes
_FEWEST = 256  # lines. Fewer do not repay the call
_find_kernel: Callable[[], Kernel | None] = lambda: None  # noqa: E731


def use_kernel(find: Callable[[], Kernel | None]) -> None:
    """Prefetch with the kernel that ``find`` returns, if it returns one."""
    global _find_kernel
    _find_kernel = find


def prefetcher(objects: Sequence[object]) -> Callable[[], None]:
    """Return a function that starts fetching some Python objects."""
    return address_prefetcher(id(value) + offset for value in objects for offset in (-32, 0, 48))


def address_prefetcher(addresses: Iterable[int]) -> Callable[[], None]:
    """Return a function that starts fetching the memory at some addresses."""
    lines = array.array("Q", sorted({address // _LINE * _LINE for address in addresses}))
    kernel = _find_kernel() if len(lines) >= _FEWEST else None
    return (lambda: None) if kernel is None else lambda: kernel(lines)
