"""Measure what skipping zeros gains on this processor. csrc/common/sparse.c then decides for each block of pixels.

Both products give the same results, so a noisy measurement can only cost time.
"""

from __future__ import annotations

import ctypes
import functools
import math
import time

import numpy as np

from autolayout.implementations.native import abi, library

_ROWS, _DEPTH, _ROUNDS = 96, 256, 5
_MARGIN = 1.12  # real layers gain less, since their data is not in the cache


def _aligned_ones(count: int) -> np.ndarray:
    memory = np.ones(count + 16, np.float32)
    return memory[-memory.ctypes.data // 4 % 16 :][:count]


@functools.cache
def half_zero_time() -> float:
    """Return how long the sparse product takes for inputs that are half zeros, where the dense one takes 1."""
    outputs = 2 * abi.MOST_SPARSE_VECTORS * library.lanes()
    x, weights, out = map(_aligned_ones, (_ROWS * _DEPTH, _DEPTH * outputs, _ROWS * outputs))
    x[np.random.default_rng(0).random(len(x)) < 0.5] = 0
    row, tap = (1, 1, _ROWS), abi.Extent()
    call = abi.Call(((out.ctypes.data, 0, outputs), (x.ctypes.data, 0, _DEPTH)), images=1, threads=1)
    product = abi.Conv(
        in_=row, out=row, stride=(1, 1, 1), out_step=(0, 0, 1), offsets=ctypes.addressof(tap), taps=1, end_tap=1,
        groups=1, depth=_DEPTH, outputs=outputs, weights=weights.ctypes.data, bias=weights.ctypes.data, block=_ROWS,
        parts=1, chunk_taps=1, chunk_depth=_DEPTH,
    )  # fmt: skip

    def seconds(assumed: float) -> float:
        product.half_zero_time = assumed
        start = time.perf_counter()
        library.function("al_conv")(ctypes.addressof(call), ctypes.addressof(product))
        return time.perf_counter() - start

    sparse, dense = map(min, zip(*[(seconds(0), seconds(math.inf)) for _ in range(_ROUNDS)], strict=True))
    return _MARGIN * sparse / dense if sparse and dense else math.inf  # a test may have stopped the clock
