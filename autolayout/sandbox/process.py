"""The state of the process that running a model could change, and the other processes that it could call."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import distributed, nn

from autolayout import private
from autolayout.errors import InputError


@contextlib.contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else [], device_type="cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def seed(device: torch.device, number: int = 0) -> None:
    """Seed only what ``generators_kept`` restores; torch.manual_seed would reach every GPU."""
    random.seed(number)
    np.random.seed(number)
    torch.default_generator.manual_seed(number)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(number)


def release_memory(collect: bool) -> None:
    """Hand back what one stage freed, so that the next one's peak does not come on top. ``collect`` frees cycles."""
    if collect:
        gc.collect()
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    if trim is not None:
        trim(0)


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


@contextlib.contextmanager
def _local_batch_norm() -> Iterator[None]:
    """Keep SyncBatchNorm to this rank's batch, on this thread. Patching instances would change what graphs assume."""
    shared, thread = nn.SyncBatchNorm.forward, threading.get_ident()

    @functools.wraps(shared)
    def forward(self: nn.SyncBatchNorm, input: torch.Tensor) -> torch.Tensor:
        local = super(nn.SyncBatchNorm, self).forward if threading.get_ident() == thread else None
        return local(input) if local else shared(self, input)

    nn.SyncBatchNorm.forward = forward  # type: ignore[method-assign]
    try:
        yield
    finally:
        nn.SyncBatchNorm.forward = shared  # type: ignore[method-assign]


def no_collectives() -> contextlib.AbstractContextManager[Any]:
    """Raise before a collective starts. Ranks run a model different numbers of times, so one would hang."""
    if not is_distributed():
        return contextlib.nullcontext()

    class Refuse(private.dispatch_mode_class()):  # type: ignore[misc]
        def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
            if "c10d" in func.namespace:
                raise InputError(
                    f"the model communicates with other ranks ({func}), which would hang while it is measured. "
                    "Optimize the submodules that do not, such as its backbone."
                )
            return func(*args, **(kwargs or {}))

    return Refuse()


@contextlib.contextmanager
def sandbox(device: torch.device) -> Iterator[None]:
    """Whatever the caller's grad, autocast and inference modes, start from none of them, and give them back."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(generators_kept(device))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if is_distributed():
            stack.enter_context(_local_batch_norm())
        yield
