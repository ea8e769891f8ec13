"""A cache of derived weights (packed, folded, re-laid) that cannot go stale.

A source tensor's storage is marked copy-on-write, and torch clears that mark at the first write by any route,
including the ones that leave the version counter alone: ``.data`` edits and fused optimizers.
"""

from __future__ import annotations

import bisect
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autolayout import private
from autolayout.errors import FallbackWarning

_UNWATCHED = (
    "autolayout runs {} layers, such as {!r}, without cached weights, and so more slowly: their memory is shared with "
    "NumPy, another process or other tensors. Optimize a copy.deepcopy of the model to avoid that."
)
_lock = threading.RLock()  # clearing a mark takes no lock inside torch
# How often each storage was marked. One cache re-marking a storage must not hide a write from another.
_generations: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_epoch = 0  # the sum of all generations


def _private_file_mappings() -> list[tuple[int, int]]:
    """The address ranges that are private mappings of files; empty where the system does not tell."""
    try:
        rows = [line.split() for line in Path("/proc/self/maps").read_text(errors="replace").splitlines()]
    except OSError:
        return []
    ranges = [row[0].split("-") for row in rows if row[1].endswith("p") and row[4] != "0"]
    return [(int(low, 16), int(high, 16)) for low, high in ranges]


def _is_foreign(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, nn.Parameter)
    return plain and tensor.device.type == "cpu" and not tensor.untyped_storage().resizable()


def _move_mapped(tensors: Iterable[torch.Tensor]) -> None:
    """Move memory-mapped weights, which cannot be marked, into ordinary memory."""
    foreign = [tensor for tensor in tensors if _is_foreign(tensor)]
    ranges = _private_file_mappings() if foreign else []
    for tensor in foreign:
        at = bisect.bisect(ranges, (tensor.data_ptr(), float("inf")))
        if at and tensor.data_ptr() < ranges[at - 1][1]:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.detach().clone()


def _is_watchable(tensor: torch.Tensor) -> bool:
    if not private.CAN_MARK or type(tensor) not in (torch.Tensor, nn.Parameter):
        return False
    storage = tensor.untyped_storage()
    fills = storage.nbytes() == tensor.numel() * tensor.element_size() > 0
    # A storage that NumPy has seen is not resizable, and a view can write at any time. Nor is one from torch.load.
    # Memory that belongs to NumPy has no other user either, but torch refuses to mark that.
    private_memory = storage.resizable() or private.is_sole_user(tensor)
    return fills and private_memory and not (tensor.device.type == "cpu" and storage.is_shared())


def _watch(tensor: torch.Tensor) -> tuple | None:
    """Mark a tensor and return a token that differs after any write; None if torch refuses to mark it."""
    global _epoch
    storage = tensor.untyped_storage()
    if not private.is_marked(tensor) or storage not in _generations:
        try:
            private.mark(tensor)
        except RuntimeError:
            return None
        _epoch += 1
        _generations[storage] = _epoch
    return _generations[storage], tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _unmark(tensors: list[torch.Tensor]) -> None:
    # Resizing a marked storage makes its next write fail an internal assert (torch 2.14), so leave no mark behind.
    with _lock:
        for tensor in tensors:
            if private.is_marked(tensor):
                tensor.data_ptr()
        tensors.clear()


def _size(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    return sum(map(_size, value)) if isinstance(value, (tuple, list)) else 0


class Derived:
    """One cached value. Calling it gives the value for the weights as they were at the last refresh."""

    def __init__(self, derive: Callable[[], Any], sources: Sequence[tuple[str, Callable[[], torch.Tensor]]]) -> None:
        self.derive, self.sources = derive, sources
        self.value: Any = None
        self.tokens: list[tuple | None] | None = None

    def __call__(self) -> Any:
        value = self.value
        return self.derive() if value is None else value


class WeightCache:
    """The derived weights of one graph. The graph calls it once, before anything else."""

    def __init__(self, root: nn.Module, enabled: bool = True, for_one_layer: bool = False) -> None:
        self._root, self.enabled, self.for_one_layer = root, enabled, for_one_layer
        self._entries: list[Derived] = []
        self._marked: list[torch.Tensor] = []
        self._fresh: tuple[int, list[torch.Tensor], list[object], list[Any]] | None = None
        self.rebuilds, self._warned = 0, False
        weakref.finalize(self, _unmark, self._marked)

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, derive: Callable[[], Any], sources: Sequence[tuple[str, Callable[[], torch.Tensor]]]) -> Derived:
        """Cache ``derive()``. A source is the path of the module that owns a tensor, and a function to read it."""
        self._entries.append(Derived(derive, sources))
        self._fresh = None
        return self._entries[-1]

    def __call__(self) -> None:
        fresh = self._fresh
        if fresh is not None:
            epoch, tensors, addresses, _ = fresh
            unwritten = all(map(private.is_marked, tensors))
            # The epoch is read last: another thread may have re-marked a written storage in between.
            if unwritten and list(map(private.address, tensors)) == addresses and epoch == _epoch:
                return
        if self.enabled:
            with _lock, torch.no_grad():
                self._refresh()

    def _refresh(self) -> None:
        self._fresh = None
        sharded = {path for path, module in self._root.named_modules(remove_duplicate=False)
                   if private.managed_by_fsdp(module)}  # fmt: skip
        sources = {e: [read() for _, read in e.sources] for e in self._entries if not sharded & dict(e.sources).keys()}
        _move_mapped({id(t): t for tensors in sources.values() for t in tensors}.values())
        watched: dict[int, torch.Tensor] = {}
        unwatched: list[str] = []
        for entry in self._entries:
            tensors = sources.get(entry, [])
            watchable = entry in sources and all(map(_is_watchable, tensors))
            tokens = [_watch(tensor) for tensor in tensors] if watchable else [None]
            if None in tokens:
                entry.value = entry.tokens = None  # derived afresh on every call
                unwatched += [path for path, _ in entry.sources[:1] if entry in sources]
                continue
            if tokens != entry.tokens:
                entry.value = entry.derive()
                self.rebuilds += 1
                # Deriving may have asked for a writable pointer, which clears the mark without writing.
                entry.tokens = [_watch(tensor) for tensor in tensors]
            watched.update((id(tensor), tensor) for tensor in tensors)
        tensors = list(watched.values())
        _unmark([tensor for tensor in self._marked if id(tensor) not in watched])
        self._marked[:] = tensors
        storages = [tensor.untyped_storage() for tensor in tensors]  # held, so that no address is reused
        self._fresh = _epoch, tensors, list(map(private.address, tensors)), storages
        if unwatched and not (self.for_one_layer or self._warned):
            self._warned = True
            warnings.warn(_UNWATCHED.format(len(unwatched), unwatched[0]), FallbackWarning, stacklevel=2)

    def clear(self) -> None:
        with _lock:
            self._fresh = None
            for entry in self._entries:
                entry.value = entry.tokens = None
            _unmark(self._marked)

    def nbytes(self) -> int:
        return sum(_size(entry.value) for entry in self._entries)
