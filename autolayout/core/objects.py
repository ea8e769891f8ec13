"""How to look into any Python object, and which ones are never copied."""

from __future__ import annotations

import ast
import concurrent.futures
import contextlib
import enum
import functools
import gc
import inspect
import io
import itertools
import multiprocessing.process
import operator
import os
import sys
import threading
import types
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from autolayout import private
from autolayout.core.modules import Replacement

T = TypeVar("T")
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice, type(...), object})
CONTAINERS = (list, deque, set, dict, OrderedDict, defaultdict)
MISSING: Any = type("Missing", (), {"__repr__": lambda self: "not set"})()  # an empty cell or slot, or an absent key

_TORCH_SERVICES = ("torch._", "torch.fx.", "torch.export.", "torch.utils._", "torch.utils.data.", "torch.distributed.")

# Their objects connect the model to the rest of the program, or describe code. A copy would be cut off from it.
_SERVICES = ("threading.", "_thread.", "multiprocessing.", "concurrent.", "asyncio.", "logging.", "socket.", "sympy.")
_DEFINITIONS = (type, types.ModuleType, types.CodeType, enum.Enum)
_WORKERS = (threading.Thread, concurrent.futures.Executor, multiprocessing.process.BaseProcess)
_ALLOCATORS = (OrderedDict, defaultdict, dict, list, deque, set, types.SimpleNamespace, threading.local, object)
_HEAP_TYPE, _IMMUTABLE_TYPE, _NO_INSTANCES = 1 << 9, 1 << 8, 1 << 7  # type flags; a class statement sets only the first


def _per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=1024)(function)


class CannotCopy(RuntimeError):
    """A throwaway copy of a model tried to take from an iterator of which there is only one."""


class Withheld:
    """Stands in for an iterator that cannot be copied, so that the original is not used up."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def __iter__(self) -> Withheld:
        return self

    def __next__(self) -> Any:
        raise CannotCopy(f"the model takes values from a {self.kind}, which cannot be copied and must not be used up")


def own_state(module: nn.Module) -> dict[str, Any]:
    """Return a module's ``__dict__`` as it would be if autolayout had never touched it."""
    state = {}
    for key, value in vars(module).items():
        # Under any other name than a method's, it was saved by code that wraps that method, and is still needed.
        if issubclass(type(value), Replacement) and (hasattr(type(module), key) or not callable(value)):
            while isinstance(value, Replacement):
                value = value.own_forward
            if value is None:
                continue
        if key != private.COMPILED_CALL:  # which is bound to this very module
            state[key] = value
    return state


@_per_class
def is_service(kind: type) -> bool:
    """Return whether a class's instances belong to the program around a model, so that every copy shares them."""
    if issubclass(kind, (torch.Tensor, nn.Module, torch.Generator, threading.local)):
        return False
    if issubclass(kind, _DEFINITIONS) or kind.__module__ == "typing":
        return True
    if hasattr(kind, "__next__"):
        return False
    if hasattr(kind, "__del__"):
        return True  # a copy's finalizer would close what the original still uses
    return any(f"{base.__module__}.".startswith(_SERVICES + _TORCH_SERVICES) for base in kind.__mro__)


def has_worker(state: dict[str, Any]) -> bool:
    """Return whether an object's attributes include a thread or a process, which would not serve a copy."""
    return any(issubclass(type(item), _WORKERS) for item in state.values())


def is_importable(function: types.FunctionType) -> bool:
    """Return whether a function is found under its own name in its Python module."""
    home = getattr(sys.modules.get(function.__module__), "__dict__", {})
    return home.get(function.__name__) is function


def is_python_class(kind: type) -> bool:
    """Return whether a class was made by a ``class`` statement or its equal, and not by compiled code."""
    allocated_in_c = type(vars(kind).get("__new__")) is types.BuiltinFunctionType
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE | _NO_INSTANCES) == _HEAP_TYPE and not allocated_in_c


@_per_class
def allocator(kind: type) -> Any:
    """Return the built-in base that makes an empty instance of a class, or None if C code keeps state of its own."""
    if not all(base in _ALLOCATORS or is_python_class(base) for base in kind.__mro__):
        return None
    return next(base for base in _ALLOCATORS if issubclass(kind, base))


def slots_of(kind: type) -> dict[str, Any]:
    """Return by name the descriptors of the ``__slots__`` that a class and its bases declare."""
    members = [item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()]
    return {name: member for name, member in members if type(member) is types.MemberDescriptorType}


_slots = _per_class(slots_of)


def slot_value(owner: object, slot: types.MemberDescriptorType) -> Any:
    """Return what an object holds in a slot, or MISSING."""
    try:
        return slot.__get__(owner)
    except AttributeError:
        return MISSING


def attributes(value: object) -> dict[str, Any]:
    """Return an object's ``__dict__`` and ``__slots__``, without running its ``__getattr__``."""
    kind = type(value)
    if issubclass(kind, nn.Module):
        found = own_state(value)  # type: ignore[arg-type]
    elif issubclass(kind, threading.local):
        found = dict(vars(value))
    else:
        found = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    slots = {name: slot_value(value, slot) for name, slot in _slots(kind).items()}
    return found | {name: item for name, item in slots.items() if item is not MISSING}


def set_attributes(value: object, state: dict[str, Any]) -> None:
    """Store what ``attributes`` returns, without running the object's ``__setattr__``."""
    slots = _slots(type(value))
    for name, item in state.items():
        if name in slots:
            slots[name].__set__(value, item)
        elif isinstance(value, threading.local):
            vars(value)[name] = item
        else:
            object.__getattribute__(value, "__dict__")[name] = item


def items(value: Any) -> list[tuple[Any, Any]]:
    """Return the keys and items of a built-in container or of a subclass of one. Anything else has none."""
    kind = type(value)
    if issubclass(kind, OrderedDict):
        return list(OrderedDict.items(value))
    if issubclass(kind, dict):
        return list(dict.items(value))
    for base in (list, tuple, deque, set, frozenset):
        if issubclass(kind, base):
            return list(enumerate(base.__iter__(value)))
    return []


def contents(cell: types.CellType) -> Any:
    """Return what a closure's cell holds, or MISSING."""
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def recipe(value: Any) -> Any:
    """Return what an object tells pickle about how to rebuild it. Raises whatever it raises if it cannot be pickled."""
    if type(value).__module__ != "itertools":
        return value.__reduce_ex__(4)
    if sys.version_info >= (3, 14):
        return _itertools_recipe(value)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 and 3.13 announce its removal
        return value.__reduce_ex__(4)


def _itertools_recipe(value: Any) -> Any:
    """Return a recipe for one of the endless iterators, which Python 3.14 no longer pickles.

    A cycle that has gone round starts again from its first item, since nothing shows its position.
    """
    kind = type(value)
    held = [item for item in gc.get_referents(value) if item is not kind]
    if kind is itertools.count:
        numbers = repr(value).removeprefix("count(").removesuffix(")")
        return kind, ast.literal_eval(f"({numbers},)")
    if kind is itertools.repeat:
        remaining = operator.length_hint(value, -1)
        return kind, (held[0],) if remaining < 0 else (held[0], remaining)
    if kind is itertools.cycle:  # it holds the iterator over the items to come, if any, and then those that it has seen
        return lambda *parts: itertools.cycle(itertools.chain(*parts)), tuple(held)
    raise TypeError(f"cannot copy an itertools.{kind.__name__}")


def restarted(generator: Any, copy: Callable[[Any], Any]) -> Iterator[Any]:
    """Return a new generator of the same function, on copies of its arguments as they are now.

    A running frame cannot be copied. For a throwaway copy of a model it is enough that the values are of the same kind,
    and the same in every copy.
    """
    frame, code = generator.gi_frame, generator.gi_code
    if frame is None:
        return iter(())
    local = dict(frame.f_locals)  # from Python 3.13 it is a proxy, whose keys are no set
    count, named = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    starred = code.co_varnames[named : named + bool(code.co_flags & inspect.CO_VARARGS)]
    double = code.co_varnames[named + len(starred) :][: bool(code.co_flags & inspect.CO_VARKEYWORDS)]
    if not local.keys() >= {*code.co_varnames[:named], *starred, *double, *code.co_freevars}:
        return Withheld("generator")
    args = [local[name] for name in code.co_varnames[:count]] + [item for name in starred for item in local[name]]
    kwargs = {name: local[name] for name in code.co_varnames[count:named]}
    kwargs.update(pair for name in double for pair in local[name].items())
    cells = tuple(types.CellType(copy(local[name])) for name in code.co_freevars)
    return types.FunctionType(code, frame.f_globals, closure=cells)(*copy(args), **copy(kwargs))


def reopened(file: Any) -> Any:
    """Return a stand-in for an open file: it discards what is written, or reads the same file from the same place."""
    if file.closed or file in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        return file
    text = isinstance(file, io.TextIOBase)
    if file.writable():
        return io.StringIO() if text else io.BytesIO()
    name = getattr(file, "name", None)
    plain = type(file) in (io.TextIOWrapper, io.BufferedReader, io.FileIO)
    if not (plain and isinstance(name, str) and os.path.isfile(name)):
        return Withheld("stream")
    twin = open(name, encoding=file.encoding) if text else open(name, "rb")  # noqa: SIM115 (the copy owns it)
    with contextlib.suppress(OSError):  # a text file that is being iterated does not tell, so it starts again
        twin.seek(file.tell())
    return twin
