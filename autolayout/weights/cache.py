"""The prepacked weights of one graph, kept in step with the weights that they are derived from.

On the host, each call compares a hash of every source's bytes, so it does not matter who wrote them or how. On an
accelerator that would wait for the device, so nothing is kept there and each call derives what it needs. A frozen cache
compares addresses and version counters instead, on any device.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable
from typing import Any, Final, Literal, TypeVar

import torch
from torch import nn

from autolayout import devices, private
from autolayout.core.locks import REBUILDING
from autolayout.guards import stamps
from autolayout.weights import memory
from autolayout.weights.prepacked import PrepackedWeight, Reading

FROZEN: Final = "frozen"
CacheMode = bool | Literal["frozen"]
T = TypeVar("T")

_CALLS_TO_REPAY = 32  # a value that serves fewer calls may have cost more to derive than it saved
_TOLERATED_WASTE = 1  # so many of those in a row are accepted, as when a checkpoint is loaded after a first call
_LONGEST_WAIT = 64  # calls without a change, after which weights that kept changing are cached again
_SAMPLED_BYTES = 1024  # of each such weight, to tell whether it still changes. A miss costs only time


class _Watch:
    """What a call compares in order to skip the refresh."""

    def __init__(self, readings: dict[PrepackedWeight, Reading]) -> None:
        plain = [reading for reading in readings.values() if len(reading.aliases) == len(reading.tensors)]
        tensors = [tensor for reading in plain for tensor in reading.tensors]
        self._aliases = [alias for reading in plain for alias in reading.aliases]  # no address is reused meanwhile
        addresses = list(map(private.address, self._aliases))
        # A storage that has shrunk may lie where it did before. That matters for those that a call reads.
        storages = [
            alias.untyped_storage()
            for weight, reading in readings.items()
            for alias in (reading.aliases if weight.origin is None else reading.hashed(reading.aliases))
        ]
        sizes, every_storage = list(map(len, storages)), [alias.untyped_storage() for alias in self._aliases]

        def has_same_memory() -> bool:
            own = [tensor.untyped_storage() for tensor in tensors]
            same_storages = all(map(operator.is_, own, every_storage))
            return (
                same_storages and list(map(private.address, tensors)) == addresses and list(map(len, storages)) == sizes
            )

        self._counted: list[torch.Tensor] = []
        self._versions: list[int] = []
        pieces: list[memory.Piece] = []
        digests: list[bytes] = []
        self.sampled: list[memory.Piece] = []
        for weight, reading in readings.items():
            if weight.origin is not None:
                self._counted += reading.counted(reading.tensors)
                self._versions += reading.versions
                pieces += reading.pieces()
                digests += weight.origin.digests
            elif weight.keeps_changing and reading.can_watch:
                self.sampled += memory.pieces_of(reading.aliases, _SAMPLED_BYTES)
        self._has_same_bytes = memory.comparison(pieces, digests)
        self._has_same_memory = stamps.tensor_check(tensors, every_storage, has_same_memory)

    def holds(self) -> bool:
        """Return whether every value is up to date. Memory is read only once it is known to be where it was."""
        return (
            self._has_same_memory()
            and list(map(private.version_counter, self._counted)) == self._versions
            and self._has_same_bytes()
        )


class _Churn:
    """Decides when weights change too often to be cached, as an EMA teacher's do, and when they have stopped."""

    def __init__(self) -> None:
        self.calls = 0  # since a value was last derived
        self._wasted = 0  # how many derivations in a row served too few calls
        self._quiet_calls = 0
        self._sample: list[bytes] = []

    def note_change(self) -> bool:
        """Note that cached values are out of date, and return whether to do without them for now."""
        self._wasted = self._wasted + 1 if self.calls < _CALLS_TO_REPAY else 0
        self._quiet_calls = 0
        return self._wasted > _TOLERATED_WASTE

    def has_stopped(self, pieces: list[memory.Piece]) -> bool:
        """Return whether a sample of the changing weights has stayed the same. Each false alarm doubles the wait."""
        sample = memory.digests_of(pieces)
        self._quiet_calls = self._quiet_calls + 1 if sample == self._sample else 0
        self._sample = sample
        return self._quiet_calls >= min(2**self._wasted, _LONGEST_WAIT)


class Section:
    """The prepacked weights of layers between which no code of the user's runs. Calling it brings them up to date.

    Attributes:
        weights: The prepacked weights.
        rebuilds: How many values it has derived.
        memo: Whatever kernels compute from the values of several weights. A new dict replaces it when any changes.
    """

    def __init__(self, root: nn.Module, mode: CacheMode) -> None:
        self._root, self._enabled, self._frozen = root, bool(mode), mode == FROZEN
        self.weights: list[PrepackedWeight] = []
        self.rebuilds = 0
        self.memo: dict[Any, Any] = {}
        self._shared: dict[type, Any] = {}
        self._per_call = threading.local()
        self._watch: _Watch | None = None
        self._churn = _Churn()
        self._accelerators: set[devices.Device] = set()  # those that hold cached values

    def add(self, weight: PrepackedWeight) -> PrepackedWeight:
        """Keep a prepacked weight up to date, from the next call on. Returns it."""
        self.weights.append(weight)
        self._watch = None
        return weight

    def shared(self, kind: type[T]) -> T:
        """Return the one instance of a class that its layers share."""
        if kind not in self._shared:
            self._shared[kind] = kind()
        return self._shared[kind]

    def once_per_call(self, compute: Callable[[], T]) -> T:
        """Return ``compute()``, which runs once in each call. Threads do not share it, as their streams may differ."""
        results = vars(self._per_call).setdefault("results", {})
        if compute not in results:
            results[compute] = compute()
        return results[compute]

    def forget_call(self) -> None:
        """Free what ``once_per_call`` has computed on this thread."""
        vars(self._per_call).clear()

    def __call__(self) -> None:
        self.forget_call()
        if not self._enabled:
            return
        watch, churn = self._watch, self._churn
        churn.calls += 1
        if watch is None or not watch.holds() or any(device.is_capturing() for device in self._accelerators):
            with REBUILDING, torch.no_grad():
                watch = self._refresh()
        if watch is not None and watch.sampled and churn.has_stopped(watch.sampled):
            with REBUILDING, torch.no_grad():
                self._watch = None
                for weight in self.weights:
                    weight.keeps_changing = False
                self._refresh()

    def _refresh(self) -> _Watch | None:
        """Bring every value up to date. If this is interrupted, the next call does it again."""
        self._watch, self.memo = None, {}
        readings = self._read()
        stale = [weight for weight, reading in readings.items() if self._is_stale(weight, reading)]
        self._accelerators = {device for found in readings.values() if found.can_watch for device in found.accelerators}
        if any(device.is_capturing() for device in self._accelerators):
            self._prepare_capture(stale)
            return None
        changed = [weight for weight in stale if weight.origin is not None and not readings[weight].accelerators]
        if changed and self._churn.note_change():
            for weight in changed:
                weight.keeps_changing = True
                self._read_live(weight, readings[weight])
            stale = [weight for weight in stale if not weight.keeps_changing]
        if stale:
            self._derive({weight: readings[weight] for weight in stale})
        self.memo = {}
        if any(weight.origin is None for weight in stale):  # it was written meanwhile
            return None
        self._watch = watch = _Watch(readings)
        return watch

    def _read(self) -> dict[PrepackedWeight, Reading]:
        """Return the sources of the weights that may be cached or read live, and drop the values of the others."""
        modules = self._root.named_modules(remove_duplicate=False)
        sharded = {path for path, module in modules if private.managed_by_fsdp(module)}
        readings = {}
        for weight in self.weights:
            if sharded.isdisjoint(path for path, _ in weight.sources):
                reading = Reading(weight.read(), self._frozen)
                if self._frozen or not reading.accelerators:
                    readings[weight] = reading
                    continue
            weight.set_uncached()
        return readings

    def _is_stale(self, weight: PrepackedWeight, reading: Reading) -> bool:
        """Return whether a weight has to be derived. One that is not to be cached gets its live value, or none."""
        if not reading.can_watch:
            weight.set_uncached()
            return False
        if weight.keeps_changing or (weight.prefers_live and not self._frozen and weight.origin is None):
            self._read_live(weight, reading)
            return weight.value is None and not weight.keeps_changing
        return not weight.is_current(reading)

    def _read_live(self, weight: PrepackedWeight, reading: Reading) -> None:
        weight.set_uncached(None if weight.live is None else weight.live(*reading.aliases))

    def _derive(self, readings: dict[PrepackedWeight, Reading]) -> None:
        if any(weight.value is not None for weight in readings):
            self._wait_for_readers()
        for weight, reading in readings.items():
            weight.update(reading)
            self.rebuilds += 1
        self._churn.calls = 0
        for device in self._accelerators:
            device.synchronize_stream()  # a call on another stream may come next

    def _prepare_capture(self, stale: list[PrepackedWeight]) -> None:
        """Let a CUDA graph record the addresses of the cached values, which then stay alive and are updated in place.

        In place of a value that is out of date, the graph records its derivation.
        """
        for weight in self.weights:
            if weight.value is not None:
                weight.captured[id(weight.value)] = weight.value
        for weight in stale:
            weight.set_uncached()
        self.memo = {}

    def _wait_for_readers(self) -> None:
        """Wait for kernels on other streams, which may still be reading a value that is about to be freed."""
        for device in self._accelerators:
            if not device.is_capturing():
                device.synchronize()

    def clear(self) -> None:
        """Free the values. The next call derives them again."""
        with REBUILDING:
            self._watch = None
            if any(weight.value is not None for weight in self.weights):
                self._wait_for_readers()
            for weight in self.weights:
                weight.set_uncached()
                weight.keeps_changing = False
            self.memo, self._per_call, self._churn = {}, threading.local(), _Churn()


class WeightCache:
    """The prepacked weights of one graph. Calling it brings all of them up to date.

    Args:
        root: The module that the graph belongs to.
        mode: True, False or ``"frozen"``.
        for_one_layer: Whether it serves a layer that is being tried by itself.

    Attributes:
        sections: In the graph's order. Layers add their weights to the last.
    """

    def __init__(self, root: nn.Module, mode: CacheMode = True, for_one_layer: bool = False) -> None:
        self._root, self._mode, self.for_one_layer = root, mode, for_one_layer
        self.enabled, self.frozen = bool(mode), mode == FROZEN
        self.sections = [Section(root, mode)]

    def __bool__(self) -> bool:
        return any(section.weights for section in self.sections)

    def __call__(self) -> None:
        for section in self.sections:
            section()

    def start_section(self) -> Section:
        """Start a section for the layers after a hook or other code that may write to their weights. Returns it."""
        self.sections.append(Section(self._root, self._mode))
        return self.sections[-1]

    def _weights(self) -> list[PrepackedWeight]:
        return [weight for section in self.sections for weight in section.weights]

    @property
    def rebuilds(self) -> int:
        """How many values have been derived and cached."""
        return sum(section.rebuilds for section in self.sections)

    @property
    def is_captured(self) -> bool:
        """Whether a CUDA graph reads these values, and so may be replayed without calling the cache."""
        return any(weight.captured for weight in self._weights())

    def clear(self) -> None:
        """Free the values. The next call derives them again."""
        for section in self.sections:
            section.clear()

    def nbytes(self) -> int:
        """Return the size of the cached values."""
        return sum(weight.nbytes() for weight in self._weights())
