"""The targets of the nodes at which a graph runs the user's Python, and the guard that lets it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from autolayout import private
from autolayout.capture.interruptions import passive, places
from autolayout.capture.interruptions.passive import DATA, INPUTS, NONE, OUTPUT, Reader
from autolayout.capture.interruptions.places import Footprint, NotPassive, Place
from autolayout.capture.interruptions.statements import Statement
from autolayout.capture.program import Program
from autolayout.core.modules import base_class, original_of, own_method
from autolayout.guards.fast_check import FastCheck
from autolayout.guards.sources import is_rewritten

PRE_HOOKS, HOOKS = private.MODULE_HOOKS[:2]


class ModuleAt(NamedTuple):
    """Stands for a module among the values that an interruption is given."""

    path: str


def _filled(template: Any, root: nn.Module) -> Callable[[Iterator[Any]], Any]:
    """Return a function that builds a value from a node's arguments. A template is as in Interruption."""
    if template is None:
        return next
    if type(template) is ModuleAt:
        module = original_of(root.get_submodule(template.path))
        return lambda leaves: module
    kind, parts = template[0], [_filled(part, root) for part in template[1:]]
    return lambda leaves: kind([part(leaves) for part in parts])


def _moved(template: Any, move: Callable[[str], str]) -> Any:
    if type(template) is ModuleAt:
        return ModuleAt(move(template.path))
    return template and (template[0], *[_moved(part, move) for part in template[1:]])


def silent_hook(module: nn.Module, *values: Any) -> None:
    """Do nothing. In a throwaway copy, this takes the place of each hook that a graph calls."""


@dataclass(frozen=True)
class HookUse:
    """What one table of a module's forward hooks needs. ``counts`` has the lengths of all its tables of hooks."""

    table: str
    counts: tuple[int, ...]
    inputs: bool
    output: bool


def _live_hooks(module: nn.Module, table: str, counts: tuple[int, ...]) -> list[Any]:
    state = vars(module)
    if any(state[name] for name in (*private.MODULE_HOOKS[2:], *private.HOOK_OPTIONS)):
        raise NotPassive("is a backward hook, or was registered with options")
    if tuple([len(state[name]) for name in private.MODULE_HOOKS]) != counts:
        raise NotPassive("is of another kind than before")
    return list(state[table].values())


def read_hooks(module: nn.Module, table: str) -> tuple[HookUse, Footprint]:
    """Return what a module's pre-hooks, or its forward hooks, need and may do. Raises NotPassive."""
    footprint = Footprint()
    reader = Reader(footprint, None, {})
    counts = tuple(len(vars(module)[name]) for name in private.MODULE_HOOKS)
    given: list[passive.Values] = [[module], [INPUTS], [OUTPUT]] if table == HOOKS else [[module], [INPUTS]]
    for hook in footprint.look(_live_hooks, module, table, counts):
        results = [] if hook is silent_hook else reader.call(hook, given, {})
        if not all(result is NONE or result is given[-1][0] for result in results):
            raise NotPassive("may return a replacement")
    return HookUse(table, counts, INPUTS in reader.used, OUTPUT in reader.used), footprint


def read_statement(statement: Statement, module: nn.Module, values: Sequence[Any]) -> Footprint:
    """Return what a statement may do with these values of its variables. Raises NotPassive."""
    footprint = Footprint()
    variables = dict(zip(statement.variables, map(values_for, values), strict=True))
    Reader(footprint, statement.function, variables).run([statement.node])
    if statement.is_read_back:
        footprint.kept.append(Place(vars(module), statement.attribute))
    return footprint


def values_for(value: Any) -> passive.Values:
    """Return what stands for a variable's value. Of all objects, only a module is the same one in every call."""
    return [value] if isinstance(value, nn.Module) else [DATA if places.is_data(value) else passive.OTHER]


def _same_function(module: nn.Module, name: str, function: Any) -> list[Any]:
    if places.class_member(base_class(module), name) is not function:
        raise NotPassive("belongs to a method that was replaced")
    return []


@dataclass(frozen=True)
class Interruption:
    """Runs a module's hooks, or one statement of one of its methods.

    Called as it is, as when layers are timed, it does nothing. Only what ``bound_to`` returns runs the user's code.

    Attributes:
        module: The module's path.
        method: The name of the statement's method, or empty for hooks.
        template: How to build the statement's variables, or the hooks' arguments, from the node's arguments: None for
            the next of those, a ModuleAt, or a tuple of a class and the templates of its items.
        where: The source line, as text.
    """

    module: str
    method: str
    code: Statement | HookUse = field(repr=False)
    template: tuple
    where: str

    @property
    def __name__(self) -> str:
        return "run_statement" if self.method else "run_hooks"

    def __call__(self, *leaves: Any) -> None:
        """Do nothing."""

    def moved(self, move: Callable[[str], str]) -> Interruption:
        """Return the same with each module's path changed."""
        return Interruption(move(self.module), self.method, self.code, _moved(self.template, move), self.where)

    def _is_silenced(self, module: nn.Module) -> bool:
        return bool(self.method) and is_rewritten(own_method(module, self.method))

    def bound_to(self, root: nn.Module) -> Callable[..., None]:
        """Return the function that runs it for the graph of ``root``."""
        module, code = original_of(root.get_submodule(self.module)), self.code
        if self._is_silenced(module):
            return self
        build = _filled(self.template, root)
        run = code.run if isinstance(code, Statement) else functools.partial(run_hooks, module, code.table)
        return lambda *leaves: run(*build(iter(leaves)))

    def footprint(self, root: nn.Module) -> Footprint:
        """Return what it may do now. Raises NotPassive."""
        module, code = original_of(root.get_submodule(self.module)), self.code
        if self._is_silenced(module):
            return Footprint()
        if isinstance(code, HookUse):
            use, footprint = read_hooks(module, code.table)
            if use.counts != code.counts or use.inputs > code.inputs or use.output > code.output:
                raise NotPassive("is of another kind than before")
            return footprint
        footprint = read_statement(code, module, _filled(self.template, root)(iter(int, 1)))
        footprint.look(_same_function, module, self.method, code.function)
        return footprint


def run_hooks(module: nn.Module, table: str, *values: Any) -> None:
    """Call hooks that are known to return no replacement."""
    for hook in tuple(vars(module)[table].values()):
        hook(module, *values)


def template_of(value: Any, paths: dict[int, str], leaves: list[Any], is_leaf: Callable[[Any], bool]) -> Any:
    """Return a value's template, and add its leaves to a list. Raises NotPassive if a graph could not build it."""
    if type(value) in (tuple, torch.Size):
        return type(value), *[template_of(item, paths, leaves, is_leaf) for item in value]
    if id(original_of(value)) in paths:
        return ModuleAt(paths[id(original_of(value))])
    if not is_leaf(value):
        raise NotPassive(f"is given a {type(value).__name__}")
    leaves.append(value)
    return None


class InterruptionGuard:
    """Decides before each call whether a graph's interruptions are still passive, and leave its assumptions alone."""

    def __init__(self, program: Program, module: nn.Module) -> None:
        self.interruptions = list(dict.fromkeys(row.target for row in program.rows if type(row.target) is Interruption))
        self._module = module
        self._shown: tuple[FastCheck | None, list[Footprint]] = None, []

    def forget(self) -> None:
        """Let go of the user's objects."""
        self._shown = None, []

    def problem(self, assumed: FastCheck) -> str | None:
        """Return why the graph may not run, or None. ``assumed`` holds the places that its state guard read."""
        then, footprints = self._shown
        if not self.interruptions or (then is assumed and all(map(Footprint.holds, footprints))):
            return None
        self.forget()
        footprints = []
        for interruption in self.interruptions:
            try:
                footprints.append(interruption.footprint(self._module))
            except NotPassive as cause:
                return f"{'the statement' if interruption.method else 'a hook'} at {interruption.where} now {cause}"
        if places.is_noticed(footprints, assumed):
            return "a hook or a store may change something that the model reads"
        self._shown = assumed, footprints
        return None
