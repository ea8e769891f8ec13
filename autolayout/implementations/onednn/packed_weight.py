"""A weight in the blocked orders that oneDNN wants, which depend on the input's size and the number of threads.

Given a weight that was packed for another size, oneDNN reorders it on every call, with a routine that can take a
hundred times as long as the convolution (torch 2.14). So a packed weight is used only at sizes that it was packed for.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from autolayout import private
from autolayout.core.layout import to_channels_last

_describe_blocking = private.kernel("mkldnn._get_mkldnn_serialized_md.default")

Size = tuple[int, ...]
_Key = tuple[Size, int]  # an input's size, and the number of threads
_MOST_COPIES = 2
_MOST_SIZES = 64  # many sizes can share one copy
# Packing costs as much as several calls, so it waits until a size has been that of 3 of the last 8 unserved calls.
_RECURRENCES, _WINDOW = 3, 8


def _same_blocking(first: torch.Tensor, second: torch.Tensor) -> bool:
    return _describe_blocking is not None and torch.equal(_describe_blocking(first), _describe_blocking(second))


class PackedWeight:
    """One weight, packed for the sizes that recur.

    It never holds more than two packed copies and a plain one, and makes each only when a call needs it. Its
    containers are replaced rather than changed, so threads can share it without a lock.

    Args:
        weight: The weight, in any strides.
        pack: Takes such a weight and an input's size, and returns the weight packed for that size.
        size: The size to pack for at once, or None to wait until one recurs.
        keep_plain: Whether to keep the plain weight throughout, because ``to_dense`` cannot undo ``pack``.
    """

    def __init__(
        self,
        weight: torch.Tensor,
        pack: Callable[[torch.Tensor, Size], torch.Tensor],
        size: Size | None,
        keep_plain: bool = False,
    ) -> None:
        self._pack, self._keep_plain = pack, keep_plain
        self._unserved: tuple[_Key, ...] = ()
        self._by_size: dict[_Key, torch.Tensor] = {}
        if size is not None:
            self._by_size[size, torch.get_num_threads()] = pack(weight, size)
        plain = to_channels_last(weight) if keep_plain or size is None else None
        # The plain weight or None, and the packed ones from the oldest. Always at least one tensor.
        self._copies = plain, tuple(self._by_size.values())

    @property
    def nbytes(self) -> int:
        """The memory that its copies take, apart from oneDNN's padding."""
        plain, packed = self._copies
        return sum(copy.numel() * copy.element_size() for copy in (plain, *packed) if copy is not None)

    def packed_for(self, size: Size) -> torch.Tensor | None:
        """Return the weight packed for an input's size, or None if that size has not recurred yet."""
        key = size, torch.get_num_threads()
        packed = self._by_size.get(key)
        if packed is not None:
            return packed
        self._unserved = unserved = (*self._unserved[1 - _WINDOW :], key)
        return self._add(key) if unserved.count(key) >= _RECURRENCES else None

    def plain(self) -> torch.Tensor:
        """Return the weight as an ordinary channels_last tensor, which is kept until a size recurs."""
        plain, packed = self._copies
        if plain is None:
            plain = to_channels_last(packed[-1].to_dense())
            self._copies = plain, packed
        return plain

    def _add(self, key: _Key) -> torch.Tensor:
        weight = self.plain()
        copies = self._copies[1]
        packed = self._pack(weight, key[0])
        packed = next((copy for copy in copies if _same_blocking(copy, packed)), packed)
        copies = (*(copy for copy in copies if copy is not packed), packed)[-_MOST_COPIES:]
        kept = [(other, copy) for other, copy in self._by_size.items() if any(copy is each for each in copies)]
        self._by_size = dict([*kept, (key, packed)][-_MOST_SIZES:])
        self._copies = weight if self._keep_plain else None, copies
        self._unserved = ()
        return packed
