"""One prepacked weight: a value that is computed from a layer's weights alone, such as a folded or packed copy."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from autolayout import devices, private
from autolayout.core.arguments import tensors_in
from autolayout.weights import memory

Source = tuple[str, Callable[[], torch.Tensor]]  # the path of the module that owns a tensor, and a function to read it


class Reading:
    """The sources of one prepacked weight at one moment, and how a write to each would be noticed.

    Args:
        tensors: The sources.
        frozen: Whether a version counter may stand for a tensor's bytes.

    Attributes:
        tensors: The sources.
        aliases: Tensors over the memory that the sources had. They keep it alive, whatever is assigned to ``.data``.
        accelerators: The sources' devices, other than the host.
        is_readable: Whether all the sources are plain tensors that hold their values.
        can_watch: Whether every write can be noticed without waiting for a device.
        by_version: For each source, whether its version counter is compared, rather than its bytes.
    """

    def __init__(self, tensors: list[torch.Tensor], frozen: bool) -> None:
        self.tensors = tensors
        places = [devices.of(tensor.device) for tensor in tensors]
        self.accelerators = {place for place in places if not place.is_host}
        self.by_version = [frozen and not tensor.is_inference() for tensor in tensors]
        self.versions = list(map(private.version_counter, self.counted(tensors)))
        self.aliases = [tensor.detach() for tensor in tensors if memory.is_plain(tensor)]
        self.is_readable = len(self.aliases) == len(tensors) and all(map(memory.holds_its_values, self.aliases))
        self.can_watch = self.is_readable and all(place.is_host for place in self.hashed(places))

    def counted(self, items: Sequence[Any]) -> list[Any]:
        """Return, of one item for each source, those of the sources whose version counter is compared."""
        return [item for item, by_version in zip(items, self.by_version, strict=True) if by_version]

    def hashed(self, items: Sequence[Any]) -> list[Any]:
        """Return, of one item for each source, those of the sources whose bytes are compared."""
        return [item for item, by_version in zip(items, self.by_version, strict=True) if not by_version]

    def pieces(self) -> list[memory.Piece]:
        """Return the memory whose bytes are compared."""
        return memory.pieces_of(self.hashed(self.aliases))

    def signature(self) -> tuple:
        """Return all that a value depends on, apart from the bytes of ``pieces``."""
        # A reference to a storage equals another only while that storage lives, however addresses are reused.
        places = [(weakref.ref(t.untyped_storage()), private.address(t)) for t in self.counted(self.aliases)]
        return [(t.shape, t.stride(), t.dtype) for t in self.aliases], self.by_version, places, self.versions


class _Origin(NamedTuple):
    """What a cached value was derived from."""

    signature: tuple
    digests: list[bytes]


class PrepackedWeight:
    """A value in the weight cache. Calling it gives the value, and derives it if none is cached.

    Args:
        derive: Takes one tensor for each source, and returns the value.
        sources: The weights that it depends on.
        live: Takes the same, on the host, and returns a value that reads their memory whenever it is used, or None if
            it cannot. Such a value needs no hash, and stays right while the weights change.
        prefers_live: Whether to use ``live`` even while the weights do not change.

    Attributes:
        value: The value as of the cache's last refresh, or None if there is none to keep.
        origin: What ``value`` was derived from. None if it is a live one, or may be out of date.
        keeps_changing: Whether its weights have lately changed too often for deriving it to pay.
    """

    def __init__(
        self,
        derive: Callable[..., Any],
        sources: Sequence[Source],
        live: Callable[..., Any] | None = None,
        prefers_live: bool = False,
    ) -> None:
        self.derive, self.sources, self.live, self.prefers_live = derive, sources, live, prefers_live
        self.value: Any = None
        self.origin: _Origin | None = None
        self.keeps_changing = False
        self.captured: dict[int, Any] = {}  # values whose addresses a CUDA graph holds, by their id

    def __call__(self) -> Any:
        value = self.value
        return self.derive(*self.read()) if value is None else value

    def read(self) -> list[torch.Tensor]:
        """Return its sources as they are now."""
        return [read() for _, read in self.sources]

    def is_current(self, reading: Reading) -> bool:
        """Return whether its value was derived from the weights as they are now."""
        origin = self.origin
        if origin is None or origin.signature != reading.signature():
            return False
        return memory.comparison(reading.pieces(), origin.digests)()

    def update(self, reading: Reading) -> None:
        """Derive its value again."""
        self.origin = None
        # The value and the digests come from one private copy, so they agree whatever is written meanwhile.
        copies = list(map(memory.copy_memory, reading.aliases))
        origin = _Origin(reading.signature(), memory.digests_of(memory.pieces_of(reading.hashed(copies))))
        versions = list(map(private.version, reading.tensors))
        self.value = value = self.derive(*copies)
        for held in self.captured.values():
            _overwrite(held, value)
        # A user's function may have read the weights themselves instead.
        unchanged = memory.comparison(reading.pieces(), origin.digests)()
        if unchanged and versions == list(map(private.version, reading.tensors)):
            self.origin = origin

    def set_uncached(self, value: Any = None) -> None:
        """Forget the cached value, and use a live one or none in its place."""
        self.origin = None
        self.value = value

    def nbytes(self) -> int:
        """Return the memory that it holds."""
        origin = self.origin
        return _size(self.value) + (0 if origin is None else sum(map(len, origin.digests)))


def _size(value: Any) -> int:
    if isinstance(value, (tuple, list)):
        return sum(map(_size, value))
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    return getattr(value, "nbytes", 0)


def _overwrite(old: Any, new: Any) -> None:
    """Copy a value into an earlier one of the same form."""
    with torch.inference_mode():
        for target, source in zip(tensors_in(old), tensors_in(new), strict=False):
            alike = (target.shape, target.dtype, target.device) == (source.shape, source.dtype, source.device)
            if alike and private.address(target) != private.address(source):
                target.copy_(source)
