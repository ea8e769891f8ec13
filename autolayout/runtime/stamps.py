"""Tell in one pass over memory that no dict among thousands was written, and that no object changed its class.

Up to Python 3.12, every dict holds a number that changes with each write to it (PEP 509), and every object holds the
address of its class. Reading these with NumPy costs a tenth of asking each object in turn, which matters because a
model has about eight dicts for each of its modules. Where they cannot be read, the callers ask each object instead.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence

import numpy as np

_WORD = 8  # bytes
_CLASS_OFFSET, _VERSION_OFFSET = 8, 24  # of ob_type in PyObject, and of ma_version_tag in PyDictObject


def _reader(tables: Sequence[dict], objects: Sequence[object]) -> Callable[[], bytes]:
    kept = (*tables, *objects)
    addresses = [id(table) + _VERSION_OFFSET for table in tables] + [id(value) + _CLASS_OFFSET for value in objects]
    start = min(addresses)
    positions = (np.sort(addresses) - start) // _WORD
    # Only the words at ``positions`` may be read: the rest of this span need not even be mapped. So the array is kept
    # in a closure, where nothing will print or copy it.
    span = np.ctypeslib.as_array((ctypes.c_uint64 * (int(positions[-1]) + 1)).from_address(start))

    def read(kept: object = kept) -> bytes:  # the default keeps the objects alive
        return span.take(positions).tobytes()

    return read


@functools.cache
def is_supported() -> bool:
    """Return whether this Python lays out its objects as expected, and changes a dict's number with each write."""
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 13) or object.__basicsize__ != 2 * _WORD:
        return False
    table = {"key": 0}
    read = _reader([table], [])
    before = read()
    table["key"] = 1
    return read() != before and _reader([], [table])() == id(dict).to_bytes(_WORD, sys.byteorder)


def stamp_reader(tables: Sequence[dict], objects: Sequence[object] = ()) -> Callable[[], object]:
    """Return a function whose result, a stamp, equals an earlier one only if nothing has changed in between.

    Where stamps cannot be read, no result equals another.

    Args:
        tables: The dicts whose writes count.
        objects: The objects whose class counts. The caller keeps their present classes alive.
    """
    if not (tables or objects):
        return bytes
    if is_supported() and all(issubclass(type(table), dict) for table in tables):
        return _reader(tables, objects)
    return object
