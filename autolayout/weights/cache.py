"""A cache of derived weights (packed, folded, re-laid) that follows every write to their sources.

Three signs tell of a write: the source's address, its version counter, and the copy-on-write mark of ``marks``. A
frozen cache does without the mark, so it works on any memory, but misses writes by ``.data`` or another process.
"""

from __future__ import annotations

import bisect
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Final, Literal, NamedTuple

import torch
from torch import nn

from autolayout import devices, private
from autolayout.core.arguments import tensors_in
from autolayout.core.locks import REBUILDING
from autolayout.errors import FallbackWarning
from autolayout.weights import write_tracking

FROZEN: Final = "frozen"
CacheMode = bool | Literal["frozen"]
Source = tuple[str, Callable[[], torch.Tensor]]  # the path of the module that owns a tensor, and a function to read it

_LONGEST_WRITE_S = 1.0
_UNWATCHED = (
    "autolayout runs {} layers, such as {!r}, without cached weights, and so more slowly: their memory is mapped from "
    "a file, or shared with NumPy, another process or other tensors. If the weights will not change, optimize with "
    'cache_weights="frozen". Otherwise optimize a copy.deepcopy of the model.'
)


def _private_file_mappings() -> list[tuple[int, int]]:
    """Return the address ranges that are private mappings of files. Only Linux tells."""
    try:
        rows = [line.split() for line in Path("/proc/self/maps").read_text(errors="replace").splitlines()]
    except OSError:
        return []
    ranges = [row[0].split("-") for row in rows if row[1].endswith("p") and row[4] != "0"]
    return [(int(low, 16), int(high, 16)) for low, high in ranges]


def _may_be_mapped(tensor: torch.Tensor) -> bool:
    if not (private.CAN_MARK and write_tracking.is_plain(tensor) and devices.of(tensor.device).is_host):
        return False
    return not (tensor.untyped_storage().resizable() or private.is_marked(tensor))


def _move_mapped(tensors: Iterable[torch.Tensor]) -> None:
    """Move memory-mapped weights, which cannot be marked, into ordinary memory."""
    foreign = list(filter(_may_be_mapped, tensors))
    ranges = _private_file_mappings() if foreign else []
    for tensor in foreign:
        at = bisect.bisect(ranges, (tensor.data_ptr(), float("inf")))
        if at and tensor.data_ptr() < ranges[at - 1][1]:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.detach().clone()


def _size(value: Any) -> int:
    if isinstance(value, (tuple, list)):
        return sum(map(_size, value))
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    return getattr(value, "nbytes", 0)


class _Doubt(NamedTuple):
    """A value was derived while another thread may have been in the middle of a write that leaves no sign behind."""

    checksums: dict[int, tuple[int, int]]  # by the position of each source in doubt
    until: float


class Derived:
    """One cached value. Calling it gives the value for the weights as they were at the last refresh.

    Attributes:
        value: The cached value, a new object after each derivation. None while it is derived on every call.
    """

    def __init__(self, derive: Callable[[], Any], sources: Sequence[Source]) -> None:
        self.derive, self.sources = derive, sources
        self.value: Any = None
        self.kept: Any = None  # the value, also while a graph capture may not use it
        self.tokens: list[tuple] | None = None  # the state of the sources that it was derived from
        self.doubt: _Doubt | None = None
        self.captured: dict[int, Any] = {}  # earlier values whose addresses a CUDA graph holds

    def __call__(self) -> Any:
        value = self.value
        return self.derive() if value is None else value

    def drop(self) -> None:
        self.value = self.kept = self.tokens = self.doubt = None


class _Fresh(NamedTuple):
    """What a call compares in order to skip the refresh."""

    epoch: int | None  # None for a frozen cache
    marked: list[torch.Tensor]
    tensors: list[torch.Tensor]
    addresses: list[object]
    counted: list[torch.Tensor]  # those with a version counter
    versions: list[int]
    accelerators: list[devices.Device]
    storages: list[Any]  # held, so that no address is reused


class WeightCache:
    """The derived weights of one graph. The graph calls it once, before anything else.

    Args:
        root: The module that the graph belongs to.
        enabled: True, False or ``"frozen"``.
        for_one_layer: Whether it serves a layer that is being tried by itself, and so should not warn.
    """

    def __init__(self, root: nn.Module, enabled: CacheMode = True, for_one_layer: bool = False) -> None:
        self._root, self.for_one_layer = root, for_one_layer
        self.enabled, self.frozen = bool(enabled), enabled == FROZEN
        self.rebuilds = 0
        self._entries: list[Derived] = []
        self._marked: list[torch.Tensor] = []
        self._accelerators: list[devices.Device] = []
        self._fresh: _Fresh | None = None
        self._warned = False
        weakref.finalize(self, write_tracking.unmark, self._marked).atexit = False

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, derive: Callable[[], Any], sources: Sequence[Source]) -> Derived:
        """Cache ``derive()`` until one of the sources changes."""
        self._entries.append(Derived(derive, sources))
        self._fresh = None
        return self._entries[-1]

    def __call__(self) -> None:
        """Bring every value up to date."""
        fresh = self._fresh
        if fresh is not None:
            epoch, marked, tensors, addresses, counted, versions, accelerators, _ = fresh
            if (
                all(map(private.is_marked, marked))
                and list(map(private.version_counter, counted)) == versions
                and list(map(private.address, tensors)) == addresses
                # The epoch is read last: another thread may have marked a written storage again in between.
                and (epoch is None or epoch == write_tracking.epoch)
                and not (accelerators and any(device.is_capturing() for device in accelerators))
            ):
                return
        if self.enabled:
            with REBUILDING, torch.no_grad():
                self._refresh()

    def _refresh(self) -> None:
        self._fresh = None
        modules = self._root.named_modules(remove_duplicate=False)
        sharded = {path for path, module in modules if private.managed_by_fsdp(module)}
        sources = {}
        for entry in self._entries:
            if sharded.isdisjoint(path for path, _ in entry.sources):
                sources[entry] = [read() for _, read in entry.sources]
            else:
                entry.drop()
        tensors = {id(tensor): tensor for found in sources.values() for tensor in found}
        places = map(devices.of, {tensor.device for tensor in tensors.values()})
        self._accelerators = [device for device in places if not device.is_host]
        if any(device.is_capturing() for device in self._accelerators):
            self._prepare_capture(sources)
            return
        if not self.frozen:
            write_tracking.follow_optimizers()
            _move_mapped(tensors.values())
        # The signs are read before anything is derived, so that a write from now on shows at the next call.
        plain = list(filter(write_tracking.is_plain, tensors.values()))
        counted = [tensor for tensor in plain if not tensor.is_inference()]
        versions = list(map(private.version_counter, counted))
        addresses, storages = list(map(private.address, plain)), [tensor.untyped_storage() for tensor in plain]
        rebuilds = self.rebuilds
        uncached = [entry for entry, found in sources.items() if not self._update(entry, found)]
        if self.rebuilds != rebuilds:
            for device in self._accelerators:
                device.synchronize_stream()  # a call on another stream may come next
        self._keep_marks([found for entry, found in sources.items() if entry.tokens is not None and not self.frozen])
        if all(entry.doubt is None for entry in self._entries):
            epoch = None if self.frozen else write_tracking.epoch
            marked = list(self._marked)
            self._fresh = _Fresh(epoch, marked, plain, addresses, counted, versions, self._accelerators, storages)
        self._warn(uncached)

    def _tokens(self, tensors: list[torch.Tensor]) -> list[tuple] | None:
        """Return something that differs after a write to any of the tensors, or None if they cannot be watched."""
        if not all(map(write_tracking.is_plain if self.frozen else write_tracking.can_mark, tensors)):
            return None
        tokens = []
        for tensor in tensors:
            # A reference to a storage equals another only while that storage lives, however addresses are reused.
            mark = weakref.ref(tensor.untyped_storage()) if self.frozen else write_tracking.mark(tensor)
            if mark is None:
                return None
            place = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
            tokens.append((mark, private.version(tensor), place))
        return tokens

    def _update(self, entry: Derived, tensors: list[torch.Tensor]) -> bool:
        """Derive one value again if its sources have changed. Return False if it cannot be cached."""
        tokens = self._tokens(tensors)
        if tokens is None:
            entry.drop()
            return False
        if tokens == entry.tokens and _passes_doubt(entry, tensors):
            entry.value = entry.kept
            return True
        if entry.kept is not None:
            self._wait_for_readers()
        entry.drop()
        # An operator clears the mark before it writes. One on ``.data`` gives no sign when it ends, but it holds an
        # alias until then.
        racy = threading.active_count() > 1 and not (self.frozen or self._accelerators)
        suspects = {at for at, tensor in enumerate(tensors) if racy and not private.is_sole_user(tensor)}
        checksums = list(map(write_tracking.checksum, tensors)) if racy else []
        value = entry.derive()
        self.rebuilds += 1
        for at, tensor in enumerate(tensors):
            if not (self.frozen or private.is_marked(tensor)):
                # Deriving may have asked for a writable pointer without writing. Or a write has begun.
                tokens[at] = (write_tracking.mark(tensor), *tokens[at][1:])
                suspects.add(at)
        if racy and suspects:
            entry.doubt = _Doubt({at: checksums[at] for at in suspects}, time.monotonic() + _LONGEST_WRITE_S)
        for held in entry.captured.values():
            _overwrite(held, value)
        entry.value = entry.kept = value
        entry.tokens = tokens
        return True

    def _prepare_capture(self, sources: dict[Derived, list[torch.Tensor]]) -> None:
        """Have a CUDA graph record the derivations, so that its replays follow the weights as the original's would.

        A frozen cache lets it record the addresses of its values instead, and keeps those alive and up to date.
        """
        for entry, tensors in sources.items():
            if self.frozen and entry.kept is not None and self._tokens(tensors) == entry.tokens:
                entry.value = entry.captured[id(entry.kept)] = entry.kept
            else:
                entry.value = None

    def _keep_marks(self, groups: list[list[torch.Tensor]]) -> None:
        watched = {id(tensor): tensor for tensors in groups for tensor in tensors}
        write_tracking.unmark([tensor for tensor in self._marked if id(tensor) not in watched])
        self._marked[:] = watched.values()

    def _wait_for_readers(self) -> None:
        """Wait for kernels on other streams, which may still be reading a value that is about to be freed."""
        for device in self._accelerators:
            if not device.is_capturing():
                device.synchronize()

    def _warn(self, uncached: list[Derived]) -> None:
        if uncached and not (self.for_one_layer or self.frozen or self._warned):
            self._warned = True
            message = _UNWATCHED.format(len(uncached), uncached[0].sources[0][0])
            warnings.warn(message, FallbackWarning, stacklevel=3)

    @property
    def is_captured(self) -> bool:
        """Whether a CUDA graph reads these values, and so may be replayed without calling the cache."""
        return any(entry.captured for entry in self._entries)

    def clear(self) -> None:
        """Free the values and clear the marks. The next call derives everything again."""
        with REBUILDING:
            self._fresh = None
            if any(entry.kept is not None for entry in self._entries):
                self._wait_for_readers()
            for entry in self._entries:
                entry.drop()
            self._keep_marks([])

    def nbytes(self) -> int:
        """Return the size of the cached values."""
        return sum(_size(entry.kept) for entry in self._entries)


def _passes_doubt(entry: Derived, tensors: list[torch.Tensor]) -> bool:
    """Return whether a value's sources still hold what it was derived from, and end the doubt once no write can run."""
    if entry.doubt is None:
        return True
    checksums, until = entry.doubt
    over = all(private.is_sole_user(tensors[at]) for at in checksums) or time.monotonic() > until
    if any(write_tracking.checksum(tensors[at]) != checksum for at, checksum in checksums.items()):
        return False
    if over:
        entry.doubt = None
    return True


def _overwrite(old: Any, new: Any) -> None:
    """Copy a value into an earlier one of the same form."""
    with torch.inference_mode():
        for target, source in zip(tensors_in(old), tensors_in(new), strict=False):
            alike = (target.shape, target.dtype, target.device) == (source.shape, source.dtype, source.device)
            if alike and private.address(target) != private.address(source):
                target.copy_(source)
