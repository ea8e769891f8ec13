"""The state of the process that running a model could change, and the other processes that it could call."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed, nn

from autolayout import devices, private
from autolayout.core.modules import Replacement, own_method
from autolayout.errors import InputError
from autolayout.profiling import session
from autolayout.rewrite import listeners
from autolayout.rewrite.methods import current_call
from autolayout.sandbox.generators import generators_kept

_ALLOCATIONS_PER_COLLECTION = 30_000


def release_memory(thoroughly: bool) -> None:
    """Free recent reference cycles, and return free memory to the system. ``thoroughly`` frees all, which is slow."""
    gc.collect(2 if thoroughly else 1)
    devices.HOST.release_memory()


@contextlib.contextmanager
def _fewer_collections() -> Iterator[None]:
    """Run Python's automatic garbage collection less often, for the length of the block.

    Copies and graphs are millions of small objects, and at the usual rate scanning them takes a fifth of the run.
    The stages collect by themselves where much memory is at stake.
    """
    before = gc.get_threshold()
    if 0 < before[0] < _ALLOCATIONS_PER_COLLECTION:
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)


def is_distributed() -> bool:
    """Return whether this process is a rank of a process group."""
    return distributed.is_available() and distributed.is_initialized()


class _Unsynchronized(nn.SyncBatchNorm):
    """Takes SyncBatchNorm's place among a module's classes, so that a subclass's ``super().forward`` is local too."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super(nn.SyncBatchNorm, self).forward(input)


class _LocalForward(Replacement):
    """The ``forward`` of a SyncBatchNorm in a throwaway copy. Its class differs only during a call."""

    def __init__(self, module: nn.SyncBatchNorm) -> None:
        self.own_forward, self.__wrapped__ = own_method(module), module.forward
        self._module, self._own_class = module, type(module)
        self._local_class: type = _Unsynchronized
        if self._own_class is not nn.SyncBatchNorm:
            self._local_class = type(self._own_class.__name__, (self._own_class, _Unsynchronized), {})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module
        module.__class__ = self._local_class
        try:
            forward = self.own_forward or functools.partial(type(module).forward, module)
            return forward(*args, **kwargs)
        finally:
            module.__class__ = self._own_class


def keep_batch_norm_local(copy: nn.Module) -> None:
    """Make a throwaway copy's SyncBatchNorm layers use this rank's batch alone, so that they wait for no other rank.

    Call it once the copy is in its mode. A further copy does not inherit the change.
    """
    if not is_distributed():
        return
    for module in copy.modules():
        if isinstance(module, nn.SyncBatchNorm) and module.training:
            vars(module)["forward"] = _LocalForward(module)


def no_collectives() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which a collective raises InputError before it starts.

    Ranks run a model different numbers of times, so it would hang.
    """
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
    """Leave the caller's grad, autocast and inference modes, checkpoint and ``coverage`` for the length of the block.

    Raises:
        InputError: The device's stream is being captured into a graph.
    """
    if devices.of(device).is_capturing():
        raise InputError(
            "a CUDA graph is being captured, but autolayout has to run and time the model; "
            "optimize it before the capture, and capture the result"
        )
    with contextlib.ExitStack() as stack:
        stack.enter_context(devices.of(device).selected())
        stack.enter_context(generators_kept(device))
        stack.enter_context(session.remembering())
        stack.enter_context(_fewer_collections())
        stack.enter_context(listeners.muted())
        stack.enter_context(private.without_saved_tensor_hooks())
        stack.callback(current_call.reset, current_call.set(None))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        yield
