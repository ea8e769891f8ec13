"""Repeat a model's random draws from run to run, and leave the global generators as they were found.

Those generators belong to the whole process. Seeding or restoring one would make another thread, such as a data loader,
draw the same numbers twice. So while other threads live, the model's operators are given private generators instead.
"""

from __future__ import annotations

import contextlib
import contextvars
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from autolayout import devices, private


class _PrivateDraws(private.dispatch_mode_class()):  # type: ignore[misc]
    """Has this thread's random operators draw from generators of its own."""

    changes_no_operator = True  # so graphs may run under it

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        shared = devices.of(device).generators()
        self.generators = {each.device.type: torch.Generator(each.device) for each in shared}
        self.is_needed = False  # until something draws

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let ``torch.compile`` compile under it. Otherwise a compiled plan would be checked without being run."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        given = private.default_arguments(func)
        given.update(zip(list(given), args, strict=False), **kwargs)
        place = given.get("device") or next((item.device for item in args if isinstance(item, torch.Tensor)), "cpu")
        generator = self.generators.get(torch.device(place).type)
        is_off = given.get("dropout_p") == 0 or given.get("train") is False or given.get("training") is False
        if generator is None or is_off or given.get("generator") is not None:
            return func(*args, **kwargs)
        self.is_needed = True
        if func is torch.ops.aten.native_dropout.default:  # which takes no generator
            keep = 1 - given["p"]
            mask = torch.empty_like(given["input"], dtype=torch.bool).bernoulli_(keep, generator=generator)
            return given["input"] * mask * (1 / keep if keep else 0.0), mask
        named = {name: given[name] for name in [*list(given)[: len(args)], *kwargs]}
        for overload in (func, *(getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads())):
            if private.default_arguments(overload).keys() == {*given, "generator"}:
                return overload(**{**named, "generator": generator})
        rates = {name: 0.0 for name in ("dropout_p", "dropout") if name in named}
        return func(**{**named, **rates})  # fused attention and RNNs cannot be given one, so they drop nothing


_private: contextvars.ContextVar[_PrivateDraws | None] = contextvars.ContextVar("autolayout_draws", default=None)


def is_only_thread() -> bool:
    """Return whether no other thread could notice a change to the state of the process."""
    return threading.active_count() == 1


def _generators(device: torch.device) -> list[torch.Generator]:
    mode = _private.get()
    return devices.of(device).generators() if mode is None else list(mode.generators.values())


@contextlib.contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    """Keep the draws that the block makes inside ``own_draws`` from showing in the global generators."""
    with contextlib.ExitStack() as stack:
        if is_only_thread():
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            for generator in devices.of(device).generators():
                stack.callback(generator.set_state, generator.get_state())
        elif _private.get() is None:
            stack.callback(_private.reset, _private.set(_PrivateDraws(device)))
        yield


@contextlib.contextmanager
def own_draws(is_first_run: bool = False) -> Iterator[None]:
    """Run code that may draw from torch's generators.

    Args:
        is_first_run: Whether that code has not run before. Otherwise the block costs nothing unless some code drew.
    """
    mode = _private.get()
    with mode if mode is not None and (mode.is_needed or is_first_run) else contextlib.nullcontext():
        yield


def seed(device: torch.device) -> None:
    """Seed the generators that the model draws from. ``torch.manual_seed`` would reach every GPU."""
    for generator in _generators(device):
        generator.manual_seed(0)


def random_state(device: torch.device) -> list[bytes]:
    """Return a value that is equal after two seeded runs if they drew the same amount from each generator."""
    return [generator.get_state().numpy().tobytes() for generator in _generators(device)]
