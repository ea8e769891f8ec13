"""Show that some code is passive: on none of its branches does it write to a tensor, or run code that is not known.

A graph cannot be abandoned half way, so this has to be known before it starts. The code is read, and never run. Each
expression stands for the list of values that it may have: live objects, or one of the markers below. Printing,
logging, comparing and hashing an object are taken to leave the model alone.
"""

from __future__ import annotations

import ast
import collections
import enum
import functools
import inspect
import logging
import types
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn

from autolayout.capture.interruptions import places, tables
from autolayout.capture.interruptions.places import Footprint, NotPassive, Place
from autolayout.capture.interruptions.source import definition
from autolayout.core.modules import is_library

_DEEPEST = 4  # calls of the user's functions


class Marker(enum.Enum):
    DATA = "tensors, numbers, texts, and containers of those that the code made"
    NONE = "None"
    INPUTS = "the arguments that a hook is given"
    OUTPUT = "the output that a hook is given"
    OTHER = "any object, which may only be passed on"


DATA, NONE, INPUTS, OUTPUT, OTHER = Marker
Values = list[Any]


def values_of(value: Any) -> Values:
    """Return what stands for a live value."""
    return places.objects_among([value]) or [DATA]


def _is_data(value: Any) -> bool:
    return type(value) is Marker and value is not OTHER


def _made_from(parts: Iterable[Values]) -> Values:
    return [DATA] if all(_is_data(value) for values in parts for value in values) else [OTHER]


def _code_and_defaults(function: types.FunctionType) -> list[Any]:
    return [function.__code__, function.__defaults__, *(function.__kwdefaults__ or {}).values()]


class Reader:
    """Reads the code of one function, and notes in a Footprint what it may do. Its methods raise NotPassive.

    Attributes:
        used: Which of INPUTS and OUTPUT the code mentions.
    """

    def __init__(
        self, footprint: Footprint, function: Any, variables: dict[str, Values], caller: Reader | None = None
    ) -> None:
        self.footprint, self.function, self.variables = footprint, function, variables
        self.depth: int = 0 if caller is None else caller.depth + 1
        self.used: set[Marker] = set() if caller is None else caller.used
        self.returned: Values = [NONE]

    # Statements

    def run(self, statements: Iterable[ast.stmt]) -> None:
        """Read some statements."""
        for node in statements:
            self._statement(node)

    def _statement(self, node: ast.stmt) -> None:
        if isinstance(node, ast.Expr):
            self.evaluate(node.value)
        elif isinstance(node, ast.Assign):
            values = self.evaluate(node.value)
            for target in node.targets:
                self._assign(target, values, isinstance(node.value, ast.Constant))
        elif isinstance(node, ast.AugAssign):
            self._update(node.target, self.evaluate(node.value))
        elif isinstance(node, ast.If):
            self.evaluate(node.test)
            self.run([*node.body, *node.orelse])
        elif isinstance(node, ast.For):
            self._loop(node)
        elif isinstance(node, ast.With) and all(map(self._is_no_grad, node.items)):
            self.run(node.body)
        elif isinstance(node, ast.Return):
            self.returned += [] if node.value is None else self.evaluate(node.value)
        elif isinstance(node, (ast.Assert, ast.Raise)):  # nothing runs after the error, so any code may make it
            self.evaluate(node.test) if isinstance(node, ast.Assert) else None
            self._may_use_variables(node)
        elif isinstance(node, ast.FunctionDef) and not node.decorator_list:
            self._assign(ast.Name(node.name), self._inner_function(node))
        elif not isinstance(node, (ast.Pass, ast.Global, ast.Nonlocal, ast.Break, ast.Continue)):
            raise NotPassive(f"has a statement of the kind {type(node).__name__}")

    def _loop(self, node: ast.For) -> None:
        for _ in range(8):
            before = {name: len(values) for name, values in self.variables.items()}
            self._assign(node.target, self._iterate(self.evaluate(node.iter)))
            self.run([*node.body, *node.orelse])
            if before == {name: len(values) for name, values in self.variables.items()}:
                return
        raise NotPassive("has a loop that reaches ever more objects")

    def _is_no_grad(self, item: ast.withitem) -> bool:
        call = item.context_expr
        is_bare_call = isinstance(call, ast.Call) and not (call.args or call.keywords or item.optional_vars)
        return is_bare_call and all(value is torch.no_grad for value in self.evaluate(call.func))  # type: ignore[attr-defined]

    def _may_use_variables(self, node: ast.AST) -> None:
        for inner in ast.walk(node):
            if isinstance(inner, ast.Name):
                self._use(self.variables.get(inner.id, []))

    def _use(self, values: Values) -> Values:
        self.used.update(value for value in values if value is INPUTS or value is OUTPUT)
        for arguments in (value for value in values if type(value) is _Arguments):
            self._use(arguments.at(None))
        return values

    def _inner_function(self, node: ast.FunctionDef | ast.Lambda) -> Values:
        """Return what stands for a function that may be handed on, as to ``register_hook``, but never called."""
        for default in filter(None, (*node.args.defaults, *node.args.kw_defaults)):
            self.evaluate(default)
        self._may_use_variables(node)
        return [OTHER]

    def _is_local(self, name: str) -> bool:
        code = self.function.__code__
        return name in self.variables or name in code.co_varnames or name in code.co_cellvars

    def _outer_place(self, name: str) -> Place:
        names = self.function.__code__.co_freevars
        if name in names:
            return Place(self.function.__closure__[names.index(name)])
        return Place(self.function.__globals__, name)

    def _places(self, target: ast.expr) -> list[Place]:
        """Return the places outside the function that a store may go to."""
        if isinstance(target, ast.Name) and not self._is_local(target.id):
            return [self._outer_place(target.id)]
        if isinstance(target, (ast.Attribute, ast.Subscript)):
            owners = self.evaluate(target.value)
            if isinstance(target, ast.Attribute) and not any(type(owner) is Marker for owner in owners):
                found = [self.footprint.look(places.attribute_table, owner, target.attr) for owner in owners]
                return [Place(table, target.attr) for (table,) in found]
            if isinstance(target, ast.Subscript) and all(type(owner) in tables.CONTAINERS for owner in owners):
                self.evaluate(target.slice)
                return list(map(Place, owners))
        raise NotPassive("may write to a tensor")

    def _write(self, place: Place, values: Values) -> None:
        objects = [value for value in values if not _is_data(value)]
        is_known = all(any(value is empty for empty in _EMPTY) for value in objects)
        stored = "object" if not is_known else "data" if len(objects) < len(values) else "empty"
        self.footprint.writes.append((place, stored))

    def _assign(self, target: ast.expr, values: Values, is_literal: bool = False) -> None:
        if isinstance(target, (ast.Tuple, ast.List)):
            for item in target.elts:
                self._assign(item, self._iterate(values))
        elif isinstance(target, ast.Name) and self._is_local(target.id):
            known = self.variables.get(target.id, [])
            self.variables[target.id] = list({id(value): value for value in (*known, *values)}.values())
        else:
            for place in self._places(target):
                self._write(place, [] if is_literal else values)

    def _update(self, target: ast.expr, values: Values) -> None:
        if _made_from([values]) != [DATA]:
            raise NotPassive("updates something in place")
        for place in self._places(target):
            self.footprint.look(places.require_numbers, place)
            self.footprint.reads.append((place, True))
            self._write(place, [])

    # Expressions

    def evaluate(self, node: ast.expr) -> Values:
        """Read an expression, and return the values that it may have."""
        if isinstance(node, ast.Constant):
            return [NONE if node.value is None else DATA]
        if isinstance(node, ast.Name):
            return self._name(node.id)
        if isinstance(node, ast.Attribute):
            return [value for owner in self.evaluate(node.value) for value in self._attribute(owner, node.attr)]
        if isinstance(node, ast.Call):
            return self._call_expression(node)
        if isinstance(node, ast.Lambda):
            return self._inner_function(node)
        if isinstance(node, ast.Subscript):
            self.evaluate(node.slice)
            owners = self.variables.get(getattr(node.value, "id", ""), [])
            if [type(owner) for owner in owners] != [_Arguments]:  # of which only the item is used
                owners = self.evaluate(node.value)
            items = [value for owner in owners for value in self._items(owner, node.slice)]
            return [OTHER] if isinstance(node.slice, ast.Slice) and _made_from([items]) != [DATA] else items
        if isinstance(node, ast.Starred):
            return self._iterate(self.evaluate(node.value))
        if isinstance(node, (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)):
            return self._comprehension(node)
        parts = [self.evaluate(part) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        if isinstance(node, (ast.IfExp, ast.BoolOp)):
            return [value for values in parts[isinstance(node, ast.IfExp) :] for value in values]
        if isinstance(node, (ast.Compare, ast.JoinedStr, ast.FormattedValue)):
            return [DATA]
        if isinstance(node, (ast.List, ast.Dict)) and not parts:
            return [_EMPTY[isinstance(node, ast.Dict)]]
        if isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.Slice)):
            return _made_from(parts)
        raise NotPassive(f"has an expression of the kind {type(node).__name__}")

    def _name(self, name: str) -> Values:
        if self._is_local(name):
            return self._use(self.variables.get(name, [OTHER]))
        place = self._outer_place(name)
        if place.key is None:
            return self._read(place, places.objects_at, place) or [DATA]
        return self._read(place, places.global_value, self.function, name) or [DATA]

    def _read(self, place: Place, lookup: Any, *args: Any) -> Values:
        found = list(self.footprint.look(lookup, *args))
        self.footprint.reads.append((place, any(value is not None for value in found)))
        return [DATA if value is None else value for value in found]

    def _comprehension(self, node: Any) -> Values:
        inner = Reader(self.footprint, self.function, dict(self.variables), self)
        for clause in node.generators:
            items = inner._iterate(inner.evaluate(clause.iter))
            inner.variables |= {name.id: [] for name in ast.walk(clause.target) if isinstance(name, ast.Name)}
            inner._assign(clause.target, items)
            for test in clause.ifs:
                inner.evaluate(test)
        return _made_from([inner.evaluate(part) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)])

    def _items(self, owner: Any, index: ast.expr | None = None) -> Values:
        if type(owner) is _Arguments:
            return self._use(owner.at(index))
        if type(owner) is Marker or owner is _METHOD_OF_OTHER:
            return _made_from([[owner]])
        if type(owner) not in (*tables.CONTAINERS, tuple):
            raise NotPassive(f"takes the items of a {type(owner).__name__}")
        found = self._read(Place(owner), places.items_at, Place(owner))
        if type(owner) is collections.defaultdict:
            self._write(Place(owner), [])
            if owner.default_factory in tables.CONTAINERS:
                return [_EMPTY[issubclass(owner.default_factory, dict)], *found]
            if owner.default_factory not in (None, int, float):
                raise NotPassive("reads a defaultdict that calls a function")
        return found or [DATA]

    def _iterate(self, values: Values) -> Values:
        return [item for owner in values for item in ([OTHER] if isinstance(owner, dict) else self._items(owner))]

    def _attribute(self, owner: Any, name: str) -> Values:
        if name in ("__class__", "__name__", "__qualname__"):
            return [OTHER if name == "__class__" else DATA]
        if owner is DATA and name in tables.CONTAINER_WRITES - tables.ATTRIBUTES:  # which no tensor has
            return [_ContainerMethod(None, name)]
        if type(owner) is Marker:
            if name not in tables.ATTRIBUTES or (owner is OTHER and hasattr(nn.Module, name)):
                raise NotPassive(f"uses .{name}, which may change something")
            self.footprint.reads_values |= name in tables.READS_VALUES
            return [NONE if name == "retain_grad" else DATA] if owner is not OTHER else [_METHOD_OF_OTHER]
        if owner is _METHOD_OF_OTHER:
            return self._attribute(OTHER, name)
        if type(owner) in tables.CONTAINERS:
            return [_ContainerMethod(owner, name)]
        return self._read(Place(getattr(owner, "__dict__", None), name), places.attribute, owner, name) or [DATA]

    # Calls

    def _call_expression(self, node: ast.Call) -> Values:
        functions, args = self.evaluate(node.func), [self.evaluate(argument) for argument in node.args]
        kwargs = {keyword.arg or "**": self.evaluate(keyword.value) for keyword in node.keywords}
        name = getattr(node.args[1], "value", None) if len(args) == 3 else None
        if len(functions) == 1 and functions[0] is setattr and type(name) is str:
            self._assign(ast.Attribute(node.args[0], name), args[2])
            return [NONE]
        if kwargs.keys() & {"**", "out", "key"}:
            raise NotPassive("passes out=, key= or a dict of keywords")
        if any(isinstance(argument, ast.Starred) for argument in node.args):
            kwargs["*"] = []  # which fits no signature of the user's
        return [value for function in functions for value in self.call(function, args, kwargs)]

    def call(self, function: Any, args: list[Values], kwargs: dict[str, Values]) -> Values:
        """Read a call of a live object, and return the values that it may give."""
        given = [*args, *kwargs.values()]
        if function is _METHOD_OF_OTHER or function is type:
            return [OTHER]
        if _is_data(function):  # a method from the tables
            return [NONE] if function is NONE else [DATA]
        if function is print or function is warnings.warn or self._is_logging(function):
            self.footprint.has_output |= function is print or function is warnings.warn
            return [NONE]
        if id(function) in tables.INSPECTORS or id(function) in tables.TENSOR_FUNCTIONS:
            self.footprint.reads_values |= tables.TENSOR_FUNCTIONS.get(id(function)) in tables.READS_VALUES
            return [DATA]
        if id(function) in tables.COLLECTORS:
            return _made_from([*map(self._iterate, args), *kwargs.values()])
        if type(function) is _ContainerMethod:
            return self._container_method(function.container, function.name, given)
        if type(function) is types.MethodType:
            return self.call(function.__func__, [values_of(function.__self__), *args], kwargs)
        if type(function) is functools.partial:
            self.footprint.look(places.objects_at, Place(function.keywords))
            keywords = {name: values_of(value) for name, value in function.keywords.items()}
            return self.call(function.func, [*map(values_of, function.args), *args], keywords | kwargs)
        if type(function) is types.FunctionType and not is_library(function.__globals__.get("__name__")):
            return self._users_function(function, args, kwargs)
        if not is_library(type(function).__module__):
            for method in self.footprint.look(places.attribute, function, "__call__"):
                return self.call(method, args, kwargs)
        raise NotPassive(f"calls {getattr(function, '__name__', 'a function')}, which may change something")

    def _is_logging(self, function: Any) -> bool:
        is_method = type(function) is types.MethodType
        plain = function.__func__ if is_method else function
        if type(plain) is not types.FunctionType or plain.__module__ != "logging":
            return False
        if plain.__name__ not in tables.LOG_LEVELS:
            return False
        level, logger = tables.LOG_LEVELS[plain.__name__], function.__self__ if is_method else logging.root
        self.footprint.has_output |= level is None or logger.isEnabledFor(level)
        return True

    def _container_method(self, container: Any, name: str, given: list[Values]) -> Values:
        if container is None:  # one that the code made
            if _made_from(given) != [DATA]:
                raise NotPassive("puts an object into a container of its own")
            return [DATA] if name in ("pop", "setdefault") else [NONE]
        if name in ("items", "keys", "values", "copy"):
            return [OTHER]
        if name in ("extend", "update"):
            given = [self._iterate(values) for values in given]
        elif name in ("get", "pop", "setdefault", "__setitem__"):
            given = given[1:]
        elif name not in tables.CONTAINER_WRITES:
            raise NotPassive(f"calls {type(container).__name__}.{name}")
        passed = [value for values in given for value in values]
        if name != "get":
            self._write(Place(container), passed)
        if name not in ("get", "pop", "setdefault"):
            return [NONE]
        return passed + self._read(Place(container), places.items_at, Place(container)) or [DATA]

    def _users_function(self, function: types.FunctionType, args: list[Values], kwargs: dict[str, Values]) -> Values:
        self.footprint.look(_code_and_defaults, function)
        node = definition(function)
        if node is None or self.depth >= _DEEPEST:
            raise NotPassive(f"calls {function.__name__}, whose source cannot be read")
        signature = inspect.signature(function, follow_wrapped=False)
        try:
            if "*" in kwargs:
                raise TypeError
            bound = signature.bind(*args, **kwargs).arguments
        except TypeError:
            raise NotPassive(f"calls {function.__name__} with arguments that cannot be matched") from None
        variables = {}
        for name, parameter in signature.parameters.items():
            value = bound.get(name, values_of(parameter.default))
            if type(value) is dict:  # **kwargs
                value = _made_from(list(map(self._use, value.values())))
            variables[name] = [_Arguments(value)] if type(value) is tuple else value
        inner = Reader(self.footprint, function, variables, self)
        if isinstance(node, ast.Lambda):
            return inner.evaluate(node.body)
        inner.run(node.body)
        return inner.returned


@dataclass(eq=False, slots=True)
class _ContainerMethod:
    container: Any
    name: str


@dataclass(eq=False, slots=True)
class _Arguments:
    """What a function's ``*args`` holds."""

    items: tuple[Values, ...]

    def at(self, index: ast.expr | None) -> Values:
        """Return the item at a literal index, and for any other index all of them."""
        try:
            return list(self.items[int(ast.unparse(index))] if index else chain(*self.items))
        except (ValueError, IndexError):
            return self.at(None)


_EMPTY: tuple[list, dict] = [], {}  # stand for the empty containers that the code makes, and are never written
_METHOD_OF_OTHER = object()  # an attribute from the tables, of an object that is not known
