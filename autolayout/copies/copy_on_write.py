"""Lend a model's weights to its throwaway copies, as copy-on-write clones.

A clone shares its memory until something asks it for a writable pointer, and only then gets memory of its own. So a
copy costs only what is written to, and no write can reach the original.
"""

from __future__ import annotations

import contextlib
import contextvars
import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from autolayout import devices, private
from autolayout.core.locks import REBUILDING
from autolayout.weights import write_tracking

SMALLEST_BYTES = 16 << 10  # smaller tensors are simply copied: they include the statistics that training writes
_WORTH_COLLECTING_BYTES = 32 << 20


class _Loan:
    def __init__(self) -> None:
        # By the id of a tensor: that tensor, and the one that its clones are made from, if any.
        self.sources: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self.clones: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # storages, with their sizes

    def clone(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if id(tensor) not in self.sources:
            self.sources[id(tensor)] = tensor, self._first_source(tensor)
        source = self.sources[id(tensor)][1]
        if (
            source is not None
            and source is not tensor
            and write_tracking.checksum(source) != write_tracking.checksum(tensor)
        ):
            source = None  # a copy has written through its mark, so this tensor is not shared again
            self.sources[id(tensor)] = tensor, None
        if source is None or write_tracking.mark(source) is None:
            return None
        clone = private.lazy_clone(source.detach())
        write_tracking.lent.update((source.untyped_storage(), clone.untyped_storage()))
        self.clones[clone.untyped_storage()] = clone.nbytes
        return clone

    def _first_source(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor itself where that is safe, and otherwise one real copy for all clones to share.

        CUDA's foreach kernels write through a mark (torch 2.11 to 2.14), and another user of a storage may hold a raw
        pointer into it.
        """
        alone = devices.of(tensor.device).is_host and private.is_sole_user(tensor) and not tensor.is_inference()
        if alone and write_tracking.can_mark(tensor) and write_tracking.mark(tensor) is not None:
            return tensor
        return copy_memory(tensor)

    def end(self) -> None:
        """Separate the clones that are still alive, and only then unmark the sources, which keep their addresses."""
        if sum(self.clones.values()) > _WORTH_COLLECTING_BYTES:
            gc.collect()
        with REBUILDING:
            for storage in list(self.clones):
                storage.data_ptr()
                write_tracking.lent.discard(storage)
            originals = [tensor for tensor, source in self.sources.values() if source is tensor]
            write_tracking.lent.difference_update([tensor.untyped_storage() for tensor in originals])
            write_tracking.unmark(originals)
        self.sources.clear()


_current: contextvars.ContextVar[_Loan | None] = contextvars.ContextVar("autolayout_loan", default=None)


@contextlib.contextmanager
def lending() -> Iterator[None]:
    """Let the copies that ``isolated`` makes of a model in this block share its memory until they write to it.

    Do not run the model itself in the block. Drop the copies before it ends: one that survives gets memory of its own.
    """
    if _current.get() is not None or not private.CAN_MARK:
        yield
        return
    loan = _Loan()
    token = _current.set(loan)
    try:
        yield
    finally:
        _current.reset(token)
        loan.end()


def copy_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Return a strided tensor's values with the same strides, gaps and overlaps included, in new memory."""
    if tensor.is_contiguous() and tensor.numel():  # the usual case, and three times as fast
        return tensor.detach().clone()
    return write_tracking.span(tensor).clone().as_strided(tensor.shape, tensor.stride()).detach()


def borrow(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same as ``copy_memory``, as a copy-on-write clone where that is possible and worth it."""
    loan, clone = _current.get(), None
    if loan is not None and write_tracking.is_plain(tensor) and tensor.nbytes >= SMALLEST_BYTES:
        with REBUILDING:
            clone = loan.clone(tensor)
    return copy_memory(tensor) if clone is None else clone
