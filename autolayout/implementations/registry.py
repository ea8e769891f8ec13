"""The registry of ways to compute a layer. The built-in implementations use the same ``register`` as a user's."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from autolayout.errors import InputError
from autolayout.layers.implementation import DEVICES, MODES, NATIVE_CALLS, OPERATORS, Implementation, Pattern
from autolayout.layers.site import Site
from autolayout.plan.records import CHANNELS_LAST, LAYOUTS, TORCH

_entries: list[Implementation] = []  # in order of preference
_serials = itertools.count(1)


def _subset(what: str, given: str | Sequence[str], allowed: tuple[str, ...]) -> tuple[str, ...]:
    items = (given,) if isinstance(given, str) else tuple(given)
    if not items or not set(items) <= set(allowed):
        raise InputError(f"{what} must be some of {', '.join(allowed)}, not {given!r}")
    return items


def _module_types(layers: Any) -> tuple[type, ...]:
    kinds = tuple(layers) if isinstance(layers, (tuple, list)) else (layers,)
    if not kinds or not all(isinstance(kind, type) and issubclass(kind, nn.Module) for kind in kinds):
        raise InputError(f"layers must be an nn.Module class, a sequence of them or a Pattern, not {layers!r}")
    return kinds


def _add(entry: Implementation) -> Implementation:
    if entry.name == TORCH or any(other.name == entry.name for other in _entries):
        raise InputError(f"the name {entry.name!r} is taken; unregister it or choose another")
    _entries[:] = sorted([*_entries, entry], key=lambda other: -other.serial)
    return entry


def register(
    name: str | Implementation,
    layers: type[nn.Module] | Sequence[type[nn.Module]] | Pattern | None = None,
    build: Callable[[Site], Callable[..., Any]] | None = None,
    *,
    layouts: str | Sequence[str] = CHANNELS_LAST,
    devices: str | Sequence[str] = DEVICES,
    modes: str | Sequence[str] = MODES,
    check: Callable[[Site], str | None] | None = None,
    default: bool | str | Sequence[str] = True,
    purpose: str = "Registered by the user.",
    available: Callable[[], str | None] | None = None,
    tune: Callable[[Site, int], str] | None = None,
    overwrites: bool = False,
    converts_input: bool = False,
    supersedes: bool = False,
    unseen_us: float = 0.0,
    join: Callable[..., Callable[..., Any]] | None = None,
    taped_as: str | None = None,
) -> Implementation:
    """Offer another way to compute some layers. Where nothing is timed, the latest registration is preferred.

    Args:
        name: A Python identifier, by which plans, pickles and ``pin=`` refer to it. Or, with no other argument, what
            ``unregister`` returned, which is put back in its old place.
        layers: A module class, a sequence of classes that each feed the next, or a Pattern of operations.
        build: Takes a Site and returns the kernel: a function from the values of ``site.inputs`` to the result.
        layouts: What the kernel takes and returns: ``"channels_last"``, ``"original"`` or both.
        devices: ``"cpu"``, ``"cuda"`` or both.
        modes: ``"inference"``, ``"training"`` or both.
        check: Takes a Site and returns None, or the reason to decline it.
        default: If False, it is used only where it is timed faster, or pinned. Device types make it a default
            on those only.
        purpose: One sentence for the report.
        available: Returns None, or why it cannot run on this machine. It is called only once a layer matches on one
            of ``devices``, so this is the place to import an optional library.
        tune: Takes a Site and a number of rounds, times its own options, and returns the best as text. The text is
            stored in the plan, and ``build`` gets it as ``site.tuning``.
        overwrites: The kernel may write to an input for which ``site.owns()`` is true.
        converts_input: The kernel takes its first input in any layout, so no conversion is put before it.
        supersedes: Where it accepts a layer, torch's own operators are not offered in channels_last beside it.
        unseen_us: Microseconds to add to its time: what it costs inside a model, but not when it is timed alone.
        join: Takes a FusionGroup of neighbouring layers whose implementations share this same function, and returns one
            kernel for all of them.
        taped_as: Lets the CPU's training tapes record it once and replay it: ``"operators"`` if it calls the same
            torch operators whatever its inputs' values, and ``"native calls"`` if it also calls the native library.

    Returns:
        The new entry, as ``registered`` lists it.

    Raises:
        ValueError: If the name is taken, or an argument is not of the kind described.

    Example:
        >>> autolayout.register("plain_tanh", nn.Tanh, lambda site: torch.tanh, modes="inference")
    """
    if isinstance(name, Implementation) and layers is None and build is None:
        return _add(name)
    if not isinstance(name, str) or not name.isidentifier() or not name.isascii():
        raise InputError(f"an implementation's name must be an ASCII Python identifier, not {name!r}")
    matcher = layers if isinstance(layers, Pattern) else _module_types(layers)
    if not callable(build) or not all(given is None or callable(given) for given in (check, available, tune, join)):
        raise InputError("build and check must be functions of a site, and available, tune and join functions too")
    entry = Implementation(
        name=name,
        layers=matcher,
        build=build,
        layouts=_subset("layouts", layouts, LAYOUTS),
        devices=_subset("devices", devices, DEVICES),
        modes=_subset("modes", modes, MODES),
        check=check,
        default=bool(default),
        default_on=_subset("default", default, DEVICES) if isinstance(default, (str, Sequence)) else DEVICES,
        converts_input=converts_input,
        tune=tune,
        purpose=purpose,
        overwrites=overwrites,
        supersedes=supersedes,
        unseen_us=unseen_us,
        available=available,
        join=join,
        taped_as=None if taped_as is None else _subset("taped_as", taped_as, (OPERATORS, NATIVE_CALLS))[0],
        serial=next(_serials),
    )
    return _add(entry)


def unregister(name: str) -> Implementation:
    """Remove an implementation, a built-in one too. Models that are already optimized keep it.

    Args:
        name: Its name.

    Returns:
        The entry. ``register(entry)`` puts it back.

    Raises:
        ValueError: If there is none of that name.
    """
    for index, entry in enumerate(_entries):
        if entry.name == name:
            return _entries.pop(index)
    raise InputError(f"no implementation is named {name!r}; there are {', '.join(e.name for e in _entries)}")


def registered() -> tuple[Implementation, ...]:
    """Return every implementation, in order of preference."""
    return tuple(_entries)
