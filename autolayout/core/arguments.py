"""Take a call's arguments apart into leaves and a tree spec, and put a call's results together again.

The leaves are the tensors and numbers that a graph is fed. The tree spec, as in torch's pytrees, is everything else,
in a hashable form: a graph serves only calls that have its spec. The last part says in words how two specs differ.
"""

from __future__ import annotations

import enum
import functools
import logging
import reprlib
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch

from autolayout.core.layout import channels_last, order_of
from autolayout.core.objects import MISSING, is_python_class, slot_value, slots_of
from autolayout.core.signature import Named, Signature, name_arguments
from autolayout.private import is_transformed, pytree

CONSTANTS = (type(None), bool, str, bytes, type(...), torch.dtype, torch.device, torch.memory_format, torch.layout)
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_PLAIN_BASES = (object, dict, OrderedDict, types.SimpleNamespace)
_OPAQUE = (
    *CONSTANTS, int, float, enum.Enum, torch.Tensor, torch.nn.Module, torch.fx.Node, torch.SymInt, torch.SymFloat,
    type, types.ModuleType, types.FunctionType, types.MethodType, logging.Logger,
)  # fmt: skip
_MAX_DEPTH = 8


class Unsupported(Exception):
    """A value that a graph cannot take or return. The message says what it is."""


def is_record(value: object, callables: bool = False) -> bool:
    """Return whether a value is wholly described by its class, its ``__dict__`` and, for a dict, its items."""
    if (callable(value) and not callables) or isinstance(value, enum.Enum) or not hasattr(value, "__dict__"):
        return False
    return all(
        base in _PLAIN_BASES or (is_python_class(base) and not vars(base).get("__slots__"))
        for base in type(value).__mro__
    ) and not hasattr(value, "__del__")


def blank_record(kind: type) -> Any:
    """Return an empty instance of a record's class, without running its constructor."""
    base: Any = next(base for base in (dict, types.SimpleNamespace, object) if issubclass(kind, base))
    return base.__new__(kind)


def fill_record(record: Any, items: Any, state: dict[str, Any]) -> Any:
    """Give a blank record its items and attributes, without running its class's code, and return it."""
    store: Any = OrderedDict if isinstance(record, OrderedDict) else dict
    for key, item in items:
        store.__setitem__(record, key, item)
    vars(record).update(state)
    return record


def members(value: Any) -> list[tuple[str, Any]]:
    """Return what a container or an object holds directly, each with a label such as ``[0]`` or ``.logits``.

    It reads sequences, mappings, registered pytree nodes, ``__dict__`` and ``__slots__``. Tensors, modules, classes
    and functions have no members.
    """
    if isinstance(value, _OPAQUE):
        return []
    items: list[tuple[Any, Any]] = []
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, (tuple, list, deque)):
        items = list(enumerate(value))
    elif type(value) in pytree.SUPPORTED_NODES:
        items = list(enumerate(pytree.SUPPORTED_NODES[type(value)].flatten_fn(value)[0]))
    # A transformers output holds each field twice, as an item and as an attribute.
    listed = {id(item) for _, item in items}
    attributes = [(f".{name}", item) for name, item in _attributes(value) if id(item) not in listed]
    return [(f"[{key!r}]", item) for key, item in items] + attributes


def _attributes(value: object) -> Iterator[tuple[str, Any]]:
    yield from getattr(value, "__dict__", {}).items()
    for name, slot in slots_of(type(value)).items():
        if (item := slot_value(value, slot)) is not MISSING:
            yield name, item


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return the tensors in any nest of containers and objects, in order. See ``members`` for what is entered.

    A tensor is listed once for each place that holds it. A container is entered only once, so cycles end.
    """
    found, entered, stack = [], {}, [value]
    while stack:
        item = stack.pop()
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif id(item) not in entered:
            entered[id(item)] = item  # kept alive, so that its id stays its own
            stack += [member for _, member in reversed(members(item))]
    return found


def flatten(value: Any, leaves: list[Any], depth: int = 0) -> Hashable:
    """Append the tensors and numbers in ``value`` to ``leaves``, and return its tree spec: all else about it.

    A spec has one of these forms:

    - a tensor is ``(dtype, device, order)``, or ``("same as", index)`` if it is already among the leaves;
    - a number is its class, and a constant is itself;
    - a sequence is ``(class, *items)``;
    - a dict or a record is ``(class, number of items, *(key, item), *(name, attribute))``.

    Raises:
        Unsupported: If a graph cannot take the value.
    """
    kind = type(value)
    if kind in PLAIN_TENSORS:
        if value.layout != torch.strided or value.is_nested:
            raise Unsupported("a sparse or nested tensor")
        if is_transformed(value):  # it has no memory of its own, even after the transform has ended
            raise Unsupported("a tensor from inside a torch.func transform")
        if value.__dict__:  # code may read them, and a graph would not
            raise Unsupported(f"a tensor with the Python attribute {next(iter(value.__dict__))!r}")
        for index, leaf in enumerate(leaves):
            if leaf is value:
                return "same as", index
        leaves.append(value)
        return value.dtype, value.device, order_of(value.shape, value.stride())
    if kind in CONSTANTS or isinstance(value, enum.Enum):
        return value
    if value.__class__ in (int, float):  # __class__, so that a traced number counts as what it stands for
        leaves.append(value)
        return value.__class__  # type: ignore[return-value]
    if depth > _MAX_DEPTH or isinstance(value, torch.Tensor):
        raise Unsupported(f"a {kind.__name__}")
    if isinstance(value, (tuple, list)) and not getattr(value, "__dict__", None):
        return kind, *[flatten(item, leaves, depth + 1) for item in value]
    if kind is dict or is_record(value):
        items = list(value.items()) if isinstance(value, dict) else []
        state = list(getattr(value, "__dict__", {}).items())
        return kind, len(items), *[(key, flatten(item, leaves, depth + 1)) for key, item in items + state]
    raise Unsupported(f"a {kind.__name__}")


def positional_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """Return the names under which a function's positional arguments appear in a call's spec."""
    return Signature.of(function).positional


def flatten_named(named: Named) -> tuple[tuple, list[Any]]:
    """Return the spec and the leaves of named arguments. Raises Unsupported, naming the argument."""
    spec, leaves = [], []  # type: ignore[var-annotated]
    for name, value in named:
        try:
            spec.append((name, flatten(value, leaves)))
        except Unsupported as what:
            raise Unsupported(f"{what} as {name!r}") from None
    return tuple(spec), leaves


def flatten_call(names: tuple[str, ...], args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, list[Any]]:
    """Return the spec and the leaves of a call. Passing an argument by position or by name is the same."""
    return flatten_named(name_arguments(names, args, kwargs))


def build_record(kind: Any, items: Any, state: dict[str, Any]) -> Any:
    """Rebuild an output object without running its constructor, whose work the graph has already done."""
    if kind is torch.Size:
        return kind(items)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items) if hasattr(kind, "_make") else kind(items)
    return fill_record(blank_record(kind), items, state)


def _is_tensor(spec: Any) -> bool:
    return type(spec) is tuple and len(spec) == 3 and type(spec[1]) is torch.device and (
        type(spec[0]) is torch.dtype
    )  # fmt: skip


def _without_layouts(spec: Any) -> Any:
    if _is_tensor(spec):
        dtype, device, order = spec
        return dtype, device, len(order)
    if type(spec) is tuple:
        return tuple(map(_without_layouts, spec))
    return spec


@functools.lru_cache(maxsize=256)
def without_layouts(spec: tuple) -> tuple:
    """Return a call's spec with each tensor's rank in place of its order of dimensions."""
    return _without_layouts(spec)


def _walk(label: str, spec: Any) -> Iterator[tuple[str, Any]]:
    """Yield each place in an argument, such as ``batch['image']``, with its spec."""
    yield label, spec
    if type(spec) is not tuple or not isinstance(spec[0], type):
        return
    if len(spec) > 1 and type(spec[1]) is int:
        for index, (key, item) in enumerate(spec[2:]):
            yield from _walk(f"{label}[{key!r}]" if index < spec[1] else f"{label}.{key}", item)
    else:
        for index, item in enumerate(spec[1:]):
            yield from _walk(f"{label}[{index}]", item)


def _places(call: tuple) -> dict[str, Any]:
    return {label: item for name, spec in call for label, item in _walk(name, spec)}


def leaf_labels(call: tuple) -> list[str]:
    """Return the name of each leaf of a call, in the order of the leaves."""
    return [label for label, item in _places(call).items() if _is_tensor(item) or item is int or item is float]


def _in_words(spec: Any, labels: list[str]) -> str:
    if _is_tensor(spec):
        dtype, device, order = spec
        layout = ""
        if order != tuple(sorted(order)):
            layout = " channels_last" if order == channels_last(len(order)) else " permuted"
        return f"a {len(order)}-D {str(dtype).removeprefix('torch.')}{layout} tensor on {device}"
    if spec is int or spec is float:
        return "an int" if spec is int else "a float"
    if type(spec) is not tuple:
        return reprlib.repr(spec)
    if spec[0] == "same as":
        return f"the same tensor as {labels[spec[1]]}"
    if len(spec) > 1 and type(spec[1]) is int:
        return f"a {spec[0].__name__} with {reprlib.repr([key for key, _ in spec[2:]])}"
    return f"a {spec[0].__name__} of {len(spec) - 1}"


def differences(call: tuple, sample: tuple, defaults: dict[str, Any]) -> list[str]:
    """Return a phrase for each place where a call differs from the sample in more than its layout."""
    now, then = _places(call), _places(sample)
    names = [[name for name, _ in each] for each in (call, sample)]

    def words(places: dict[str, Any], whole: tuple, label: str) -> str:
        if label in places:
            return _in_words(places[label], leaf_labels(whole))
        return f"left at {reprlib.repr(defaults[label])}" if label in defaults else "not passed"

    found = []
    for label in now | then:
        in_both = label in now and label in then
        if in_both and _without_layouts(now[label]) == _without_layouts(then[label]):
            continue
        here, there = words(now, call, label), words(then, sample, label)
        if here != there and (in_both or label in names[0] + names[1]):
            found.append(f"argument {label} is {here}, but in the sample it was {there}")
    return found or [f"the arguments are {', '.join(names[0])}, but in the sample they were {', '.join(names[1])}"]
