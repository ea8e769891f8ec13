"""Record what the Python code of one traced call loaded, and find the objects that those loads lead to now.

``Reads`` is the record. A source, as in Dynamo, says where a value comes from, such as ``config.sizes["neck"]``, and
``resolve`` follows one in a live function. Code objects are known by their ``digest``.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import sys
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from autolayout import private
from autolayout.core.objects import MISSING, contents
from autolayout.guards.fast_check import FastCheck
from autolayout.guards.object_info import class_name

# A source starts with a GLOBAL, CELL or IMPORT step, and goes on with ATTRIBUTE and ITEM steps. Each step is one of
# these words and a name or key.
Source = tuple[tuple[str, Any], ...]
GLOBAL, CELL, IMPORT, ATTRIBUTE, ITEM = "global", "cell", "import", "attribute", "item"

# The kinds of Read, beside ATTRIBUTE.
CODE = "code"  # a function ran, and maybe loaded a source
ENVIRONMENT = "environment"  # an environment variable was looked up
LOG_LEVEL = "log level"  # a logger was asked whether it is enabled for this level
WHOLE = "whole"  # every attribute of a class's instances was read, as vars() does
NUMBER = "number"  # the value of a 0-d buffer of this name was used as a Python number
FEATURE = "feature"  # one of those below
_SETS = {  # the attribute of Reads for each kind
    ATTRIBUTE: "names",
    ENVIRONMENT: "environment",
    LOG_LEVEL: "log_levels",
    WHOLE: "whole",
    NUMBER: "numbers",
    FEATURE: "features",
}

EVERY_CLASS = "*"
COMPARES_IDENTITY = "compares identity"
COMPARES_OBJECTS = "compares two objects that are not constants"
MAKES_TEXT = "turns objects into text"
ASKS_TENSORS = "asks tensors for Python attributes"
CALLS_ITSELF = "calls its own module"


def names(text: str) -> frozenset[str]:
    """Return the words of a text, for tables of names."""
    return frozenset(text.split())


class Read(NamedTuple):
    """One fact about what a call loaded. For CODE, ``key`` is the code's digest."""

    kind: str
    key: str
    source: Source = ()


@dataclass
class Reads:
    """The Reads of one call, by kind."""

    names: set[str] = field(default_factory=set)
    sources: dict[str, set[Source]] = field(default_factory=dict)  # by the digest of each code object that ran
    environment: set[str] = field(default_factory=set)
    log_levels: set[str] = field(default_factory=set)
    whole: set[str] = field(default_factory=set)
    numbers: set[str] = field(default_factory=set)
    features: set[str] = field(default_factory=set)

    def add(self, read: Read) -> None:
        """Take in one Read."""
        if read.kind == CODE:
            sources = self.sources.setdefault(read.key, set())
            if read.source:
                sources.add(read.source)
        else:
            getattr(self, _SETS[read.kind]).add(read.key)

    def is_whole(self, kind: type) -> bool:
        """Return whether the code read every attribute of this class's instances."""
        return EVERY_CLASS in self.whole or class_name(kind) in self.whole


class Rewriting:
    """Lies among the constants of code that autolayout rewrote. Guards take that code for the ``original``."""

    original: CodeType


def is_rewritten(method: Any) -> bool:
    """Return whether an attribute of a module is a method that autolayout rewrote."""
    function = method.__func__ if type(method) is MethodType else None
    return type(function) is FunctionType and any(isinstance(c, Rewriting) for c in function.__code__.co_consts)


def _constant(value: Any) -> object:
    if isinstance(value, CodeType):
        return digest(value)
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


@functools.lru_cache(maxsize=8192)
def digest(code: CodeType) -> str:
    """Return a name for what a code object does, which stays the same when its file is imported again."""
    code = next((value.original for value in code.co_consts if isinstance(value, Rewriting)), code)
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags, code.co_varnames
    body = code.co_names, code.co_freevars, [_constant(value) for value in code.co_consts]
    handlers = getattr(code, "co_exceptiontable", b"")
    return hashlib.sha1(code.co_code + handlers + repr((signature, body)).encode()).hexdigest()[:16]


@functools.lru_cache(maxsize=8192)
def digests_within(code: CodeType) -> tuple[str, ...]:
    """Return the digest of a code object, then those of the functions and comprehensions written inside it."""
    inner = [value for value in code.co_consts if isinstance(value, CodeType)]
    return digest(code), *(name for value in inner for name in digests_within(value))


NOT_STATE: Any = object()
BY_KEY = ".get()"  # ends the step to a dict in which the code only looks keys up


def _entry(table: dict, key: Any, fast_check: FastCheck) -> Any:
    fast_check.table(table, {key})
    return table.get(key, MISSING)


def _start(function: FunctionType, step: str, name: str, fast_check: FastCheck) -> Any:
    if step == GLOBAL:
        if private.is_compiling_flag(function.__globals__, name):
            return NOT_STATE  # or torch.compile could never be shown the graph of a model that asks
        value = _entry(function.__globals__, name, fast_check)
        if value is MISSING:
            return _entry(function.__builtins__, name, fast_check)  # type: ignore[attr-defined]
        return value
    if step == IMPORT:
        return _entry(
            sys.modules, importlib.util.resolve_name(name, function.__globals__.get("__package__")), fast_check
        )
    if name not in function.__code__.co_freevars:
        return NOT_STATE  # a local variable that an inner function shares
    cell = (function.__closure__ or ())[function.__code__.co_freevars.index(name)]
    if contents(cell) is MISSING:
        return fast_check.probe(lambda: [contents(cell)])[0]
    return fast_check.attribute(cell, "cell_contents")


def _is_stored(module: ModuleType, name: str) -> bool:
    """Return whether a Python module's attribute is simply the entry in its namespace."""
    return name in vars(module) and not any(name in vars(kind) for kind in type(module).__mro__)


def resolve(function: FunctionType, source: Source, fast_check: FastCheck) -> tuple[str, Any]:
    """Follow a source for as long as it goes through Python modules and plain dicts.

    Returns:
        The part that was followed, in words, and the object that it ends at. What the code does with that object is
        covered by describing it. The object is NOT_STATE for a variable that lives only during the call.
    """
    (step, name), *rest = source
    value, text = _start(function, step, name, fast_check), name
    for later, key in rest:
        if later == ATTRIBUTE and issubclass(type(value), ModuleType) and _is_stored(value, key):
            value, text = _entry(vars(value), key, fast_check), f"{text}.{key}"
        elif later != ATTRIBUTE and type(value) is dict:
            value, text = _entry(value, key, fast_check), f"{text}[{key!r}]"
        else:
            if (later, key) == (ATTRIBUTE, "get") and issubclass(type(value), dict):
                text += BY_KEY
            break
    words = {GLOBAL: "the global", CELL: "the closure variable", IMPORT: "the import"}
    return f"{words[step]} {text}", value
