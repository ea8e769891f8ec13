"""How to look inside an instance of each class whose state is kept in a special way, or of a subclass of one.

An object of any other compiled class, such as an iterator, a lock or a file, cannot be watched, and code that reaches
it stays in Python.
"""

from __future__ import annotations

import array
import contextvars
import functools
import gc
import hashlib
import logging
import operator
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn

from autolayout import private
from autolayout.core.modules import is_generated, is_library
from autolayout.core.objects import MISSING, is_python_class, is_service
from autolayout.guards import purity
from autolayout.guards.fast_check import FastCheck
from autolayout.guards.object_info import ObjectInfo, atom_text, class_name, is_special, namespace_of
from autolayout.guards.sources import NOT_STATE, Reads, digests_within, resolve

MAX_ITEMS = 2048  # of one container
MAX_BYTES = 1 << 16  # of one array, which is compared on every call


def _watched_attributes(owner: Any, reads: Reads, fast_check: FastCheck, *names: str) -> dict[str, Any]:
    """Return some attributes that lie outside the owner's ``__dict__``, and watch those that the code loaded."""
    loaded = reads.names
    return {name: fast_check.attribute(owner, name) if name in loaded else getattr(owner, name) for name in names}


def _class(kind: type, info: ObjectInfo, reads: Reads, fast_check: FastCheck) -> None:
    info.label, info.unique = f"the class {class_name(kind)}", True
    if not is_python_class(kind):
        if not purity.is_pure_class(kind):
            info.problem = f"the compiled class {kind.__module__}.{kind.__name__}"
        return
    fast_check.table(namespace_of(kind))
    info.named = dict(namespace_of(kind))
    for name in ("__init__", "__setstate__") if kind is nn.Module else ():  # using torch.compile is no change
        info.named[name] = private.before_dynamo(info.named[name])
    if not is_generated(kind):
        info.named |= _watched_attributes(kind, reads, fast_check, "__name__", "__qualname__")
    info.whole = reads.is_whole(kind) and not is_library(kind.__module__)
    for name in sorted(filter(is_special, info.named)):  # Python calls these without loading their names
        if type(info.named[name]) in (types.FunctionType, classmethod, staticmethod, functools.partialmethod):
            info.parts[f".{name}"] = info.named[name]
    for index, base in enumerate(fast_check.attribute(kind, "__bases__")):
        if is_python_class(base):
            info.parts[base.__name__ + "'" * index] = base


def _function(function: types.FunctionType, info: ObjectInfo, reads: Reads, fast_check: FastCheck) -> None:
    info.unique = info.selective = True
    info.label = "a function that was not traced"  # so which one it is makes no difference
    names = reads.names
    info.named = _watched_attributes(function, reads, fast_check, "__name__", "__qualname__", "__doc__", "__code__")
    info.named |= function.__dict__
    info.codes = digests_within(function.__code__)
    if not is_library(function.__globals__.get("__name__")):
        fast_check.table(function.__dict__, names)
    if info.codes[0] not in reads.sources:
        return
    info.label = f"the function {fast_check.attribute(function, '__code__').co_name} ({info.codes[0][:12]})"
    for name in ("__defaults__", "__kwdefaults__"):
        info.parts[f".{name}"] = fast_check.attribute(function, name)
    sources = {source for code in info.codes for source in reads.sources.get(code, ())}
    for source in sorted(sources, key=repr):
        step, value = resolve(function, source, fast_check)
        if value is not NOT_STATE:
            info.parts[step] = value


def _builtin(function: Any, info: ObjectInfo, reads: Reads, fast_check: FastCheck) -> None:
    info.label = purity.name_of(function)
    if purity.is_method(function):
        info.parts[".__self__"] = function.__self__
    if (read := purity.flag_reader(function)) is not None:
        values = fast_check.probe(read)
        info.parts[f"{info.label}()"] = tuple(values) if len(values) > 1 else values[0]
    elif not (purity.is_pure(function) or purity.is_torch_function(function) or function in purity.REFLECTIVE):
        info.problem = info.label


def _partial(partial: functools.partial, info: ObjectInfo, reads: Reads, fast_check: FastCheck) -> None:
    info.parts |= {f".{name}": getattr(partial, name) for name in ("func", "args", "keywords")}
    if any(partial.func is function for function in purity.REFLECTIVE):
        info.problem = f"a partial of {partial.func.__name__}"


def _cache_of(function: Any) -> tuple[dict, list[tuple[Any, Any]]] | None:
    """Return the dict behind an ``lru_cache``, and its keys and results. Only the garbage collector is shown them."""
    held = [item for item in gc.get_referents(function) if item is not vars(function) and item is not type(function)]
    cache = next(item for item in reversed(held) if type(item) is dict)
    entries = list(cache.items())
    if not entries or function.cache_info().maxsize is None:
        return cache, entries
    # The dict holds links. The function lists the key and the result of each, and maybe its class.
    linked = [item for item in held if item is not type(entries[0][1])][: 2 * len(entries)]
    if set(map(id, linked[::2])) != {id(key) for key, _ in entries}:
        return None
    return cache, list(zip(linked[::2], linked[1::2], strict=True))


def _argument_text(value: Any) -> str | None:
    """Return a text for an argument that a model and its copies have in common, and None for any other."""
    if type(value) in (object, types.FunctionType) or is_service(type(value)):
        return f"<{type(value).__name__} at {id(value):#x}>"
    return atom_text(value)


def _cached_function(function: Any, info: ObjectInfo, reads: Reads, fast_check: FastCheck) -> None:
    # A hit runs no code, so nothing shows which entry it took. All the entries that there are now have to stay.
    info.parts[".__wrapped__"] = function.__wrapped__
    info.grows = info.selective = True
    found = _cache_of(function)
    if found is None or len(found[1]) > MAX_ITEMS:
        info.problem = f"a function with a cache of more than {MAX_ITEMS} results"
        return
    fast_check.table(found[0])
    for key, result in found[1]:
        arguments = [_argument_text(item) for item in (key if type(key) is tuple else [key])]
        if None in arguments:
            info.problem = "a function with a cache that is keyed by objects"
            return
        info.parts[f"({', '.join(filter(None, arguments))})"] = result


def _logger(logger: logging.Logger, info: ObjectInfo, reads: Reads, fast_check: FastCheck) -> None:
    levels = sorted(map(int, reads.log_levels))
    if levels:
        info.selective = True
        answers = fast_check.probe(lambda: [logging.Logger.isEnabledFor(logger, level) for level in levels])
        info.parts |= {f".isEnabledFor({level})": answer for level, answer in zip(levels, answers, strict=True)}


def _dict(table: dict, info: ObjectInfo, reads: Reads, fast_check: FastCheck) -> None:
    fast_check.table(table)
    items = list(dict.items(table))
    if isinstance(table, OrderedDict):  # move_to_end() leaves the version alone
        fast_check.sequence(OrderedDict.keys(table))
        items = list(OrderedDict.items(table))
    if isinstance(table, defaultdict):
        info.parts[".default_factory"] = fast_check.attribute(table, "default_factory")
    if len(items) > MAX_ITEMS:
        info.problem = f"{info.label} of more than {MAX_ITEMS} items"
        return
    for index, (key, item) in enumerate(items):
        text = atom_text(key)
        if text is None:
            text = f"<key {index}>"
            info.parts[f".keys()[{index}]"] = key
        info.parts[f"[{text}]"] = item


def _sequence(sequence: Any, info: ObjectInfo, reads: Reads, fast_check: FastCheck) -> None:
    base: Any = next(kind for kind in (list, tuple, deque, set, frozenset) if issubclass(type(sequence), kind))
    if base.__len__(sequence) > MAX_ITEMS:
        info.problem = f"{info.label} of more than {MAX_ITEMS} items"
        return
    items = list(base.__iter__(sequence))
    if type(sequence) in (list, deque, set):
        fast_check.sequence(sequence)
    elif base in (list, deque, set):
        fast_check.probe(lambda: list(base.__iter__(sequence)))
    if base in (set, frozenset):
        items.sort(key=lambda item: atom_text(item) or getattr(item, "__name__", None) or str(id(item)))
    info.label += f" of {len(items)}"
    info.parts |= {f"[{index}]": item for index, item in enumerate(items)}


def _array(values: Any, info: ObjectInfo, reads: Reads, fast_check: FastCheck) -> None:
    plain = np.asarray(values)
    if plain.nbytes > MAX_BYTES or plain.dtype.hasobject:
        info.problem = f"an array of objects, or of more than {MAX_BYTES} bytes"
        return

    def read() -> list[Any]:
        now = np.asarray(values)
        return [now.dtype.str, *now.shape, now.tobytes()]

    contents = hashlib.sha1(repr(fast_check.probe(read)).encode()).hexdigest()[:12]
    info.label = f"an array {np.array2string(plain, threshold=6, edgeitems=2)} ({contents})"


def _thread_local(local: threading.local, info: ObjectInfo, reads: Reads, fast_check: FastCheck) -> None:
    info.whole = reads.is_whole(type(local))

    def state() -> dict[str, Any]:
        return threading.local.__getattribute__(local, "__dict__")

    def read() -> list[Any]:
        wanted = sorted(item for item in state().items() if info.whole or item[0] in reads.names)
        return [part for item in wanted for part in item]

    fast_check.probe(read)
    info.named = dict(state())


def _context_variable(variable: contextvars.ContextVar, info: ObjectInfo, reads: Reads, fast_check: FastCheck) -> None:
    info.label = f"the context variable {variable.name}"
    info.parts[".get()"] = fast_check.probe(lambda: [variable.get(MISSING)])[0]
    info.parts[".default"] = _default_of(variable)


def _weak_reference(reference: weakref.ref, info: ObjectInfo, reads: Reads, fast_check: FastCheck) -> None:
    info.parts["()"] = fast_check.probe(lambda: [weakref.ref.__call__(reference)])[0]


def _python_module(module: types.ModuleType, info: ObjectInfo, reads: Reads, fast_check: FastCheck) -> None:
    name = vars(module).get("__name__")
    info.label = f"the module {atom_text(name)}"
    fast_check.table(vars(module), {"__getattr__"})
    if "__getattr__" in vars(module):
        info.parts[".__getattr__"] = vars(module)["__getattr__"]
    info.whole = reads.is_whole(type(module)) and not is_library(name)


def _default_of(variable: contextvars.ContextVar) -> Any:
    try:
        return contextvars.Context().run(variable.get)
    except LookupError:
        return MISSING


_Rule = Callable[[Any, ObjectInfo, Reads, FastCheck], None]


def _holds(*names: str) -> _Rule:
    """Return the rule for an immutable class that only holds these attributes."""
    return lambda value, info, *_: info.parts.update({f".{name}": getattr(value, name) for name in names})


def _labelled(text: Callable[[Any], str]) -> _Rule:
    """Return the rule for an immutable class that a text describes."""
    return lambda value, info, *_: setattr(info, "label", f"{info.label} {text(value)}")


STATELESS = (types.SimpleNamespace, type(vars(namedtuple("Pair", "first"))["first"]))
RULES: dict[type, _Rule] = {
    logging.Logger: _logger,
    type: _class,
    types.FunctionType: _function,
    types.BuiltinFunctionType: _builtin,
    functools.partial: _partial,
    type(functools.lru_cache(len)): _cached_function,
    dict: _dict,
    **dict.fromkeys((list, tuple, deque, set, frozenset), _sequence),
    **dict.fromkeys((np.ndarray, bytearray, array.array), _array),
    threading.local: _thread_local,
    contextvars.ContextVar: _context_variable,
    weakref.ref: _weak_reference,
    types.ModuleType: _python_module,
    types.MappingProxyType: lambda proxy, info, *_: info.parts.update({".mapping": gc.get_referents(proxy)[0]}),
    types.MethodType: _holds("__func__", "__self__"),
    types.MethodWrapperType: _holds("__name__", "__self__"),
    property: _holds("fget", "fset", "fdel"),
    staticmethod: _holds("__func__"),
    classmethod: _holds("__func__"),
    slice: _holds("start", "stop", "step"),
    types.CodeType: _labelled(lambda code: f"{code.co_name} of {code.co_varnames[: code.co_argcount]}"),
    **{kind: _labelled(kind.__repr__) for kind in (int, float, str, bytes)},
    **dict.fromkeys(
        (types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType),
        _labelled(operator.attrgetter("__qualname__")),
    ),
    **dict.fromkeys(
        (types.WrapperDescriptorType, types.ClassMethodDescriptorType), _labelled(operator.attrgetter("__qualname__"))
    ),
}
