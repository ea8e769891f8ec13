"""Choose the interruptions while a call is watched, and leave them out of the copies that planning runs.

In the watched call each runs once, unobserved. A traced copy adds a node in its place. Any other copy just skips it.
"""

from __future__ import annotations

import ast
import inspect
import logging
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from autolayout import private
from autolayout.capture.frames import source_of
from autolayout.capture.interruptions import nodes, places
from autolayout.capture.interruptions.nodes import HOOKS, PRE_HOOKS, HookUse, Interruption
from autolayout.capture.interruptions.passive import Reader
from autolayout.capture.interruptions.places import Footprint, NotPassive
from autolayout.capture.interruptions.statements import Method, Statement, rewritten
from autolayout.capture.numbers import TracedNumber
from autolayout.capture.program import NodeInfo, SourceLine
from autolayout.capture.tracer import Tracer, is_plain
from autolayout.core.arguments import CONSTANTS
from autolayout.core.modules import base_class, is_library, original_of, own_method
from autolayout.core.objects import MISSING
from autolayout.errors import swallowed
from autolayout.guards.object_info import atom_text
from autolayout.guards.sources import Rewriting

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Cuts:
    """The interruptions that a watched call had: by a module's path, and then by a method's or a table's name."""

    statements: dict[tuple[str, str], tuple[Method, set[int]]] = field(default_factory=dict)
    hooks: dict[tuple[str, str], tuple[HookUse, SourceLine | None]] = field(default_factory=dict)
    have_output: bool = False
    written: set[int] = field(default_factory=set)  # the ids of the containers that they may store to


def _is_leaf(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return is_plain(value)
    return issubclass(type(value), TracedNumber) or type(value) in (*CONSTANTS, int, float)


def _methods(kind: type, entry_points: Sequence[str]) -> Iterator[tuple[str, Method]]:
    """Yield the methods with possible interruptions that some methods of a class are, or may call."""
    names = list(dict.fromkeys(entry_points))
    for name in names:  # the list grows meanwhile
        for base in kind.__mro__:
            function = vars(base).get(name)
            if type(function) is FunctionType and not is_library(function.__globals__.get("__name__")):
                names += [other for other in function.__code__.co_names if other not in names and other[:2] != "__"]
                if function is places.class_member(kind, name) and (method := rewritten(function)) is not None:
                    yield name, method


def _source(statement: Statement) -> SourceLine | None:
    return source_of(statement.function.__code__, statement.node.lineno)


class _Switch(Rewriting):
    """What a rewritten method asks. ``cut`` takes a statement's index, the module and the method's frame."""

    def __init__(self, method: Method, cut: Callable[[int, nn.Module, FrameType], bool]) -> None:
        self.original, self.method, self.cut = method.function.__code__, method, cut
        self.check_read_back: Callable[[Statement, nn.Module, Any], Any] | None = None

    def _autolayout_cut(self, index: int, module: nn.Module) -> bool:
        return self.cut(index, module, sys._getframe(1))

    def _autolayout_read_back(self, index: int, module: nn.Module, value: Any) -> Any:
        check = self.check_read_back
        return value if check is None else check(self.method.statements[index], module, value)


class Cutter:
    """Makes the cuts of a watched call.

    Args:
        tracer: The call's tracer.
        paths: The path of each of the model's modules, by its id.
    """

    def __init__(self, tracer: Tracer, paths: dict[int, str]) -> None:
        self.tracer, self.paths, self.cuts = tracer, paths, Cuts()
        self._functions: dict[tuple[type, str], dict[str, FunctionType]] = {}

    def functions(self, module: nn.Module, entry_point: str) -> dict[str, FunctionType]:
        """Return by name the rewritten functions to call in place of a module's methods."""
        key = base_class(module), entry_point
        if key not in self._functions:
            self._functions[key] = {}
            try:
                for name, method in _methods(key[0], ("forward", entry_point)):
                    self._functions[key][name] = self._function(name, method)
            except Exception as error:
                swallowed(logger, error, f"reading the source of {key[0].__name__}")
        return {name: function for name, function in self._functions[key].items() if not own_method(module, name)}

    def _function(self, name: str, method: Method) -> FunctionType:
        cutter = weakref.proxy(self)  # caches of code objects keep the switch
        switch = _Switch(method, lambda *place: cutter._cut(name, method, *place))
        switch.check_read_back = lambda *read: cutter._check_read_back(*read)
        return method.with_switch(switch)

    def _check_read_back(self, statement: Statement, module: nn.Module, value: Any) -> Any:
        with self.tracer.paused():
            found = getattr(module, statement.attribute)
            if found is not value:
                self.tracer.block(f"reads self.{statement.attribute}, which changes while the model runs")
            return found

    def _attempt(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return what a function finds, or None if the code that it asks about has to be traced like any other."""
        try:
            return None if self.tracer.finished else function(*args)
        except NotPassive as cause:
            logger.debug("code in %r is no interruption, because it %s", self.tracer.frame.path, cause)
        except Exception as error:
            swallowed(logger, error, "reading a hook or a statement")
        return None

    def _note(self, footprint: Footprint, values: Sequence[Any]) -> bool:
        """Take note of an interruption that is about to run. Return True, or raise NotPassive for unfit values."""
        tracer, leaves = self.tracer, []  # type: ignore[var-annotated]
        nodes.template_of(tuple(values), self.paths, leaves, _is_leaf)
        for leaf in leaves:
            tracer.argument(leaf, {})
            if isinstance(leaf, torch.Tensor) and id(leaf) not in tracer.attributes:
                footprint.tensor_attributes.append(vars(leaf))
        tracer.mutations.reach(*[place.owner for place, _ in footprint.writes if place.key is None])
        tracer.mutations.check()
        tracer.mutations.may_have_changed = True
        tracer.operations += 1
        tracer.frame.interruptions.append(footprint)
        self.cuts.have_output |= footprint.has_output
        self.cuts.written.update(id(place.owner) for place, _ in footprint.writes)
        return True

    def _cut(self, name: str, method: Method, index: int, module: nn.Module, frame: FrameType) -> bool:
        statement = method.statements[index]
        with self.tracer.paused():
            values = [original_of(frame.f_locals.get(variable, MISSING)) for variable in statement.variables]
            if not self._attempt(self._accept, statement, original_of(module), values):
                return False
            key = self.paths[id(original_of(module))], name
            self.cuts.statements.setdefault(key, (method, set()))[1].add(index)
            statement.run(*values)
        return True

    def _accept(self, statement: Statement, module: nn.Module, values: list[Any]) -> bool:
        if _is_a_setting(statement, module, values):
            return False
        footprint = nodes.read_statement(statement, module, values)
        # Any other branch is traced, and the statements inside it are asked in their turn.
        if isinstance(statement.node, ast.If) and not isinstance(statement.node.test, ast.Constant):
            test = Footprint()
            variables = dict(zip(statement.variables, map(nodes.values_for, values), strict=True))
            Reader(test, statement.function, variables).evaluate(statement.node.test)
            is_needed = test.reads_values or (statement.tests_stored and footprint.has_output)
        else:
            is_needed = footprint.reads_values or footprint.has_output or bool(footprint.writes)
        return is_needed and self._note(footprint, values)

    def hooks(self, module: nn.Module) -> dict[str, Any] | None:
        """Return what ``run_hooks`` needs for each table of a module's hooks, or None if a graph cannot call them."""
        tables = [table for table in (PRE_HOOKS, HOOKS) if vars(module)[table]]
        return self._attempt(lambda: {table: nodes.read_hooks(module, table) for table in tables}) or None

    def run_hooks(self, module: nn.Module, found: Any, *values: Any) -> None:
        """Run one table of hooks."""
        use, footprint = found
        key = self.paths[id(module)], use.table
        if self._attempt(self._note, footprint, _wanted(use, values)):
            self.cuts.hooks[key] = use, _hook_source(next(iter(vars(module)[use.table].values())))
        else:
            self.tracer.block(f"calls {key[0]!r}, whose hooks are given more than tensors and numbers")
            self.tracer.mutations.may_have_changed = True
        nodes.run_hooks(module, use.table, *values)


def _is_a_setting(statement: Statement, module: nn.Module, values: list[Any]) -> bool:
    """Return whether a statement stores a number or the like that is there already, or that may be put back later.

    Guards cover both, even if the graph reads the attribute.
    """
    if not statement.attribute:
        return False
    literal = getattr(statement.node.value, "value", [])  # type: ignore[attr-defined]
    value = values[statement.variables.index(statement.value)] if statement.value else literal
    if (text := atom_text(value)) is None:
        return False
    if statement.is_only_store:
        return text == atom_text(vars(module).get(statement.attribute, MISSING))
    return value is not None


def _wanted(use: HookUse, values: Sequence[Any]) -> list[Any]:
    """Return the arguments of some hooks, with None for those that none of them looks at."""
    return [value if is_used else None for value, is_used in zip(values, (use.inputs, use.output), strict=False)]


def _hook_source(hook: Any) -> SourceLine | None:
    hook = getattr(hook, "func", hook)
    return source_of(getattr(hook if inspect.isroutine(hook) else type(hook).__call__, "__code__", None))


def silence(model: nn.Module, cuts: Cuts, replayer: Replayer | None = None) -> None:
    """Leave the interruptions out of a throwaway copy. With a replayer, each statement becomes a node."""
    for path, table in cuts.hooks:
        hooks = vars(model.get_submodule(path))[table]
        hooks.update(dict.fromkeys(hooks, nodes.silent_hook))
    functions: dict[tuple, FunctionType] = {}
    replayer = replayer and weakref.proxy(replayer)  # caches of code objects keep the switch
    for (path, name), (method, indices) in cuts.statements.items():
        key = name, method.function, frozenset(indices)
        if key not in functions:
            functions[key] = method.with_switch(_Switch(method, _skipper(name, method, indices, replayer)))
        module = model.get_submodule(path)
        vars(module)[name] = MethodType(functions[key], module)


def _skipper(name: str, method: Method, indices: set[int], replayer: Replayer | None) -> Callable[..., bool]:
    def cut(index: int, module: nn.Module, frame: FrameType) -> bool:
        if replayer is not None and index in indices:
            replayer.add_statement(name, method.statements[index], module, frame)
        return index in indices

    return cut


class Replayer:
    """Adds a node for each of a watched call's cuts, while a copy is traced. It is used as a Cutter is."""

    def __init__(self, tracer: Tracer, paths: dict[int, str], cuts: Cuts, model: nn.Module) -> None:
        self.tracer, self.paths, self.cuts = tracer, paths, cuts
        silence(model, cuts, self)

    def functions(self, module: nn.Module, entry_point: str) -> dict[str, FunctionType]:
        return {}  # the copy has them already

    def hooks(self, module: nn.Module) -> dict[str, Any] | None:
        path, tables = self.paths[id(module)], [table for table in private.MODULE_HOOKS if vars(module)[table]]
        found = {table: self.cuts.hooks.get((path, table)) for table in tables}
        return found if all(found.values()) else None

    def run_hooks(self, module: nn.Module, found: Any, *values: Any) -> None:
        use, source = found
        self._add(module, "", use, _wanted(use, values), source, True)

    def add_statement(self, name: str, statement: Statement, module: nn.Module, frame: FrameType) -> None:
        """Add the node for a statement that the method is about to skip."""
        if self.tracer.pauses or self.tracer.finished:
            return
        with self.tracer.paused():
            values = [frame.f_locals.get(variable, MISSING) for variable in statement.variables]
            exposed = [
                v for variable, v in zip(statement.variables, values, strict=True) if variable in statement.exposed
            ]
            hands_out = any(type(value) is tuple or isinstance(value, torch.Tensor) for value in exposed)
            hands_out |= statement.may_store and torch.is_grad_enabled()
            self._add(module, name, statement, values, _source(statement), hands_out)

    def _add(
        self, module: nn.Module, method: str, code: Any, values: list[Any], source: SourceLine | None, hands_out: bool
    ) -> None:
        tracer, path, leaves = self.tracer, self.paths[id(module)], []  # type: ignore[var-annotated]
        tracer.operations += 1
        tracer.frame.interruptions.append(Footprint())
        try:
            template = nodes.template_of(tuple(values), self.paths, leaves, _is_leaf)
        except NotPassive as cause:
            tracer.block(f"has a hook or a statement that {cause}")
            return
        target = Interruption(path, method, code, template, str(source or repr(path)))
        meta = NodeInfo(None, path, source, effect=True, hands_out=hands_out)
        tracer.add(
            "call_function", target, tuple(tracer.argument(leaf, {}) for leaf in leaves), {}, meta, target.__name__
        )
