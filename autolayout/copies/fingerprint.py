"""Record a model's state, in order to tell later whether anything has changed it."""

from __future__ import annotations

import io
import logging
import random
import types
import zlib
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from autolayout import private
from autolayout.core import objects
from autolayout.core.modules import Replacement
from autolayout.weights import memory

logger = logging.getLogger(__name__)
_MISSING = object()


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """The state of everything that a model reaches through its attributes, by path."""

    entries: dict[str, Any]
    tensors: frozenset[str]
    alive: list[Any]  # the objects that the entries name by id

    def difference(self, later: Fingerprint) -> str | None:
        """Return the first thing that differs in a later fingerprint of the same model, or None."""
        for path in {**self.entries, **later.entries}:
            before, after = self.entries.get(path, _MISSING), later.entries.get(path, _MISSING)
            if before != after:
                what = "tensor" if path in self.tensors | later.tensors else "attribute"
                verb = "was added" if before is _MISSING else "was removed" if after is _MISSING else "changed"
                return f"the {what} {path.lstrip('.')!r} {verb}"
        return None


def _tensor_state(tensor: torch.Tensor) -> tuple:
    if nn.parameter.is_lazy(tensor):
        return ()
    state = tensor.dtype, tensor.device, tensor.requires_grad, private.version(tensor)
    if not (memory.is_plain(tensor) and memory.holds_its_values(tensor)):
        return state
    return *state, tensor.shape, tensor.stride(), private.storage_id(tensor), memory.checksum(tensor)


def _position(value: Any, depth: int = 0) -> Any:
    """Return the plain values in an iterator's state, which change when it advances."""
    kind = type(value)
    if kind in objects.ATOMS:
        return repr(value)
    if depth > 3:
        return None
    if kind is types.GeneratorType:
        frame = value.gi_frame
        return frame and (frame.f_lasti, [_position(item, depth + 1) for item in frame.f_locals.values()])
    if kind is tuple:
        return [_position(item, depth + 1) for item in value]
    if kind is list:
        return len(value)
    if not hasattr(kind, "__next__") or objects.allocator(kind) is not None:
        return None
    try:
        return _position(objects.recipe(value)[1:], depth)
    except TypeError as error:
        logger.debug("a %s does not tell its position", kind.__name__, exc_info=error)
        return None


def _hidden_state(value: Any) -> Any:
    """Return the state that C code keeps for an object, where it can be read."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return _tensor_state(value)
    if issubclass(kind, torch.Generator):
        return value.get_state().tolist()
    if issubclass(kind, np.ndarray):
        return value.shape, zlib.crc32(value.tobytes())
    if kind is np.random.Generator:
        return repr(value.bit_generator.state)
    if kind is np.random.RandomState:
        _, key, *rest = value.get_state()
        return key.tobytes(), rest
    if kind is random.Random:
        return value.getstate()
    if kind is bytearray:
        return bytes(value)
    if issubclass(kind, io.IOBase):
        return None
    return _position(value) if hasattr(kind, "__next__") else None


def _members(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        grad = [(".grad", value.grad)] if value.is_leaf else []
        return grad + [(f".{name}", item) for name, item in objects.attributes(value).items()]
    if objects.is_service(kind) or issubclass(kind, (RemovableHandle, Replacement)):
        return []
    members = []
    if objects.allocator(kind) is not None:
        state = objects.attributes(value)
        if issubclass(kind, nn.Module):
            for table in [state.pop(name, {}) for name in private.MODULE_TABLES]:
                members += [(f".{name}", item) for name, item in table.items()]
        elif objects.has_worker(state):
            return []
        members += [(f".{name}", item) for name, item in state.items()]
    for key, item in objects.items(value):
        members.append((f"[{key!r}]" if type(key) in objects.ATOMS else f"[<{id(key):x}>]", item))
    return members


def fingerprint(model: Any) -> Fingerprint:
    """Return the state of a model or of a sample: attributes at any depth, hooks, tensors and their gradients.

    It reads each tensor once and copies none. It does not look into functions, classes or threads, which the program
    around the model is free to change.
    """
    entries: dict[str, Any] = {}
    tensors, seen = set(), {}
    pending = deque([("", model)])
    while pending:
        path, value = pending.popleft()
        kind = type(value)
        if kind in objects.ATOMS:
            entries[path] = kind, value if value == value else "nan"
        elif id(value) in seen:
            entries[path] = id(value)
        else:
            seen[id(value)] = value
            entries[path] = id(value), kind, _hidden_state(value)
            if issubclass(kind, torch.Tensor):
                tensors.add(path)
            pending += [(path[-200:] + label, item) for label, item in _members(value)]
    return Fingerprint(entries, frozenset(tensors), list(seen.values()))
