"""The compiled code that a graph may leave out, because it has no effect and reads nothing but its arguments.

These are lists of what is known to be safe. A call of anything else keeps its module in Python.
"""

from __future__ import annotations

import abc
import array
import collections
import contextvars
import functools
import re
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from autolayout import devices
from autolayout.guards.sources import names

# They read or write attributes that their arguments name, so capture has to see those arguments.
REFLECTIVE = (getattr, hasattr, setattr, delattr, vars, dir)

_PURE_BUILTINS = names(
    "abs all any ascii bin callable chr divmod format hash hex id isinstance issubclass iter len locals max min next "
    "oct ord pow repr round sorted sum __build_class__"
)
_PURE_MODULES = names("math cmath _operator _functools itertools _heapq _bisect _struct _abc _collections")
_PURE_NUMPY = names(
    "array asarray asanyarray ascontiguousarray arange zeros empty concatenate where dot result_type promote_types "
    "can_cast normalize_axis_index"
)
_PURE_TORCH = names(
    "_has_torch_function _has_torch_function_unary _has_torch_function_variadic _log_api_usage_once _infer_size"
)
# Their methods change nothing but the object itself, and capture sees that.
_PURE_CLASSES: tuple[type, ...] = (
    object, str, bytes, bytearray, int, float, complex, tuple, list, dict, set, frozenset, range, slice,
    collections.deque, collections.OrderedDict, collections.defaultdict, array.array, types.MappingProxyType,
    types.SimpleNamespace, types.GeneratorType, type({}.keys()), type({}.items()), re.Pattern, re.Match,
    contextvars.ContextVar, BaseException, np.ndarray, np.generic, np.ufunc, np.dtype, torch.Size,
)  # fmt: skip
_IMPURE_METHODS = frozenset({"tofile", "dump", "__dir__"})
_PURE_CONSTRUCTORS = names(
    "builtins collections itertools functools operator types typing weakref re array decimal _contextvars numpy torch"
)
_FLAG = re.compile(r"_?(cuda_|xpu_|dispatch_)?(is|get|has)[_A-Z]")
_DEVICE_FLAG = re.compile(r"_(cuda|xpu)_is[A-Z]")  # these raise where there is no such device

GRAD_MODE = frozenset({"is_grad_enabled", "_set_grad_enabled"})


@dataclass(frozen=True)
class Query:
    """A question about classes that code asked of a registry, and that a guard asks again."""

    name: str
    function: Callable[..., bool]
    classes: tuple[type, ...]

    @property
    def __name__(self) -> str:
        return f"{self.name}({', '.join(kind.__name__ for kind in self.classes)})"


def name_of(function: Any) -> str:
    """Return a compiled function's name as a user would write it."""
    home = getattr(function, "__module__", None)
    name = getattr(function, "__qualname__", None) or function.__name__
    return name if home in (None, "builtins") else f"{home.lstrip('_')}.{function.__name__}"


def _home(function: Any) -> str:
    return str(getattr(function, "__module__", None))


def _defining_class(method: Any) -> type | None:
    owner = method.__self__
    kinds = type(owner).__mro__
    if isinstance(owner, type):
        kinds = owner.__mro__ + kinds
    compiled = (types.BuiltinFunctionType, types.MethodDescriptorType, types.ClassMethodDescriptorType, staticmethod)
    return next((kind for kind in kinds if isinstance(vars(kind).get(method.__name__), compiled)), None)


def is_method(function: Any) -> bool:
    """Return whether a compiled function is bound to an object, rather than to a Python module or to nothing."""
    owner = function.__self__
    return owner is not None and not issubclass(type(owner), types.ModuleType) and function.__module__ is None


def is_pure(function: Any) -> bool:
    """Return whether a compiled function or bound method is known to be safe to leave out of a graph."""
    name, home = function.__name__, _home(function)
    if name in ("__instancecheck__", "__subclasscheck__"):
        return True
    if is_method(function):
        kind = _defining_class(function)
        return (
            kind is not None and name not in _IMPURE_METHODS and (kind in _PURE_CLASSES or kind.__module__ == "numpy")
        )
    if home == "builtins":
        return name in _PURE_BUILTINS
    if home.startswith("numpy"):
        return name in _PURE_NUMPY
    if home.startswith("torch"):
        return name in _PURE_TORCH
    return home in _PURE_MODULES or function in (str.maketrans, bytes.maketrans)


def is_torch_function(function: Any) -> bool:
    """Return whether a compiled function is torch's own or a tensor's method, which the tracer may get to see."""
    if is_method(function):
        return issubclass(type(function.__self__), torch.Tensor)
    return _home(function).partition(".")[0] == "torch"


def is_pure_class(kind: type) -> bool:
    """Return whether making an instance of a compiled class is known to have no effect."""
    return kind.__module__ in _PURE_CONSTRUCTORS or kind.__module__ == "numpy.dtypes"


def is_pure_numpy(function: Any) -> bool:
    """Return whether an object is one of NumPy's array functions, other than those that use files."""
    if type(function) is np.ufunc:
        return True
    return type(function) is type(np.prod) and not function.__name__.startswith(("save", "load"))


def _autocast_enabled() -> list[Any]:
    return list(map(torch.is_autocast_enabled, devices.TYPES))


def _autocast_dtypes() -> list[Any]:
    return list(map(torch.get_autocast_dtype, devices.TYPES))


def _answer_or_error(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except RuntimeError as error:
        return f"raises {type(error).__name__}"


def flag_reader(function: Any) -> Callable[[], list[Any]] | None:
    """Return how to repeat a read of one of torch's process-wide or per-thread flags, or None if it is no such read."""
    name = function.__name__
    if function is abc.get_cache_token:  # by which singledispatch notices ABC.register
        return lambda: [function()]
    if is_method(function) or not is_torch_function(function) or not _FLAG.match(name):
        return None
    if name in GRAD_MODE or name in _PURE_TORCH:
        return None
    if "autocast" in name and "cache" not in name:  # these take a device type
        return _autocast_dtypes if "dtype" in name else _autocast_enabled
    if _DEVICE_FLAG.match(name):
        function = functools.partial(_answer_or_error, function)
    try:
        value = function()
    except (TypeError, RuntimeError):  # it needs arguments, or a device that is not there
        return None
    if value is not None and type(value) not in (bool, int, float, str, torch.dtype):
        return None
    return lambda: [function()]
