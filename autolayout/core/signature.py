"""Name a call's arguments, and rewrite one spelling of a call as another that means the same."""

from __future__ import annotations

import dis
import inspect
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from autolayout.core.objects import contents

Named = list[tuple[str, Any]]  # a call's arguments, each with its name


def name_arguments(positional: tuple[str, ...], args: tuple, kwargs: Mapping[str, Any]) -> Named:
    """Return a call's arguments with their names. Those that could be positional come first, in their order."""
    named = list(zip(positional, args, strict=False))
    if len(args) > len(positional):
        named += [(f"arg{index}", args[index]) for index in range(len(positional), len(args))]
    if kwargs:
        named += [(name, kwargs[name]) for name in positional if name in kwargs]
        named += [pair for pair in kwargs.items() if pair[0] not in positional]
    return named


@dataclass(frozen=True)
class Signature:
    """What a function's parameters say about which calls are the same."""

    positional: tuple[str, ...] = ()
    declared: frozenset[str] = frozenset()  # the parameters that have a name, unlike those in *args and **kwargs
    defaults: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Signature:
        """Read a function's signature, through its decorators.

        A decorator that looks an argument up by name can tell how it was passed. Such an argument gets another name
        when it is positional, and has no default other than None, which is what ``kwargs.get`` gives.
        """
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):  # some builtins have none
            return cls()
        looked_up = _strings_in_decorators(function)
        positional, declared, defaults = [], set(), []
        for parameter in parameters:
            name, default = parameter.name, parameter.default
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            declared.add(name)
            if parameter.kind is not parameter.KEYWORD_ONLY:
                positional.append(f"{name} (by position)" if name in looked_up else name)
            if default is not parameter.empty and (default is None or name not in looked_up):
                defaults.append((name, default))
        return cls(tuple(positional), frozenset(declared), tuple(defaults))

    def respell(self, named: Named, wanted: tuple[str, ...]) -> Named:
        """Return the same call with the ``wanted`` arguments in their order, as far as that keeps its meaning.

        Defaults are filled in or left out. What cannot be made to fit stays as it is, so that the result differs.
        """
        given, defaults = dict(named), dict(self.defaults)
        if len(given) != len(named) or self._undeclared(given) != self._undeclared(wanted):
            return self._without_defaults(named, wanted, defaults)
        known = defaults | given
        fitting = [(name, known[name]) for name in wanted if name in known]
        others = [pair for pair in named if pair[0] not in wanted]
        return fitting + self._without_defaults(others, wanted, defaults)

    def _undeclared(self, names: Any) -> list[str]:
        """Return the names that land in ``*args`` or ``**kwargs``, where the function can see their order."""
        return [name for name in names if name not in self.declared]

    @staticmethod
    def _without_defaults(named: Named, wanted: tuple[str, ...], defaults: dict[str, Any]) -> Named:
        return [
            (name, value)
            for name, value in named
            if name in wanted or name not in defaults or not _is_same(value, defaults[name])
        ]


def _is_same(value: Any, default: Any) -> bool:
    if value is default:
        return True
    if type(value) is not type(default):
        return False
    if type(value) is tuple:
        return len(value) == len(default) and all(map(_is_same, value, default))
    return type(value) in (int, float, str, bytes) and repr(value) == repr(default)  # == takes -0.0 for 0.0


def ignored_parameters(function: Callable[..., Any]) -> frozenset[str]:
    """Return the optional parameters that neither a function nor its decorators can read.

    The ``generator`` of a diffusers VAE's ``decode`` is one: pipelines pass it, and it makes no difference.
    """
    *wrappers, innermost = chain = _chain(function)
    if not all(isinstance(each, types.FunctionType) for each in chain):
        return frozenset()
    for wrapper in wrappers:
        loops = any(step.opname == "GET_ITER" for step in dis.get_instructions(wrapper))
        if loops or {"items", "values", "bind"} & set(wrapper.__code__.co_names):
            return frozenset()
    code = innermost.__code__
    if {"locals", "vars", "eval", "exec", "_getframe", "currentframe"} & set(code.co_names):
        return frozenset()
    read = {*code.co_cellvars, *_strings_in_decorators(function)}
    for step in dis.get_instructions(code):
        if step.opcode in dis.haslocal:  # from Python 3.13, one instruction may name two variables
            read.update(step.argval if isinstance(step.argval, tuple) else [step.argval])
    return frozenset(name for name, _ in Signature.of(function).defaults if name not in read)


def _chain(function: Any) -> list[Any]:
    """Return a function's wrappers, outermost first, and then the function that they wrap."""
    wrappers: list[Any] = []
    innermost = inspect.unwrap(function, stop=wrappers.append)
    return [getattr(each, "__func__", each) for each in (*wrappers, innermost)]


def _strings_in_decorators(function: Any) -> set[str]:
    """Return the strings that a function's wrappers hold, as constants or in their closures."""
    found: list[Any] = []
    for wrapper in _chain(function)[:-1]:
        if isinstance(wrapper, types.FunctionType):
            found += [*wrapper.__code__.co_consts, *map(contents, wrapper.__closure__ or ())]
    found += [item for group in found if type(group) in (tuple, list, set, frozenset, dict) for item in group]
    return {item for item in found if type(item) is str}
