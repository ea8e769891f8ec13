"""What the observer knows about the Python code of torch, NumPy and the standard library, so as not to follow it."""

from __future__ import annotations

import abc
import contextlib
import importlib
import inspect
import logging
import os
import sys
from collections.abc import Container
from types import FrameType
from typing import Any, Protocol

import numpy as np

from autolayout import private
from autolayout.capture.numbers import TracedNumber
from autolayout.guards.object_info import is_special
from autolayout.guards.purity import Query
from autolayout.guards.sources import names

# These modules, and the library code that they call, have no effect, and read no state but what ``query_of`` finds.
# Those of autocast change its state, which the tracer checks for itself.
TRUSTED = names(
    "abc copyreg typing re importlib._bootstrap numpy._core numpy.core numpy.lib._function_base_impl torch.overrides "
    "torch.autograd.function torch.amp torch.cpu.amp torch.cuda.amp"
) | {private.OPERATOR_MODULE, *private.PYTREE_MODULES}
# What these do would be found anyway. They are named to give a better reason, and to save following them.
REFUSED = {
    "logging": ("logs a message", "Log outside forward."),
    "warnings": ("issues or filters a warning", "Warn outside forward."),
    "random": ("draws from, or seeds, a random generator in Python", "Draw with torch.rand instead."),
    "numpy.random": ("draws from NumPy's random generator", "Draw with torch.rand instead."),
    **dict.fromkeys(("numpy._core.memmap", "numpy.core.memmap"), ("maps a file", "Load it outside forward.")),
    "torch.utils.checkpoint": ("uses activation checkpointing", ""),
    private.DISABLE_MODULE: ("uses activation checkpointing, or another function that torch.compile leaves out", ""),
}
REFUSED["_py_warnings"] = REFUSED["warnings"]  # where Python 3.14 keeps that code
UNSEEN = {
    importlib.import_module.__code__: "imports a module by a computed name",
    **{
        function.__code__: "reads or changes NumPy's settings"
        for function in (np.geterr, np.seterr, np.get_printoptions, np.set_printoptions)
    },
    contextlib.suppress.__exit__.__code__: "suppresses exceptions",
    **{
        getattr(type(os.environ), name).__code__: "lists or changes the environment variables"
        for name in ("__iter__", "__len__", "__setitem__", "__delitem__", "__repr__")
    },
}
IMPORT = sys.modules["importlib._bootstrap"]._find_and_load.__code__
ENVIRONMENT_LOOKUP = type(os.environ).__getitem__.__code__
LOG_LEVEL_TEST = logging.Logger.isEnabledFor.__code__
# These are followed like any other code, since they do nothing unless that test says yes.
LOG_FUNCTIONS = {
    getattr(owner, name).__code__
    for owner in (logging, logging.Logger, logging.LoggerAdapter)
    for name in ("debug", "info", "warning", "error", "exception", "critical", "log")
} | {logging.LoggerAdapter.isEnabledFor.__code__}
MODULE_WRITERS = ("__init__", "__setattr__", "__delattr__")
# These run whenever an object dies, as the tracer's own do for each tensor.
WEAK_CALLBACKS = {("torch.utils.weak", "remove"), ("weakref", "remove"), ("_weakrefset", "_remove")}
SIGNATURES = {inspect.signature.__code__} | {
    member.fget.__code__
    for kind in (inspect.Signature, inspect.Parameter)
    for member in vars(kind).values()
    if isinstance(member, property) and member.fget is not None
}
_INSTANCE_TEST, _SUBCLASS_TEST = abc.ABCMeta.__instancecheck__.__code__, abc.ABCMeta.__subclasscheck__.__code__
PROTOCOL_TEST = type(Protocol).__instancecheck__.__code__
_PYTREE_TEST = private.pytree_node_type.__code__


def package_in(home: str, packages: Container[str]) -> str | None:
    """Return the innermost of these packages that a Python module lies in."""
    while home and home not in packages:
        home = home.rpartition(".")[0]
    return home or None


def query_of(frame: FrameType) -> Query | None:
    """Return the lookup in a registry of classes that a trusted function is about to make, if any."""
    code = frame.f_code
    if code is _PYTREE_TEST:
        return Query("is_pytree_node", _is_pytree_node, (_class_of(frame.f_locals[code.co_varnames[0]]),))
    if code is _INSTANCE_TEST or code is _SUBCLASS_TEST:
        base, value = (frame.f_locals[name] for name in code.co_varnames[:2])
        kind = _class_of(value) if code is _INSTANCE_TEST else value
        return Query("issubclass", _is_subclass, (kind, base)) if isinstance(kind, type) else None
    return None


def protocol_members(protocol: type) -> list[str]:
    """Return the attributes that ``isinstance`` may look for on an object, to test it against a Protocol."""
    declared = getattr(protocol, "__protocol_attrs__", None)  # from Python 3.12
    if declared is None:
        declared = [name for base in protocol.__mro__ for name in (*vars(base), *vars(base).get("__annotations__", ()))]
    return [name for name in declared if not is_special(name) and not name.startswith("_abc_")]


def _class_of(value: Any) -> type:
    return type(value.value if issubclass(type(value), TracedNumber) else value)


def _is_pytree_node(kind: type) -> bool:
    return kind in private.pytree.SUPPORTED_NODES


def _is_subclass(kind: type, base: abc.ABCMeta) -> bool:
    try:
        return abc.ABCMeta.__subclasscheck__(base, kind)
    except TypeError:  # a Protocol with data members answers only isinstance, until that has cached a no
        return False
