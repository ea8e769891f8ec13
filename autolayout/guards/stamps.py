"""Tell that many objects are as they were by reading words of their memory, all in one NumPy call.

Each reader returns a stamp, which equals an earlier one only if nothing has changed in between. A stamp that differs
proves nothing, and the caller then asks the objects themselves. Where the layout is not as expected, no two are equal.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from autolayout import private
from autolayout.core.arguments import PLAIN_TENSORS
from autolayout.core.prefetch import address_prefetcher

Reader = Callable[[], object]

_WORD = 8  # bytes
_CLASS_OFFSET, _VERSION_OFFSET = 8, 24  # of ob_type in PyObject, and of ma_version_tag in PyDictObject
_IS_CPYTHON = sys.implementation.name == "cpython" and object.__basicsize__ == 2 * _WORD
_INLINE_DIMS = 5  # a tensor with more keeps its sizes elsewhere
# So many words lie within a TensorImpl, a StorageImpl and an AutogradMeta, or at worst run into the heap's next block.
_TENSOR_WORDS, _STORAGE_WORDS, _AUTOGRAD_WORDS = 24, 9, 20
_FIRST_FIELD = 2  # the words before it hold the table of virtual functions, and reference counts


def _word_reader(addresses: Iterable[int], kept: object) -> Callable[[], bytes]:
    ordered = np.unique(np.fromiter(addresses, np.int64))
    if not len(ordered):
        return bytes
    start = int(ordered[0])
    positions = (ordered - start) // _WORD
    # Only the words at ``positions`` may be read: the rest of this span need not even be mapped. So the array is kept
    # in a closure, where nothing will print or copy it.
    span = np.ctypeslib.as_array((ctypes.c_uint64 * (int(positions[-1]) + 1)).from_address(start))

    fetch = address_prefetcher(ordered.tolist())

    def read(kept: object = kept) -> bytes:  # the default keeps the objects alive
        fetch()
        return span.take(positions).tobytes()

    return read


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


def _reader(tables: Sequence[dict], objects: Sequence[object]) -> Callable[[], bytes]:
    addresses = [id(table) + _VERSION_OFFSET for table in tables] + [id(value) + _CLASS_OFFSET for value in objects]
    return _word_reader(addresses, (*tables, *objects))


@functools.cache
def is_supported() -> bool:
    """Return whether this Python lays out its objects as expected, and changes a dict's number with each write."""
    if not _IS_CPYTHON or sys.version_info >= (3, 13):
        return False
    table = {"key": 0}
    read = _reader([table], [])
    before = read()
    table["key"] = 1
    return read() != before and _reader([], [table])() == id(dict).to_bytes(_WORD, sys.byteorder)


def stamp_reader(tables: Sequence[dict], objects: Sequence[object] = ()) -> Reader:
    """Return a reader for the writes to some dicts, and the classes of some objects, which the caller keeps alive."""
    if not (tables or objects):
        return bytes
    if is_supported() and all(issubclass(type(table), dict) for table in tables):
        return _reader(tables, objects)
    return object


def body_reader(objects: Sequence[object]) -> Reader:
    """Return a reader for what functions, cells or ``__slots__`` refer to. The caller keeps those values alive."""
    if not _IS_CPYTHON:
        return object if objects else bytes
    size_of = type.__dict__["__basicsize__"].__get__
    bodies = (range(id(value) + 2 * _WORD, id(value) + size_of(type(value)), _WORD) for value in objects)
    return _word_reader((address for body in bodies for address in body), tuple(objects))


class _TensorLayout(NamedTuple):
    """The words that matter, by their positions."""

    pointer: int  # in the Python object, to the TensorImpl
    tensor: range  # in that
    autograd_pointer: int  # in that too
    requires_grad: list[int]  # in the AutogradMeta
    storage: range  # in the StorageImpl


def _changed_by(change: Callable[[], object], address: int, count: int) -> list[int]:
    """Return the words that a change alters. Raises LookupError if there are none."""
    before = _words(address, count)
    change()
    found = [at for at, word in enumerate(_words(address, count)) if at >= _FIRST_FIELD and word != before[at]]
    if not found:
        raise LookupError("the change does not show")
    return found


def _find_layout() -> _TensorLayout:
    """Change a tensor in each way that matters, and see where that shows. Raises LookupError if one does not."""
    x, other = (torch.empty(600, dtype=torch.float32, device="cpu") for _ in range(2))
    pointer, body = _words(id(x), 4).index(private.cpp_address(x)), private.cpp_address(x)
    changes: list[Callable[[], object]] = [functools.partial(x.as_strided_, [2] * _INLINE_DIMS, [1] * _INLINE_DIMS)]
    for dim in range(_INLINE_DIMS):
        sizes = [3] * (dim + 1) + [2] * (_INLINE_DIMS - dim - 1)
        for strides in ([7] * dim + [1] * (_INLINE_DIMS - dim), [7] * (dim + 1) + [1] * (_INLINE_DIMS - dim - 1)):
            changes.append(functools.partial(x.as_strided_, sizes, strides))
    changes += [
        lambda: x.as_strided_(x.shape, x.stride(), 1),
        lambda: setattr(x, "data", other.as_strided(x.shape, x.stride(), 1)),
        lambda: setattr(x, "data", x.view(torch.int32)),
        lambda: setattr(x, "data", x.view(torch.float32)),
        lambda: setattr(x, "data", private.with_negative_bit(x)),
    ]
    last = max(at for change in changes for at in _changed_by(change, body, _TENSOR_WORDS))
    (autograd_pointer,) = _changed_by(x.requires_grad_, body, _TENSOR_WORDS)
    autograd = _words(body, _TENSOR_WORDS)[autograd_pointer]
    flag = _changed_by(lambda: x.requires_grad_(False), autograd, _AUTOGRAD_WORDS)
    storage = other.untyped_storage()
    resized = _changed_by(lambda: storage.resize_(4000), private.cpp_address(storage), _STORAGE_WORDS)
    fields = _words(private.cpp_address(storage), max(resized) + 1)[_FIRST_FIELD:]
    fields.index(storage.data_ptr()), fields.index(4000)
    tensor = range(_FIRST_FIELD, max(last, autograd_pointer) + 1)
    return _TensorLayout(pointer, tensor, autograd_pointer, flag, range(_FIRST_FIELD, max(resized) + 1))


@functools.cache
def tensor_layout() -> _TensorLayout | None:
    """Return where this torch keeps a tensor's metadata, or None if that could not be found out."""
    if not _IS_CPYTHON:
        return None
    try:
        with torch.inference_mode(False), torch.no_grad(), private.without_modes():
            return _find_layout()
    except (LookupError, ValueError, RuntimeError):
        return None


def tensor_check(
    tensors: Sequence[torch.Tensor], storages: Sequence[torch.UntypedStorage], ask: Callable[[], bool]
) -> Callable[[], bool]:
    """Return a faster form of ``ask``, which it calls only after something that it may look at has changed.

    That is the tensors' sizes, strides, offsets, dtypes, devices, ``requires_grad`` and storages, and the addresses and
    sizes of ``storages``.
    """
    layout = tensor_layout()
    is_plain = all(type(t) in PLAIN_TENSORS and t.layout == torch.strided and not t.is_nested for t in tensors)
    if layout is None or not is_plain or any(tensor.dim() > _INLINE_DIMS for tensor in tensors):
        return ask
    known: list[tuple[Reader, object]] | None = None

    def holds() -> bool:
        nonlocal known
        # In this order: each stamp holds the pointers to the memory that the next one reads.
        if known is not None and all(read() == stamp for read, stamp in known):
            return True
        known, stamps = None, [(read, read()) for read in _tensor_readers(layout, tensors, storages)]
        if not ask():
            return False
        known = stamps
        return True

    return holds


def _tensor_readers(
    layout: _TensorLayout, tensors: Sequence[torch.Tensor], storages: Sequence[torch.UntypedStorage]
) -> list[Reader]:
    bodies = list(map(private.cpp_address, tensors))
    metas = _word_reader((body + _WORD * layout.autograd_pointer for body in bodies), None)()
    inner = [
        meta + _WORD * at for meta in np.frombuffer(metas, np.uint64).tolist() if meta for at in layout.requires_grad
    ]
    inner += [private.cpp_address(storage) + _WORD * at for storage in storages for at in layout.storage]
    return [
        _word_reader((id(tensor) + _WORD * layout.pointer for tensor in tensors), tuple(tensors)),
        _word_reader((body + _WORD * at for body in bodies for at in layout.tensor), None),
        _word_reader(inner, tuple(storages)),
    ]
