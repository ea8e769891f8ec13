"""Decide whether Triton's kernels can run here, for which types, and how long they may take to compile.

Triton is imported only when the first is asked. Compiling is counted apart from the time for measuring.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import logging
import os
import shutil
import threading
import time
from collections.abc import Iterable, Iterator

import torch
from torch.torch_version import TorchVersion

from autolayout.errors import brief, swallowed

logger = logging.getLogger(__name__)
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# The keys of epilogue.ACTIVATIONS that kernels/activations.py computes.
ACTIVATIONS = frozenset(
    "none relu hardtanh leaky_relu elu gelu gelu_tanh silu mish hardswish hardsigmoid sigmoid tanh".split()  # noqa: SIM905
)
WIDEST_GROUP = 2048  # channels; one program holds a whole group in its registers
_OLDEST_TRITON = "3.6"
COMPILE_LIMIT_S = 60.0


@functools.cache
def why_no_triton() -> str | None:
    """Return why no Triton kernel can be launched in this process, or None if they can."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    try:
        triton = importlib.import_module("triton")
        if TorchVersion(triton.__version__) < _OLDEST_TRITON:
            return f"it needs Triton {_OLDEST_TRITON} or later, and this is {triton.__version__}"
        if triton.knobs.runtime.interpret:
            return None
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        if triton.knobs.build.impl is None and not any(map(shutil.which, compilers)):
            return f"Triton needs a C compiler to launch kernels, and there is no {' or '.join(compilers)}"
        triton.runtime.driver.active.get_current_target()  # builds Triton's launcher, which also needs Python.h
    except Exception as error:
        swallowed(logger, error, "starting Triton")
        return f"Triton cannot start: {brief(error)}"
    return None


def why_not_these(dtypes: Iterable[torch.dtype]) -> str | None:
    """Return the reason to decline a layer that has tensors of these types, or None."""
    return None if set(dtypes) <= set(DTYPES) else "it is for float16, bfloat16 and float32 only"


_lock = threading.Lock()
_spent_s = 0.0  # by all threads: on CUDA a backward pass, which compiles too, runs on autograd's own


class _Limit(threading.local):
    """Applies to one thread, so that a model which another thread is running is never refused its kernels."""

    ceiling_s = float("inf")


_limit = _Limit()


class CompileBudgetError(RuntimeError):
    """A kernel would have to be compiled, and the time for that is used up."""


def seconds_compiling() -> float:
    """Return the time that this process has spent compiling."""
    return _spent_s


@contextlib.contextmanager
def compile_limit() -> Iterator[None]:
    """Allow this block ``COMPILE_LIMIT_S`` seconds of compiling. Compiled kernels stay usable after that."""
    before, _limit.ceiling_s = _limit.ceiling_s, _spent_s + COMPILE_LIMIT_S
    try:
        yield
    finally:
        _limit.ceiling_s = before


@contextlib.contextmanager
def compiling(name: str) -> Iterator[None]:
    """Count the block's time as spent on compiling the named kernel.

    Raises:
        CompileBudgetError: If this thread is inside ``compile_limit``, and the time is used up.
    """
    global _spent_s
    if _spent_s >= _limit.ceiling_s:
        raise CompileBudgetError(f"{name} is not compiled yet, and compiling has used up its {COMPILE_LIMIT_S:g} s")
    start = time.perf_counter()
    try:
        yield
    finally:
        seconds = time.perf_counter() - start
        logger.debug("compiling %s took %.2f s", name, seconds)
        with _lock:
            _spent_s += seconds
