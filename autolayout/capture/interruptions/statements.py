"""Find the statements of a method that could be interruptions, and rewrite the method so that each can be left out.

``self.last = f(x)`` becomes ``value = f(x)``, and then ``if not <cut this statement>: self.last = value``. An assert,
a call whose result is dropped, or an ``if`` or ``with`` that binds no variable for later, is put under such a test as
it is. As long as nothing is cut, the rewritten method does what the original does.
"""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import torch

from autolayout.capture.interruptions import tables
from autolayout.capture.interruptions.source import compile_like, definition, function_like, unverified_definition
from autolayout.guards.sources import Rewriting

_SWITCH = "<autolayout switch>"  # the constant that a Rewriting later takes the place of
_SCOPES = (ast.Lambda, ast.FunctionDef, ast.ClassDef, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_JUMPS = (ast.Return, ast.Break, ast.Continue, ast.NamedExpr, ast.FunctionDef)
_FINITE_TESTS = {True: [("all", "isfinite")], False: [("any", "isnan"), ("any", "isinf")]}  # by their usual answer
_WIDE_FLOATS = (torch.float32, torch.float64, torch.bfloat16)  # in which a sum rarely overflows
_ABOUT_TYPES = tables.METADATA | {"len", "isinstance", "hasattr", "is_scripting", "is_tracing"}
_LEAVES_THE_GRAPH = {"item", "tolist", "numpy", "any", "all", "float", "bool"}
_LONGEST_GROUP = 6  # statements
_NOT_PLAIN_CALLS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(eq=False)
class Statement:
    """One statement of a method, which can also run apart from it.

    Attributes:
        variables: The method's local variables that it reads.
        attribute: The attribute that it sets, if it is such a store.
        value: The variable that it stores, or nothing for a literal.
        is_only_store: Whether it sets an attribute of ``self`` that the method sets nowhere else.
        is_read_back: Whether the method's later code uses the stored value.
        tests_stored: Whether it is an ``if`` on an attribute that the method stores, such as a count of calls.
    """

    function: FunctionType
    node: ast.stmt
    variables: tuple[str, ...]
    attribute: str = ""
    value: str = ""
    is_only_store: bool = False
    is_read_back: bool = False
    tests_stored: bool = False

    @functools.cached_property
    def run(self) -> Callable[..., None]:
        """The statement as a function of its variables. Errors and log records name the method's file and line."""
        arguments = ast.arguments([], [ast.arg(name) for name in self.variables], None, [], [], None, [])
        run = function_like(self.function, compile_like(self.function.__code__, arguments, [self.node]))
        tested = _passes_if_finite(self.node)
        if tested not in self.variables or "torch" in self.variables:
            return run
        index = self.variables.index(tested)
        return lambda *values: None if _is_surely_finite(values[index]) else run(*values)

    @functools.cached_property
    def exposed(self) -> set[str]:
        """The variables whose strides could make a difference to it."""
        return set(_exposed(self.node, False))

    @property
    def may_store(self) -> bool:
        """Whether it may keep something that it computes."""
        attributes = {node.attr for node in ast.walk(self.node) if isinstance(node, ast.Attribute)}
        assigns = any(isinstance(node, (ast.Assign, ast.AugAssign)) for node in ast.walk(self.node))
        return assigns or bool(attributes & tables.CONTAINER_WRITES)


def _passes_if_finite(node: ast.stmt) -> str | None:
    """Return the variable that a statement tests for NaN or infinity, if it does nothing when there is neither."""
    if not (isinstance(node, ast.Assert) or (isinstance(node, ast.If) and not node.orelse)):
        return None
    test, passes_if = node.test, isinstance(node, ast.Assert)
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        test, passes_if = test.operand, not passes_if
    names = set(_names(test)) - {"torch"}
    for name, (reduction, function) in itertools.product(names, _FINITE_TESTS[passes_if]):
        masks = f"{name}.{function}()", f"torch.{function}({name})"
        forms = [form for mask in masks for form in (f"{mask}.{reduction}()", f"torch.{reduction}({mask})")]
        if ast.unparse(test).removesuffix(".item()") in forms:
            return name
    return None


def _is_surely_finite(value: Any) -> bool:
    """Return True if a tensor's sum shows that all of it is finite. That is many times faster than making a mask."""
    return type(value) is torch.Tensor and value.dtype in _WIDE_FLOATS and math.isfinite(value.detach().sum())


def _exposed(node: ast.AST, is_reduced: bool) -> Iterator[str]:
    """Yield the names that are used other than for a shape, or for one number that sums up all elements."""
    if isinstance(node, ast.Name) and not is_reduced:
        yield node.id
    parts = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr not in tables.METADATA:
        owner, name = node.func.value, node.func.attr
        is_function = isinstance(owner, ast.Name) and owner.id == "torch"
        is_whole = name in tables.REDUCTIONS and len(node.args) == is_function and not node.keywords
        parts, is_reduced = [owner, *node.args, *node.keywords], is_whole or (is_reduced and name in tables.POINTWISE)
    elif isinstance(node, ast.Attribute):
        is_reduced = node.attr in tables.METADATA
    elif not isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Compare)):
        is_reduced = False
    for part in parts:
        yield from _exposed(part, is_reduced)


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Yield a node and those below it, without going into inner functions and comprehensions."""
    yield node
    if not isinstance(node, _SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from _in_scope(child)


def _names(node: ast.AST) -> Counter[str]:
    return Counter(inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name))


def _called(node: ast.AST) -> str:
    """Return the name of the function or method that a node calls, if it is a call."""
    return getattr(node.func, "attr", getattr(node.func, "id", "")) if isinstance(node, ast.Call) else ""


def _may_read_values(test: ast.expr) -> bool:
    return isinstance(test, ast.Constant) or not _ABOUT_TYPES.issuperset(filter(None, map(_called, ast.walk(test))))


def _parsed(text: str, place: ast.AST) -> Any:
    node = ast.parse(text).body[0]
    for inner in ast.walk(node):
        ast.copy_location(inner, place)
    return node


class _ReadBack(ast.NodeTransformer):
    """Has the code after a store that was cut use the stored value itself, so that the graph reads no attribute."""

    def __init__(self, statement: Statement, index: int, owner: str) -> None:
        self.statement, self.index, self.owner = statement, index, owner

    def visit(self, node: ast.AST) -> Any:
        statement, index, owner = self.statement, self.index, self.owner
        if isinstance(node, ast.Attribute) and (node.attr, getattr(node.value, "id", "")) == (
            statement.attribute,
            owner,
        ):
            statement.is_read_back = True
            kept = f"{_SWITCH!r}._autolayout_read_back({index}, {owner}, {statement.value})"
            return _parsed(f"{kept} if _autolayout_cut_{index} else {owner}.{node.attr}", node).value
        return node if isinstance(node, _SCOPES) else self.generic_visit(node)


class _Rewriter:
    def __init__(self, function: FunctionType, node: ast.FunctionDef) -> None:
        code = function.__code__
        self.function, self.owner = function, code.co_varnames[0]
        self.locals = {*code.co_varnames, *code.co_cellvars}
        self.uses = _names(node)
        attributes = [inner for inner in ast.walk(node) if isinstance(inner, ast.Attribute)]
        self.stores = Counter(inner.attr for inner in attributes if not isinstance(inner.ctx, ast.Load))
        self.statements: list[Statement] = []
        self.grouped: set[int] = set()

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """Return some statements, rewritten. They are changed in the process."""
        result: list[ast.stmt] = []
        stores: list[_ReadBack] = []
        for node in self._grouped(body):
            first = len(self.statements)
            for new in self._statement(node):
                result.append(functools.reduce(lambda tree, store: store.visit(tree), stores, new))
            if isinstance(node, ast.Assign):
                made = enumerate(self.statements[first:], first)
                stores += [
                    _ReadBack(found, index, self.owner) for index, found in made if found.is_only_store and found.value
                ]
        return result

    def _grouped(self, body: list[ast.stmt]) -> Iterator[ast.stmt]:
        """Yield some statements. One such as ``peak = y.max().item()`` joins those that use it, under ``if True``."""
        start = 0
        while start < len(body):
            node, end = body[start], start + 1
            calls = {_called(inner) for inner in ast.walk(node)}
            if (
                isinstance(node, ast.Assign)
                and calls & _LEAVES_THE_GRAPH
                and not any(map(self._is_outside, node.targets))
            ):
                for last in range(end, min(start + _LONGEST_GROUP, len(body))):
                    group = _parsed("if True: pass", node)
                    group.body = body[start : last + 1]
                    if id(node) not in self.grouped and self._whole(group) is not None:
                        self.grouped.update(map(id, group.body))
                        node, end = group, last + 1
                        break
            yield node
            start = end

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        if isinstance(node, ast.Assign) and any(map(self._is_outside, node.targets)):
            return self._store(node)
        statement = self._whole(node) if self._may_interrupt(node) else None
        if isinstance(node, (ast.If, ast.For, ast.While, ast.With)):
            node.body = self.block(node.body)
        if isinstance(node, (ast.If, ast.For, ast.While)):
            node.orelse = self.block(node.orelse)
        return [node] if statement is None else self._optional(statement, node)

    def _is_outside(self, target: ast.expr) -> bool:
        """Return whether a target is an attribute, or an item of something other than a local variable."""
        if isinstance(target, ast.Subscript):
            return not (isinstance(target.value, ast.Name) and target.value.id in self.locals)
        return isinstance(target, ast.Attribute)

    def _tests_stored(self, node: ast.stmt) -> bool:
        return isinstance(node, ast.If) and any(
            getattr(part, "attr", "") in self.stores for part in ast.walk(node.test)
        )

    def _may_interrupt(self, node: ast.stmt) -> bool:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            owner = getattr(node.value.func, "value", None)  # a method of the module is rewritten itself
            return not (isinstance(owner, ast.Name) and owner.id in self.locals)
        if isinstance(node, (ast.Assert, ast.If)):
            return _may_read_values(node.test) or self._tests_stored(node)
        return isinstance(node, ast.With) or (isinstance(node, ast.AugAssign) and self._is_outside(node.target))

    def _whole(self, node: ast.stmt) -> Statement | None:
        """Return a statement as it is now, or None if it cannot run apart from its method."""
        inside, names = list(_in_scope(node)), _names(node)
        bound = {inner.id for inner in inside if isinstance(inner, ast.Name) and not isinstance(inner.ctx, ast.Load)}
        parameters = self.function.__code__.co_varnames[: len(inspect.signature(self.function).parameters)]
        if any(isinstance(inner, _JUMPS) for inner in inside) or names.keys() & {"super", "locals", "vars"}:
            return None
        if any(names[name] != self.uses[name] or name in parameters for name in bound):
            return None
        loops = [inner.target for inner in ast.walk(node) if isinstance(inner, ast.comprehension)]
        bound.update(name for target in loops for name in _names(target) if names[name] == self.uses[name])
        variables = tuple(name for name in names if name in self.locals and name not in bound)
        statement = Statement(self.function, copy.deepcopy(node), variables, tests_stored=self._tests_stored(node))
        target = node.targets[0] if isinstance(node, ast.Assign) and len(node.targets) == 1 else None
        if isinstance(target, ast.Attribute):
            statement.attribute = target.attr
            statement.is_only_store = self.stores[target.attr] == 1 and getattr(target.value, "id", "") == self.owner
        return statement

    def _optional(self, statement: Statement, node: ast.stmt) -> list[ast.stmt]:
        index = len(self.statements)
        self.statements.append(statement)
        ask = _parsed(f"_autolayout_cut_{index} = {_SWITCH!r}._autolayout_cut({index}, {self.owner})", node)
        test = _parsed(f"if not _autolayout_cut_{index}: pass", node)
        test.body = [node]
        return [ask, test]

    def _store(self, node: ast.Assign) -> list[ast.stmt]:
        """Split an assignment into computing the value, which is traced, and one store for each target."""
        if isinstance(node.value, (ast.List, ast.Dict, ast.ListComp, ast.DictComp, ast.Constant)):  # made where it runs
            statement = self._whole(node)
            return [node] if statement is None else self._optional(statement, node)
        name = f"_autolayout_value_{node.lineno}_{node.col_offset}"
        self.locals.add(name)
        compute = _parsed(f"{name} = 0", node)
        compute.value = node.value
        result = [compute]
        for target in node.targets:
            store = _parsed(f"_ = {name}", node)
            store.targets = [target]
            statement = self._whole(store) if self._is_outside(target) else None
            if statement is not None:
                statement.value = name
            result += [store] if statement is None else self._optional(statement, store)
        return result


@dataclass(frozen=True)
class Method:
    """A function, its statements that could be interruptions, and its rewritten code."""

    function: FunctionType
    statements: tuple[Statement, ...]
    code: CodeType

    def with_switch(self, switch: Rewriting) -> FunctionType:
        """Return the rewritten function. It asks ``switch`` whether to cut each statement."""
        constants = [switch if type(value) is str and value == _SWITCH else value for value in self.code.co_consts]
        rewritten = function_like(self.function, self.code.replace(co_consts=tuple(constants)))
        rewritten.__defaults__, rewritten.__kwdefaults__ = self.function.__defaults__, self.function.__kwdefaults__
        return rewritten


def _inner_codes(code: CodeType) -> list[CodeType]:
    return [value for value in code.co_consts if isinstance(value, CodeType)]


def rewritten(function: FunctionType) -> Method | None:
    """Return a method with the statements that could be interruptions, or None if it has none or cannot be read."""
    return _rewritten(function, function.__code__)


@functools.lru_cache(maxsize=512)
def _rewritten(function: FunctionType, code: CodeType) -> Method | None:
    found = unverified_definition(function)
    if not isinstance(found, ast.FunctionDef) or code.co_flags & _NOT_PLAIN_CALLS or not code.co_argcount:
        return None
    for inner in ast.walk(found):
        is_rebound = isinstance(inner, ast.Name) and inner.id == code.co_varnames[0] and type(inner.ctx) is not ast.Load
        if is_rebound or isinstance(inner, (ast.Global, ast.Nonlocal)) or getattr(inner, "id", "") == "locals":
            return None
    node = copy.deepcopy(found)
    rewriter = _Rewriter(function, node)
    body = rewriter.block(node.body)
    if not rewriter.statements or definition(function) is None:
        return None
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    new = compile_like(code, node.args, body)
    # Guards know an inner function by its code, so each stays the original's.
    pairs = _inner_codes(new), _inner_codes(code)
    if len({tuple((inner.co_name, inner.co_freevars) for inner in codes) for codes in pairs}) > 1:
        return None
    originals = iter(pairs[1])
    constants = tuple(next(originals) if isinstance(value, CodeType) else value for value in new.co_consts)
    return Method(function, tuple(rewriter.statements), new.replace(co_consts=constants))
