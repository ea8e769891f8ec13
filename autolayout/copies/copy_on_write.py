"""Let the throwaway copies of a model share one private copy of its weights, as copy-on-write clones.

A clone shares its memory until something asks it for a writable pointer, and only then gets memory of its own. So each
further copy costs only what is written to. The model's own tensors are only ever read.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

import torch

from autolayout import private
from autolayout.core.locks import REBUILDING
from autolayout.weights import memory

SMALLEST_BYTES = 16 << 10  # smaller tensors are simply copied: they include the statistics that training writes


class _PrivateCopy:
    """One copy of a tensor, from which the clones are made."""

    def __init__(self, original: torch.Tensor) -> None:
        self._original, self._copy = original, memory.copy_memory(original)
        self._checksum, self._is_same = memory.checksum(self._copy), True

    def clone(self) -> torch.Tensor | None:
        """Return a copy-on-write clone, or None once the copy has been written to.

        CUDA's foreach kernels write to a clone without separating it (torch 2.11 to 2.14).
        """
        self._is_same = self._is_same and memory.checksum(self._copy) == self._checksum
        return private.lazy_clone(self._copy) if self._is_same else None


# By the id of the original, which its entry keeps alive.
_copies: contextvars.ContextVar[dict[int, _PrivateCopy] | None] = contextvars.ContextVar("autolayout", default=None)


@contextlib.contextmanager
def lending() -> Iterator[None]:
    """Let the copies that ``isolated`` makes of a model in this block share their memory until they write to it."""
    if _copies.get() is not None or private.lazy_clone is None:
        yield
        return
    copies: dict[int, _PrivateCopy] = {}
    token = _copies.set(copies)
    try:
        yield
    finally:
        _copies.reset(token)
        copies.clear()


def borrow(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same as ``memory.copy_memory``, as a copy-on-write clone where that is possible and worth it."""
    copies, clone = _copies.get(), None
    if copies is not None and memory.is_plain(tensor) and tensor.nbytes >= SMALLEST_BYTES:
        with REBUILDING:
            if id(tensor) not in copies:
                copies[id(tensor)] = _PrivateCopy(tensor)
            clone = copies[id(tensor)].clone()
    return memory.copy_memory(tensor) if clone is None else clone
