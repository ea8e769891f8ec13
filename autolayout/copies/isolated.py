"""Make throwaway copies of a model or a sample, which can be run and written to without touching the original.

Everything that the original reaches is copied, whatever its type, with these exceptions:

- What belongs to the program around the model is shared: classes, Python modules, importable functions, locks,
  threads, loggers, datasets, and C objects that offer no way to copy them.
- An iterator that cannot be copied is restarted or withheld, so that it is never used up.
"""

from __future__ import annotations

import copy
import io
import logging
import queue
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from autolayout import private
from autolayout.copies import copy_on_write
from autolayout.copies.copier import Copier
from autolayout.core import objects
from autolayout.core.arguments import PLAIN_TENSORS
from autolayout.core.modules import is_library
from autolayout.weights import memory

logger = logging.getLogger(__name__)
T = TypeVar("T")


def _dispatches(kind: type) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def _is_served(iterator: Any) -> bool:
    """Return whether an iterator written in Python depends on a worker or a resource, as a DataLoader's may."""
    if isinstance(iterator, nn.Module) or objects.allocator(type(iterator)) is None:
        return False
    return hasattr(type(iterator), "__del__") or objects.has_worker(objects.attributes(iterator))


def _scripted(module: nn.Module) -> nn.Module:
    """Copy a TorchScript module, whose state C++ keeps."""
    with torch.no_grad():  # or its parameters would be results of the original's, and pass gradients back to them
        twin = copy.deepcopy(module)
    for copied, parameter in zip(twin.parameters(), module.parameters(), strict=True):
        copied.requires_grad_(parameter.requires_grad)
    return twin


class _Isolator(Copier):
    def __init__(self, root: Any) -> None:
        super().__init__(root)
        self._memory = copy_on_write.borrow if self.modules else memory.copy_memory
        self._share_class_cells()

    def _share_class_cells(self) -> None:
        """Share the variables that the model's classes close over, since their methods go on using the originals."""
        kinds = {kind for own in set(map(type, self.modules)) for kind in own.__mro__}
        members = [member for kind in kinds if not is_library(kind.__module__) for member in vars(kind).values()]
        for member in members:
            if type(member) is types.FunctionType:
                for cell in member.__closure__ or ():
                    self.remember(cell, cell)

    def wants(self, value: Any) -> bool:
        kind = type(value)
        if kind in objects.CONTAINERS:
            return True
        if kind is types.FunctionType:
            has_state = value.__closure__ or value.__kwdefaults__ or value.__defaults__ or vars(value)
            return bool(has_state) and not objects.is_importable(value)
        if objects.is_service(kind) or issubclass(kind, random.SystemRandom):
            return False
        if issubclass(kind, (nn.Module, torch.Tensor, Iterator)) or objects.allocator(kind) is None:
            return True
        return not objects.has_worker(objects.attributes(value))

    def build(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return self.filled(value, self._tensor(value), self._fill_tensor)
        if issubclass(kind, torch.jit.ScriptModule):
            return _scripted(value)
        if hasattr(kind, "__next__") and _is_served(value):
            return objects.Withheld(kind.__name__)
        return super().build(value)

    def fill_module(self, module: nn.Module, twin: nn.Module) -> None:
        state = objects.attributes(module)
        if objects.has_worker(state):  # which would not answer on a copy of its queue
            for item in state.values():
                if type(item) is queue.SimpleQueue or issubclass(type(item), queue.Queue):
                    self.remember(item, item)
        super().fill_module(module, twin)

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        kind = type(tensor)
        if nn.parameter.is_lazy(tensor):
            return kind(tensor.requires_grad, tensor.device, tensor.dtype)  # type: ignore[call-overload]
        if _dispatches(kind):
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        plain = tensor if kind in PLAIN_TENSORS else torch.Tensor.as_subclass(tensor, torch.Tensor)
        clone = self._memory(plain) if memory.is_plain(plain) else plain.detach().clone()
        return private.make_subclass(kind, clone, tensor.requires_grad)

    def _fill_tensor(self, tensor: torch.Tensor, twin: torch.Tensor) -> None:
        # A wrapper subclass keeps its values in attributes, so these are copied as deeply as anything else.
        if type(twin) is type(tensor):
            self.fill_attributes(tensor, twin)

    def special(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.GeneratorType:
            return objects.restarted(value, self.copy)
        if issubclass(kind, torch.Generator):
            return value.clone_state()
        if issubclass(kind, (np.ndarray, np.random.Generator, np.random.RandomState, random.Random)):
            return copy.deepcopy(value)
        if issubclass(kind, io.IOBase) and not issubclass(kind, (io.StringIO, io.BytesIO)):
            return objects.reopened(value)
        if kind is queue.SimpleQueue:
            return kind()
        if kind.__hash__ not in (None, object.__hash__):  # hashed by value, and so immutable
            return value
        try:
            return self._reduced(value)
        except Exception as error:
            # Not ``swallowed``: pickle's TypeError surfaces on our own line, and is no bug.
            logger.debug("a %s cannot be copied", kind.__name__, exc_info=error)
        return objects.Withheld(kind.__name__) if hasattr(kind, "__next__") else value

    def _reduced(self, value: Any) -> Any:
        """Copy a C object by the recipe that it gives to pickle."""
        recipe = objects.recipe(value)
        if isinstance(recipe, str):  # the name of a global
            return value
        make, args = recipe[:2]
        state, items, pairs = (*recipe[2:], None, None, None)[:3]
        twin = self.memo[id(value)] = make(*self.copy(args))
        if state is not None and hasattr(twin, "__setstate__"):
            twin.__setstate__(self.copy(state))
        elif state is not None:
            self.fill_attributes(value, twin)
        for item in items or ():
            twin.append(self.copy(item))
        for key, item in pairs or ():
            twin[key] = self.copy(item)
        return twin


def isolated(value: T, replacements: Mapping[int, Any] | None = None) -> T:
    """Return a copy of a model or of a sample that can be run and written to without touching the original.

    Inside ``lending()``, the copies of a model share their large tensors until they are written to. The copy of an
    optimized model is not optimized. ``replacements`` gives, by an object's id, what is to stand in its place.
    """
    copier = _Isolator(value)
    copier.memo.update(replacements or {})
    return copier.run()


def clone_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return a leaf with the same type, values, strides, attributes and requires_grad, in memory of its own."""
    return _Isolator(tensor).run()
