"""Notice writes to a tensor by marking its storage copy-on-write.

torch clears the mark whenever something asks for a writable pointer. That covers routes which leave the version
counter alone, such as ``.data``. Each marking gets a number, its generation, so that one observer cannot hide a write
from another by marking the storage again.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from autolayout import devices, private
from autolayout.core.locks import REBUILDING

PLAIN_TENSORS: tuple[type, ...] = (torch.Tensor, nn.Parameter)

epoch = 0  # grows whenever any generation changes
lent: weakref.WeakSet[Any] = weakref.WeakSet()  # storages whose memory is shared with a throwaway copy
_generations: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is an ordinary strided one, with memory of its own."""
    if type(tensor) not in PLAIN_TENSORS or tensor.layout != torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def can_mark(tensor: torch.Tensor) -> bool:
    """Return whether a mark on this tensor would be cleared by every write to it."""
    if not private.CAN_MARK or not is_plain(tensor):
        return False
    storage = tensor.untyped_storage()
    if not 0 < tensor.nbytes == storage.nbytes():
        return False
    if devices.of(tensor.device).is_host and storage.is_shared():
        return False
    # A storage that NumPy has seen is not resizable, and its view can write at any time. Nor is one from torch.load.
    # Memory that belongs to NumPy has no other user either, but torch refuses to mark that.
    return storage.resizable() or private.is_sole_user(tensor)


def mark(tensor: torch.Tensor) -> int | None:
    """Mark a tensor and return its generation, which differs after any write. Return None if torch refuses."""
    global epoch
    with REBUILDING:
        storage = tensor.untyped_storage()
        if not private.is_marked(tensor) or storage not in _generations:
            epoch += 1  # first, so that a reader who sees the new mark also sees the new epoch
            try:
                private.mark(tensor)
            except RuntimeError:
                return None
            _generations[storage] = epoch
        return _generations[storage]


def unmark(tensors: Iterable[torch.Tensor]) -> None:
    """Clear the marks, except on lent memory, where that would make a copy."""
    # Resizing a marked storage makes its next write fail an internal assert (torch 2.14), so none is left behind.
    with REBUILDING:
        for tensor in tensors:
            if private.is_marked(tensor) and tensor.untyped_storage() not in lent:
                tensor.data_ptr()


@functools.cache
def follow_optimizers() -> None:
    """From now on, count every optimizer step as a write to its parameters.

    CUDA's fused optimizers write through a const pointer and leave the version counter alone (torch 2.11 to 2.14).
    """
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    global epoch
    if torch.compiler.is_compiling() or not _generations:
        return
    stepped = (p for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
    marked = [parameter for parameter in stepped if is_plain(parameter) and private.is_marked(parameter)]
    if marked:
        with REBUILDING:
            epoch += 1
            for parameter in marked:
                _generations.pop(parameter.untyped_storage(), None)


def span(tensor: torch.Tensor) -> torch.Tensor:
    """Return the memory from a strided tensor's first element to its last, as a flat view."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((length if tensor.numel() else 0,), (1,))


def checksum(tensor: torch.Tensor) -> tuple[int, int]:
    """Return two sums over the bits of a plain tensor. It leaves a mark in place, and is the same on any thread."""
    words = span(tensor).resolve_conj().resolve_neg()
    words = words.view({1: torch.int8, 2: torch.int16}.get(words.element_size(), torch.int32))
    # Flipping an even number of sign bits leaves the first sum as it was.
    return int(words.sum(dtype=torch.int32)), int(torch.count_nonzero(words < 0))
