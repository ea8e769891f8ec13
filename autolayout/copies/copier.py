"""Rebuild a graph of Python objects, without running their own copying code. Subclasses say which to rebuild."""

from __future__ import annotations

import functools
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

from torch import nn

from autolayout.core import objects
from autolayout.core.modules import Replacement, original_of

METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
PROXIES = (weakref.ProxyType, weakref.CallableProxyType)
HOOKS = tuple(name for name, table in vars(nn.Module()).items() if "hook" in name and isinstance(table, dict))
_DEEPEST = 60  # objects below this depth are filled later, so that a long chain cannot overflow the stack


def referent(reference: Any) -> Any:
    """Return the target of a weak reference or proxy, or None if it is gone."""
    if type(reference) not in PROXIES:
        return weakref.ref.__call__(reference)
    try:
        return reference.__getattribute__.__self__
    except (ReferenceError, AttributeError):
        return None


class Copier:
    """Copies what ``wants`` accepts, and points each copy's references at the other copies."""

    def __init__(self, root: Any) -> None:
        self.root = root = original_of(root)
        self.modules = list(root.modules()) if isinstance(root, nn.Module) else []
        self.hook_tables = [vars(module)[name] for module in self.modules for name in HOOKS if name in vars(module)]
        self.owned = set(map(id, self.modules + self.hook_tables))  # what the copy is sure to hold
        self.memo: dict[int, Any] = {}
        self._alive: list[Any] = []  # so that no id in the memo is reused
        self._later: list[Callable[[], None]] = []
        self._depth = 0

    def wants(self, value: Any) -> bool:
        """Return whether a value is to be copied rather than shared."""
        raise NotImplementedError

    def special(self, value: Any) -> Any:
        """Return the copy of a value whose state is kept by C code."""
        return value

    def run(self) -> Any:
        """Return the finished copy of the root."""
        twin = self.copy(self.root)
        while self._later:
            self._later.pop()()
        return twin

    def copy(self, value: Any) -> Any:
        """Return the copy of a value, which may not have been filled yet."""
        if type(value) in objects.ATOMS:
            return value
        value = original_of(value)
        if id(value) not in self.memo:
            self.remember(value, value)  # stays, if it is reached again before its copy exists
            if self.wants(value):
                self.memo[id(value)] = self.build(value)
        return self.memo[id(value)]

    def remember(self, value: Any, twin: Any) -> None:
        self.memo[id(value)] = twin
        self._alive.append(value)

    def build(self, value: Any) -> Any:
        kind = type(value)
        if kind in (dict, OrderedDict, set) and not value:  # most of what a module holds
            return kind()
        if issubclass(kind, Replacement):
            return self.copy(getattr(value, "__wrapped__", None))
        if issubclass(kind, nn.Module):
            return self.filled(value, object.__new__(kind), self.fill_module)
        if kind is types.FunctionType:
            return self._function(value)
        if kind in METHODS:
            return self._method(value)
        if issubclass(kind, functools.partial):
            return self.filled(value, functools.partial.__new__(kind, print), self._fill_partial)
        if kind in PROXIES or kind is weakref.ref or kind is weakref.WeakMethod:
            return self._weak(value)
        if kind is frozenset or issubclass(kind, tuple):
            return self._immutable(value)
        if (base := objects.allocator(kind)) is not None:
            return self.filled(value, base.__new__(kind), self.fill_object)
        return self.special(value)

    def filled(self, value: Any, twin: Any, fill: Callable[[Any, Any], None]) -> Any:
        """Record an empty copy and then fill it, so that cycles end."""
        self.memo[id(value)] = twin
        if self._depth > _DEEPEST:
            self._later.append(functools.partial(fill, value, twin))
            return twin
        self._depth += 1
        try:
            fill(value, twin)
        finally:
            self._depth -= 1
        return twin

    def fill_module(self, module: nn.Module, twin: nn.Module) -> None:
        self.fill_attributes(module, twin)

    def fill_attributes(self, value: Any, twin: Any) -> None:
        objects.set_attributes(twin, {name: self.copy(item) for name, item in objects.attributes(value).items()})

    def fill_object(self, value: Any, twin: Any) -> None:
        self.fill_attributes(value, twin)
        pairs = objects.items(value)
        if isinstance(twin, dict):
            store: Any = OrderedDict if isinstance(twin, OrderedDict) else dict
            for key, item in pairs:
                store.__setitem__(twin, self._key(key), self.copy(item))
            if isinstance(twin, defaultdict):
                twin.default_factory = self.copy(value.default_factory)
        elif isinstance(twin, list):
            list.extend(twin, [self.copy(item) for _, item in pairs])
        elif isinstance(twin, deque):
            deque.__init__(twin, [self.copy(item) for _, item in pairs], value.maxlen)
        elif isinstance(twin, set):
            set.update(twin, [self._key(item) for _, item in pairs])

    def _key(self, key: Any) -> Any:
        """Copy a key only if it is hashed by identity. Any other may need its state to be hashed."""
        if type(key) is tuple:
            return tuple(map(self._key, key))
        by_identity = type(key).__hash__ is object.__hash__ or hasattr(type(key), "__torch_function__")
        return self.copy(key) if by_identity or type(key) is weakref.ref else key

    def _immutable(self, value: Any) -> Any:
        if type(value) is frozenset:
            return frozenset(map(self._key, value))
        parts = [self.copy(item) for item in value]
        if all(part is item for part, item in zip(parts, value, strict=True)):
            return value
        if hasattr(value, "n_fields"):  # made in C, as torch.max's result is
            return type(value)(parts)
        return self.filled(value, tuple.__new__(type(value), parts), self.fill_attributes)

    def _function(self, function: Any) -> Any:
        # The cells exist first and are filled last, because a function may close over itself.
        cells, new = [], []
        for cell in function.__closure__ or ():
            if id(cell) not in self.memo and self.wants(cell):
                self.remember(cell, types.CellType())
                new.append(cell)
            cells.append(self.memo.get(id(cell), cell))
        twin = types.FunctionType(function.__code__, function.__globals__, function.__name__, None, tuple(cells))
        self.memo[id(function)] = twin
        for name in functools.WRAPPER_ASSIGNMENTS:
            setattr(twin, name, getattr(function, name))
        for cell in new:
            self.filled(cell, self.memo[id(cell)], self._fill_cell)
        twin.__defaults__, twin.__kwdefaults__ = self.copy(function.__defaults__), self.copy(function.__kwdefaults__)
        self.fill_attributes(function, twin)
        return twin

    def _fill_cell(self, cell: types.CellType, twin: types.CellType) -> None:
        if (contents := objects.contents(cell)) is not objects.MISSING:
            twin.cell_contents = self.copy(contents)

    def _method(self, method: Any) -> Any:
        owner = self.copy(method.__self__)
        if type(method) is not types.MethodType:
            return method if owner is method.__self__ else getattr(owner, method.__name__)
        function = method.__func__
        if getattr(type(owner), getattr(function, "__name__", ""), None) is not function:  # bound by hand
            function = self.copy(function)
        if owner is method.__self__ and function is method.__func__:
            return method
        return types.MethodType(function, owner)

    def _fill_partial(self, partial: Any, twin: Any) -> None:
        keywords = {name: self.copy(item) for name, item in partial.keywords.items()}
        twin.__setstate__((self.copy(partial.func), self.copy(partial.args), keywords, None))
        self.fill_attributes(partial, twin)

    def _weak(self, reference: Any) -> Any:
        target = reference() if type(reference) is weakref.WeakMethod else referent(reference)
        owner = target.__self__ if type(target) is types.MethodType else target
        if id(owner) not in self.memo and id(owner) not in self.owned:
            return reference  # nothing would keep a copy alive
        twin = self.copy(target)
        if twin is target:
            return reference
        return weakref.proxy(twin) if type(reference) in PROXIES else type(reference)(twin)
