"""Look at the memory of tensors: where it lies, and whether its bytes are still the same.

Memory is compared in pieces, each by its digest. That is a hash from the native library. Without the library it is a
copy of the piece, because Python compares bytes many times faster than it or torch can hash them.
"""

from __future__ import annotations

import array
import ctypes
import itertools
from collections.abc import Callable, Iterable, Sequence

import torch

from autolayout import devices, private
from autolayout.core.arguments import PLAIN_TENSORS
from autolayout.core.layout import span_of

Piece = tuple[int, int]  # an address on the host, and a number of bytes
HashKernel = Callable[[array.array], bytes]  # from a table of pieces to their hashes

_PIECE_BYTES = 256 << 10  # threads share the work by pieces
_HASH_BYTES = 8
_find_kernel: Callable[[], HashKernel | None] = lambda: None  # noqa: E731


def use_hash_kernel(find: Callable[[], HashKernel | None]) -> None:
    """Hash with the kernel that ``find`` returns, if it returns one. It is not called until a hash is needed."""
    global _find_kernel
    _find_kernel = find


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is an ordinary strided one, with memory of its own."""
    if type(tensor) not in PLAIN_TENSORS or tensor.layout != torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def _span_length(tensor: torch.Tensor) -> int:
    return tensor.numel() if tensor.is_contiguous() else span_of(tensor.shape, tensor.stride())


def holds_its_values(tensor: torch.Tensor) -> bool:
    """Return whether a plain tensor's values are the bytes in its storage, which an offloader may have shrunk."""
    if tensor.is_neg() or tensor.is_conj():
        return False
    end = (tensor.storage_offset() + _span_length(tensor)) * tensor.element_size()
    try:
        return not tensor.numel() or bool(end <= tensor.untyped_storage().nbytes() and private.address(tensor))
    except RuntimeError:  # a wrapper from torch.func has no storage
        return False


def span(tensor: torch.Tensor) -> torch.Tensor:
    """Return the memory from a strided tensor's first element to its last, as a flat view."""
    return tensor.detach().as_strided((_span_length(tensor),), (1,))


def copy_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Return a strided tensor's values with the same strides, gaps and overlaps included, in new memory."""
    if tensor.is_contiguous() and tensor.numel():  # the usual case, and three times as fast
        return tensor.detach().clone()
    return span(tensor).clone().as_strided(tensor.shape, tensor.stride()).detach()


def pieces_of(tensors: Iterable[torch.Tensor], most_bytes: int | None = None) -> list[Piece]:
    """Return the memory of tensors that are on the host and hold their values, or the first ``most_bytes`` of each.

    The pieces may be read only while the tensors' storages are alive and have not been resized or moved.
    """
    pieces = []
    for tensor in tensors:
        start, nbytes = private.address(tensor), _span_length(tensor) * tensor.element_size()
        if most_bytes is not None:
            nbytes = min(nbytes, most_bytes)
        pieces += [(start + at, min(_PIECE_BYTES, nbytes - at)) for at in range(0, nbytes, _PIECE_BYTES)]
    return pieces


def _table(pieces: Iterable[Piece]) -> array.array:
    return array.array("Q", itertools.chain.from_iterable(pieces))


def digests_of(pieces: Sequence[Piece]) -> list[bytes]:
    """Return a digest of each piece, which differs after any change to its bytes."""
    kernel = _find_kernel() if pieces else None
    if kernel is None:
        return [ctypes.string_at(*piece) for piece in pieces]
    hashes = kernel(_table(pieces))
    return [hashes[at : at + _HASH_BYTES] for at in range(0, len(hashes), _HASH_BYTES)]


def comparison(pieces: Sequence[Piece], digests: Sequence[bytes]) -> Callable[[], bool]:
    """Return a function that tells whether the pieces have these digests. It reads a repeated piece once."""
    expected: dict[Piece, bytes] = {}
    for piece, digest in zip(pieces, digests, strict=True):
        if expected.setdefault(piece, digest) != digest:
            return lambda: False
    kernel = _find_kernel() if pieces else None
    if kernel is None:
        copies = list(expected.values())
        views = [(ctypes.c_char * nbytes).from_address(start) for start, nbytes in expected]
        return lambda: all(map(bytes.startswith, copies, views))  # one memcmp for each
    table, wanted = _table(expected), b"".join(expected.values())
    return lambda: kernel(table) == wanted


def checksum(tensor: torch.Tensor) -> object:
    """Return a small value that depends on the bits of a plain tensor, on any device."""
    words = span(tensor).resolve_conj().resolve_neg()
    if devices.of(words.device).is_host and _find_kernel() is not None:
        return digests_of(pieces_of([words]))
    words = words.view({1: torch.int8, 2: torch.int16}.get(words.element_size(), torch.int32))
    # Flipping an even number of sign bits leaves the first sum as it was.
    return int(words.sum(dtype=torch.int32)), int(torch.count_nonzero(words < 0))
